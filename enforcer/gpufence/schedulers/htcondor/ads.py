"""From slot ads to GPUs. An ad carries no minor, and names a GPU in one of several ways."""

import contextlib
import re
from collections import ChainMap, Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ... import gpulist
from ...errors import RefusedError, SchedulerError, UnusableGpuError
from ...model import Gpu
from ...names import Names
from ..api import Assignment, JobState, Verdict

Ad = Mapping[str, Any]  # attribute names in lower case


def find_slot(slots: Sequence[Ad], name: str) -> Ad | None:
    named = (ad for ad in slots if isinstance(ad.get("name"), str))
    found = [ad for ad in named if ad["name"].partition("@")[0] == name]
    if len(found) > 1:
        raise SchedulerError(f"the startd lists {len(found)} slots named {name}")
    return found[0] if found else None


def assignment(
    ad: Ad, slots: Sequence[Ad], gpus: Sequence[Gpu], withheld: Collection[str] = ()
) -> Assignment:
    """Reads the GPUs of a job that is about to start, without those that are offline."""
    if ad.get("partitionableslot"):
        raise RefusedError(
            f"{ad['name']} is partitionable: it lists every GPU and runs no job itself"
        )
    if ad.get("state") != "Claimed":
        raise RefusedError(
            f"{ad['name']} is {ad.get('state')}, not Claimed: its job is being evicted"
        )
    return _assigned(ad, slots, gpus, withheld)


def job_state(ad: Ad, slots: Sequence[Ad], gpus: Sequence[Gpu]) -> JobState:
    if ad.get("state") == "Claimed":
        # The startd gives a backfill job's GPUs away first, and evicts it at its next poll.
        verdict = Verdict.YIELDS if ad.get("backfillslot") else Verdict.RUNS
    elif ad.get("state") == "Preempting":
        verdict = Verdict.IS_KILLED if ad.get("activity") == "Killing" else Verdict.VACATES
    else:
        return JobState(Verdict.IS_UNKNOWN)
    try:
        return JobState(verdict, _assigned(ad, slots, gpus))
    except RefusedError:
        return JobState(verdict)


def has_gpus(ad: Ad) -> bool:
    return bool(ad.get("gpus") or _ids(ad.get("assignedgpus")))


def gpus_by_id(slots: Sequence[Ad], gpus: Sequence[Gpu]) -> dict[str, Gpu | None]:
    """Every id that the startd hands out. None for one that cannot be leased."""
    everything = ChainMap(*map(dict, slots))  # only some of the slots describe a given GPU
    found: dict[str, Gpu | None] = {i: None for ad in slots for i in _ids(ad.get("assignedgpus"))}
    for gpu_id in found:
        with contextlib.suppress(RefusedError):
            found[gpu_id] = _resolve(gpu_id, everything, gpus)
    return found


def offline_ids(slots: Sequence[Ad]) -> set[str]:
    return {gpu_id for ad in slots for gpu_id in _ids(ad.get("offlinegpus"))}


def _assigned(
    ad: Ad, slots: Sequence[Ad], gpus: Sequence[Gpu], withheld: Collection[str] = ()
) -> Assignment:
    slot = ad["name"]
    ids = _ids(ad.get("assignedgpus"))
    if not ids and ad.get("gpus"):
        raise RefusedError(
            f"{slot} has GPUs = {ad['gpus']} but no AssignedGPUs, so nothing says which; "
            "use feature : GPUs, or list ids in MACHINE_RESOURCE_GPUs"
        )
    absent = offline_ids([ad]).intersection(withheld)
    chosen = {gpu_id: _resolve(gpu_id, ad, gpus) for gpu_id in ids if gpu_id not in absent}
    repeated = _repeated_ids(ad, slots)
    return Assignment(
        str(ad.get("jobid") or slot),
        gpulist.in_pci_order(chosen.values(), gpus),
        tuple(gpu.key for gpu_id, gpu in chosen.items() if gpu_id in repeated),
        by_host_index=not all(gpu_id.upper().startswith(("GPU-", "MIG-")) for gpu_id in chosen)
        or any(gpu.amd for gpu in chosen.values()),
        known_as=names_in(ad),
    )


def names_in(ad: Ad) -> Names:
    """AccountingGroup is GROUP.USER@DOMAIN, and either name can have dots."""
    submitter = ad.get("remoteowner") or ad.get("remoteuser")
    account = str(ad.get("accountinggroup") or "").partition("@")[0]
    suffix = f".{str(submitter).partition('@')[0]}"
    stated = ad.get("acctgroup")
    if account.endswith(suffix):
        group = account.removesuffix(suffix)
    else:
        is_consistent = stated and account.startswith(f"{stated}.")
        group = str(stated) if is_consistent else account.rpartition(".")[0]
    group = group or (account if f".{account}" != suffix else "")  # a group with no user
    return Names.of(submitter=submitter, group=group, global_id=ad.get("globaljobid"))


def _ids(value: object) -> list[str]:
    return re.findall(r"[^,\s]+", value) if isinstance(value, str) else []


def _repeated_ids(ad: Ad, slots: Sequence[Ad]) -> set[str]:
    """The GPUs that the site offers more than once, as -repeat and -divide do."""
    offered = Counter(_ids(ad.get("detectedgpus")))
    if not offered:
        # A manual list leaves only a count there. Dynamic and backfill slots repeat ids that
        # other slots own, so they declare nothing.
        owners = (s for s in slots if not s.get("dynamicslot") and not s.get("backfillslot"))
        offered = Counter(gpu_id for s in owners for gpu_id in _ids(s.get("assignedgpus")))
    return {gpu_id for gpu_id, count in offered.items() if count > 1}


def _resolve(gpu_id: str, ad: Ad, gpus: Sequence[Gpu]) -> Gpu:
    """CUDAn counts in CUDA's order, which need not be PCI order: the ad's UUID comes first."""
    uuid = _property(ad, gpu_id, "deviceuuid")
    if gpulist.is_mig(gpu_id):
        return gpulist.resolve(uuid if uuid and gpulist.is_mig(uuid) else gpu_id, gpus)
    address = _property(ad, gpu_id, "devicepcibusid")
    if address and not gpulist.is_mig(uuid or ""):
        there = gpulist.at_address(address, gpus)
        if len(there) > 1:
            raise UnusableGpuError(
                f"ambiguous GPU {gpu_id!r}: the card at {address} has {len(there)} partitions"
            )
        # Some drivers keep the UUID out of procfs. A GPU with another UUID is another GPU, but
        # for AMD's, whose UUID HTCondor makes up.
        if there and (uuid is None or there[0].uuid is None or there[0].amd):
            return gpulist.resolve(address, gpus)
    return gpulist.resolve(uuid or gpu_id, gpus)


def _property(ad: Ad, gpu_id: str, name: str) -> str | None:
    """Reads a GPU's property from its nested ad, or from -not-nested's flat attributes."""
    stem = re.sub(r"\W", "_", gpu_id).lower()
    nested = ad.get(f"gpus_{stem}")
    value = nested.get(name) if isinstance(nested, dict) else ad.get(stem + name)
    return value if isinstance(value, str) and value else None
