"""Sends a refused job back to the queue, and undoes what Slurm does after a failed Prolog.

Slurm holds such a job, and drains the node as "Prolog error". Prolog gets ahead of both where it
can reach the controller. Where it cannot, it leaves a note for the health check.
"""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from . import SlurmError, say
from .slurmd import Installation

_NOTES = Path("/var/lib/gpufence/slurm-refusals")  # a held job outlasts the reboot that mends
_HELD_BY_SLURM = "launch failed requeued held"
_SIGNATURE = "gpufence: "
_UNDRAINED = "undrained"
_HEARD = "heard"
_REPORT_SECONDS = 30  # slurmd tries to report a failed Prolog every 15


class QueuedJob(NamedTuple):
    """A job as the controller has it."""

    name: str  # the id that means this job alone, or the whole of a heterogeneous job
    state: str
    reason: str
    admin_comment: str

    @classmethod
    def parse(cls, text: str, job_id: str) -> "QueuedJob | None":
        """The plain id of an array's last task also lists the other tasks."""
        for line in text.split("\n"):
            own_id, *fields = line.removesuffix("|").split("|", len(cls._fields))
            if own_id == job_id and len(fields) == len(cls._fields):
                return cls(fields[0].partition("+")[0], *fields[1:])
        return None


class Refusals:
    """The jobs that Prolog refused on one node."""

    def __init__(self, slurm: Installation, node: str) -> None:
        self._slurm = slurm
        self._folder = _NOTES / node

    def look_up(self, job_id: str) -> QueuedJob | None:
        """None if the controller answers, and has no such job."""
        layout = "--Format=JobID:|,JobArrayID:|,State:|,Reason:|,admin_comment:|"
        try:
            options = ("--all", "--noheader", "--states=all", layout, f"--jobs={job_id}")
            return QueuedJob.parse(self._slurm.run("squeue", *options), job_id)
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return None
            raise

    def requeue(self, job: QueuedJob) -> bool:
        """False for a job that Slurm does not requeue: srun's, salloc's, or with --no-requeue."""
        with contextlib.suppress(SlurmError):
            self._slurm.run("scontrol", "requeue", job.name)
            return True
        return False

    def cancel(self, job: QueuedJob) -> bool:
        """Does to a job that cannot be requeued what a failed Prolog would, without the drain."""
        with contextlib.suppress(SlurmError):
            self._slurm.run("scancel", job.name)
            return True
        return False

    def tell_owner(self, job: QueuedJob, problem: str, is_requeued: bool) -> None:
        """Puts the cause into srun's terminal, and into AdminComment unless the site uses that."""
        text = _SIGNATURE + problem
        with contextlib.suppress(SlurmError):
            if not is_requeued:
                self._slurm.run("scontrol", "notify", job.name, text)
        with contextlib.suppress(SlurmError):
            if job.admin_comment in ("", "(null)") or job.admin_comment.startswith(_SIGNATURE):
                self._slurm.run("scontrol", "update", f"JobId={job.name}", f"AdminComment={text}")

    def note(self, job_id: str, has_drained: bool) -> None:
        """Records a job whose Prolog is about to fail, so that Slurm may hold it."""
        try:
            _NOTES.parent.mkdir(mode=0o700, exist_ok=True)
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / job_id).write_text("" if has_drained else _UNDRAINED)
        except OSError as error:
            say(f"if Slurm holds job {job_id}, it will not be released: {error}")

    def may_have_drained(self) -> bool:
        """Whether a "Prolog error" on this node can be the result of a refusal."""
        return any(map(_text_of, self._notes()))

    def forget_drains(self) -> None:
        for note in self._notes():
            note.write_text("")

    def release_held_jobs(self) -> None:
        """Call it once the cause is gone. A hold that a person has placed stays."""
        for note in self._notes():
            job = self.look_up(note.name)
            if job and job.state in ("RUNNING", "COMPLETING") and job.reason == "Prolog":
                continue  # slurmd has yet to report the failure
            if job and job.reason.replace("_", " ") == _HELD_BY_SLURM:
                self._slurm.run("scontrol", "release", job.name)
            # Slurm's drain comes a moment after its hold, so such a note is kept a little longer.
            with contextlib.suppress(FileNotFoundError):  # another check has removed it
                if (text := note.read_text()) == _UNDRAINED:
                    note.write_text(_HEARD)
                elif not text or time.time() - note.stat().st_mtime > _REPORT_SECONDS:
                    note.unlink()

    def _notes(self) -> list[Path]:
        with contextlib.suppress(FileNotFoundError):
            return [self._folder / name for name in os.listdir(self._folder) if name.isdecimal()]
        return []


def _text_of(note: Path) -> str:
    """Empty if another health check has just removed it."""
    with contextlib.suppress(FileNotFoundError):
        return note.read_text()
    return ""
