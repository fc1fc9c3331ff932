"""Picks GPUs that no job has, and that nothing computes on."""

import asyncio
from collections.abc import Sequence

from .. import gpulist, store
from ..errors import NodeError
from ..gpu import Gpu
from ..node.gpu_memory import GpuMemory, Usage
from ..verify.facts import Facts
from .results import ASSUMPTIONS, NOT_CHECKED, Result


def choose(facts: Facts, named: str | None) -> tuple[list[Gpu], list[Result]]:
    """Returns a GPU of each kind, and a result for each kind that has none to try."""
    if not facts.gpus:
        raise NodeError(
            "no driver shows a GPU here; `gpufence sim -- gpufence selftest` has stand-ins"
        )
    usage = asyncio.run(GpuMemory().usage(facts.gpus))
    if named is not None:
        gpu = gpulist.resolve(named, facts.gpus)
        if why := _why_not(facts, gpu, usage[gpu]):
            raise NodeError(why)
        return [gpu], []
    if facts.unchecked:
        raise NodeError(f"cannot tell which GPU is free: {facts.unchecked[0]}; name one with --gpu")
    whole = [gpu for gpu in facts.gpus if not (gpu.mig or _has_instances(gpu, facts.gpus))]
    instances = [gpu for gpu in facts.gpus if gpu.mig]
    kinds = ([g for g in whole if not g.amd], instances, [g for g in whole if g.amd])
    chosen, results = [], []
    for kind in filter(None, kinds):
        # The last, since only a GPU after the first shows that it is renumbered.
        obstacles = {gpu: _why_not(facts, gpu, usage[gpu]) for gpu in reversed(kind)}
        if free := [gpu for gpu, why in obstacles.items() if not why]:
            chosen.append(free[0])
        else:
            results.append(_untried("free-gpu", str(obstacles[kind[-1]]), applies=True))
    if not instances and any(not gpu.amd for gpu in facts.gpus):
        results.append(_untried("mig", "no GPU here has instances", applies=False))
    return chosen, results


def why_taken(gpu: Gpu) -> str | None:
    """Looks for a job that has been given the GPU since the choice. It blocks."""
    jobs = (job for job in Facts(with_nvml=False).jobs if any(map(gpu.overlaps, job.gpus)))
    return next((f"{job} has been given the GPU" for job in jobs), None)


def _untried(assumption: str, why: str, applies: bool) -> Result:
    return Result(None, assumption, ASSUMPTIONS[assumption], NOT_CHECKED, why, applies)


def _has_instances(gpu: Gpu, gpus: Sequence[Gpu]) -> bool:
    return not gpu.mig and any(each.mig and each.overlaps(gpu) for each in gpus)


def _why_not(facts: Facts, gpu: Gpu, usage: Usage | NodeError) -> str | None:
    if gpu.problem:
        return f"{gpu} cannot be leased: {gpu.problem}"
    if _has_instances(gpu, facts.gpus):
        return f"{gpu} is in MIG mode: name one of its instances"
    if job := next((each for each in facts.jobs if any(map(gpu.overlaps, each.gpus))), None):
        return f"{gpu} is in use by {job}"
    quarantines = (*facts.ledger.quarantines, *store.load_admin_quarantines())
    if any(each.covers(gpu) for each in quarantines):
        return f"{gpu} is quarantined"
    if isinstance(usage, NodeError):
        return f"nothing says that {gpu} is idle: {usage}"
    # A desktop draws on every GPU that it finds, and is none the worse for a neighbour.
    card = facts.survey.card(gpu.address, None, gpu.minor)
    drawing = {each.pid for each in card.processes if not each.computes} if card else set()
    computing = {each.pid for each in card.processes if each.computes} if card else set()
    if usage.pids - (drawing - computing) or usage.exited_bytes or usage.unlisted_bytes:
        return f"{gpu} is in use: a process has memory there"
    return None
