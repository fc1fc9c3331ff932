"""Finds the job that was asked about, also while it waits for its GPUs or after a refusal."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from .. import client, names, protocol
from ..errors import GpufenceError
from ..findings import Finding, note
from ..trail import local_time
from .report import Report, Row

T = TypeVar("T")

Candidate = tuple[str | None, Mapping[str, Any], T]  # its name, its other names, and the job


def one_of(typed: str, candidates: Sequence[Candidate[T]]) -> T | None:
    """Raises if several match. An array's or a cluster's id counts only if no job has it."""
    for matches in (names.is_job, names.is_job_or_part):
        found = [each for each in candidates if matches(typed, each[0], each[1])]
        if len({known.get("global_id") or name for name, known, _ in found}) > 1:
            raise names.ambiguous(typed, ((name, known) for name, known, _ in found))
        if found:
            return found[0][2]
    return None


def waiting_and_refused() -> tuple[list[protocol.Reply], list[protocol.Reply]]:
    """Only the daemon knows of them. It tells users of their own."""
    with contextlib.suppress(GpufenceError):
        status = client.ask(protocol.Status(), client.CHECK_SECONDS)
        return status["waiting"], status.get("refused", [])
    return [], []


def waits(job: protocol.Reply) -> Finding:
    cause = job.get("waits_because") or "the last checks"
    return note("waiting", f"job {job['name']} ({names.owner(job)}) waits for {cause}")


def without_lease(job: protocol.Reply) -> Report:
    """Reports on a job that has not begun."""
    is_refused = "message" in job
    finding = _refused(job) if is_refused else waits(job)
    title = f"job {job['name']} ({job['user']})"
    row = Row(title, job["name"], job["user"], None, None, [], "it has not begun")
    return Report([finding], rows=[row])


def _refused(job: protocol.Reply) -> Finding:
    return Finding("refused", f"at {local_time(job['time'])}: {job['message']}")
