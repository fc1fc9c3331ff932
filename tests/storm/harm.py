"""Requires a real cause for each quarantine, drain and refusal. Slowness is none."""

import asyncio
import re
import time

from .service import LOG

_QUARANTINE = re.compile(r"quarantined GPU (\d+) .*")
_DRAIN_FOR_QUARANTINE = re.compile(r"GPU (\d+) \S+ (?:at \S+ )?is quarantined: .*")
_PID = re.compile(r": pid (\d+) ")
# That release says so if it is stopped during a scan. Later ones have other words.
_FAULT_OF_FIRST_RELEASE = "could not be scanned for holders: the scanner died"
_LOOK_SECONDS = 0.2
_LINGERING_SECONDS = 10  # for which a cause that is gone can still show


class Harm:
    def __init__(self, books):
        self._books = books

    async def follow_quarantines(self):
        LOG.touch()
        with LOG.open(errors="replace") as log:
            begun = ""
            while True:
                *lines, begun = (begun + log.read()).split("\n")
                for found in filter(None, map(_QUARANTINE.search, lines)):
                    self._books.counts["quarantines"] += 1
                    if not self._has_cause(found):
                        self._books.violate(f"needless quarantine: {found[0]}")
                await asyncio.sleep(_LOOK_SECONDS)

    def judge_refusal(self, job):
        self._books.counts["refusals"] += 1
        if not job.can_be_refused():
            self._books.violate(f"needless refusal: {job}: {job.refusal}")

    def judge_drain(self, command, since, refused_job):
        self._books.counts["drains"] += 1
        if refused_job:
            has_cause = refused_job.can_be_refused()
        elif found := _DRAIN_FOR_QUARANTINE.search(command):
            has_cause = self._has_cause(found)
        else:  # for a while it repeats the cause of a refusal, which was judged by itself
            reason = command.partition("Reason=gpufence: ")[2].splitlines()[0][:80]
            refusal = rf"cannot fence job \d+: {re.escape(reason)}"
            has_cause = self._books.failures_since(since) or re.search(refusal, LOG.read_text())
        if not has_cause:
            self._books.violate(f"needless drain: {command}")

    def _has_cause(self, quarantine):
        """A holder that left its lease, or one whose lease went with the ledger."""
        gpu, pid = int(quarantine[1]), _PID.search(quarantine[0])
        if quarantine[0].endswith(_FAULT_OF_FIRST_RELEASE):
            return True
        if pid and gpu in self._books.strays.get(int(pid[1]), ()):
            return True
        lately = time.monotonic() - _LINGERING_SECONDS
        if not pid or self._books.orphaned_until.get(gpu, lately) > lately:
            return bool(pid)
        return any(gpu in job.gpus and "damaged ledger" in job.faults() for job in self._books.jobs)
