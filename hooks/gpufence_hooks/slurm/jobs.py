"""Prolog and Epilog. Slurm drains the node if either of them fails."""

import contextlib
import os
import re
import socket
import time
from typing import Any

from .. import link, modes
from . import NUMBERINGS, OTHER_GRES, SlurmError, is_unreachable, say
from .context import Context, has_gpus_to_fence, saying_errors
from .refusals import QueuedJob

_PATIENCE_SECONDS = 30
_RETRY_SECONDS = 2
_ORDER_SECONDS = 1  # for the controller's order to reach slurmd before Prolog ends


class JobHook:
    """Prolog or Epilog, for the job that its environment names."""

    def __init__(self, hook: Context, asked_on: socket.socket | None) -> None:
        self._asked_on = asked_on  # the first request has been sent there already
        self._hook = hook
        self._job_id = os.environ["SLURM_JOB_ID"]
        self._sluid = os.environ.get("SLURM_JOB_SLUID", "")
        self._positions = os.environ.get("SLURM_JOB_GPUS", "")
        self.is_called_off = False  # requeued or cancelled

    def begin(self) -> bool:
        """False if the job must not start."""
        has_gpus = bool(self._positions) or self._has_other_gres()
        if not self._concerns_the_daemon(has_gpus):
            return True
        uid = os.environ.get("SLURM_JOB_UID", "")
        while True:
            try:
                self._ask("slurm-prolog", has_gpus, uid=int(uid) if uid.isdecimal() else -1)
                return True
            except link.LinkError as error:
                is_named = f"job {self._job_id}" in str(error)
                problem = str(error) if is_named else f"cannot fence job {self._job_id}: {error}"
                is_slow = isinstance(error, link.OutOfTimeError)
            say(problem)
            if not (has_gpus and link.is_enforcing()):
                return True
            try:
                return self._refuse(self._hook.refusals.look_up(self._job_id), problem, is_slow)
            except SlurmError as error:
                # No job starts while the controller is away, so waiting for it costs nothing.
                if not is_unreachable(error) or time.monotonic() >= self._hook.waits_until:
                    say(str(error))
                    self._hook.refusals.note(self._job_id, has_drained=False)
                    return False
            time.sleep(_RETRY_SECONDS)

    def end(self) -> None:
        """No GPU changes hands without the daemon, so one that is down can catch up later."""
        if not self._concerns_the_daemon(bool(self._positions)):
            return
        try:
            problem = self._ask("slurm-epilog", bool(self._positions))["problem"]
        except link.LinkError as error:
            say(f"job {self._job_id} is not yet torn down: {error}")
            return
        if problem and link.is_enforcing():
            problem = f"after job {self._job_id}, {problem}"
            say(problem)
            # Failing would drain the node for good. The next Prolog refuses that GPU in any case.
            with saying_errors():
                self._hook.drains.drain_for_job(problem)

    def _refuse(self, job: QueuedJob | None, problem: str, is_slow: bool) -> bool:
        """Requeues the job before Slurm can hold it. Returns whether Prolog may now succeed."""
        drains, refusals = self._hook.drains, self._hook.refusals
        if not is_slow:
            drains.drain_for_job(problem)
        self.is_called_off = job is not None and refusals.requeue(job)
        if job:
            refusals.tell_owner(job, problem, self.is_called_off)
        # Nothing is wrong with a node that was only slow, and a failure would drain it.
        if is_slow and job and not self.is_called_off:
            self.is_called_off = refusals.cancel(job)
        if is_slow and self.is_called_off:
            time.sleep(max(min(_ORDER_SECONDS, self._hook.slurm.deadline - time.monotonic()), 0))
            return True
        if is_slow:
            drains.drain_for_job(problem)
        if not self.is_called_off:
            refusals.note(self._job_id, has_drained=True)
        return False

    def _has_other_gres(self) -> bool:
        """Whether the job may have a GPU under another GRES name, which sets no variable."""
        kinds = []
        with contextlib.suppress(OSError):
            kinds = (OTHER_GRES / self._hook.node).read_text().split()
        if not kinds or modes.current() == modes.OFF:
            return False
        try:
            text = self._hook.slurm.run("scontrol", "--all", "-d", "show", "job", self._job_id)
        except SlurmError:
            return True
        return bool(re.search(rf"GRES=(\S*,)?({'|'.join(map(re.escape, kinds))})[:(]", text))

    def _concerns_the_daemon(self, has_gpus: bool) -> bool:
        """A lease can be there without GPUs in the variable: after a resize, or an earlier run."""
        folders = (f"job_{self._job_id}", self._sluid)
        has_lease = any(any(NUMBERINGS.glob(f"{folder}@*")) for folder in folders)
        return has_lease or (has_gpus and has_gpus_to_fence() and modes.current() != modes.OFF)

    def _ask(self, operation: str, has_gpus: bool, **fields: object) -> dict[str, Any]:
        fields.update(job_id=self._job_id, sluid=self._sluid, positions=self._positions)
        asked_on, self._asked_on = self._asked_on, None
        return self._hook.ask(operation, _PATIENCE_SECONDS if has_gpus else 0, asked_on, **fields)
