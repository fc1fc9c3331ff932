"""Drains the node, and undoes only the drains that gpufence made."""

import contextlib
import re
import time
from typing import NamedTuple

from ..link import RUN
from .slurmd import Installation

_SIGNATURE = "gpufence: "
# Slurm drains the node again a moment after a failed Prolog, and that drain would not be ours.
# And a health check under way knows nothing of what an Epilog has just found.
_LAST_DRAIN = RUN / "slurm-drained"
_SETTLING_SECONDS = 10
# Without accounting, 24.11 keeps a resumed node's reason, and gives it to its own next drain.
_RESUMED = "was drained by gpufence, and resumed"


class NodeState(NamedTuple):
    """A node as `scontrol show node` has it."""

    flags: frozenset[str]
    reason: str
    offers_gpus: bool

    @classmethod
    def parse(cls, text: str) -> "NodeState":
        def field(name: str) -> str:
            found = re.search(rf"^ +{name}=(.*)", text, re.M)
            return found[1].strip() if found else ""

        flags = frozenset(re.findall(r"[A-Z_]+", field("State").partition(" ")[0]))
        reason = re.sub(r" \[[^\[@]*@[^\[]*\]$", "", field("Reason"))
        return cls(flags, reason, bool(re.search(r"(^|,)gpu:", field("Gres"), re.I)))

    @property
    def is_ours(self) -> bool:
        return "DRAIN" in self.flags and self.reason.startswith(_SIGNATURE)

    @property
    def is_prolog_error(self) -> bool:
        """Whether Slurm has drained it for a Prolog that failed."""
        return "DRAIN" in self.flags and self.reason in ("Prolog error", _RESUMED)

    @property
    def is_anothers(self) -> bool:
        """Somebody else has taken it out of use, and their reason must stay."""
        return not self.is_ours and any(f.startswith(("DRAIN", "DOWN", "FAIL")) for f in self.flags)


class Drains:
    """Drains and resumes one node, and never touches a drain of anyone else's."""

    def __init__(self, slurm: Installation, node: str) -> None:
        self._slurm = slurm
        self._node = node

    def state(self) -> NodeState:
        return NodeState.parse(self._slurm.run("scontrol", "--all", "show", "node", self._node))

    def drain(self, problem: str, state: NodeState) -> None:
        if not state.is_anothers and not (state.is_ours and problem in state.reason):
            self._update("State=DRAIN", f"Reason={_SIGNATURE}{problem}")

    def drain_for_job(self, problem: str) -> None:
        """Ahead of Slurm, whose own reason would say only "Prolog error"."""
        state = self.state()
        with contextlib.suppress(OSError):
            RUN.mkdir(exist_ok=True)
            _LAST_DRAIN.touch()
        self.drain(problem, state)

    def disown(self, cause: str) -> None:
        """Slurm adds no reason to a node that is drained, so we would resume it regardless."""
        if (state := self.state()).is_ours:
            self._update("State=DRAIN", f"Reason={cause}, after {state.reason}")

    def claim(self, problem: str) -> NodeState:
        """Makes Slurm's own drain ours, so that it ends when our cause does."""
        self._update("State=DRAIN", f"Reason={_SIGNATURE}{problem}")
        return self.state()

    def can_resume(self, state: NodeState) -> bool:
        with contextlib.suppress(OSError):
            if 0 <= time.time() - _LAST_DRAIN.stat().st_mtime < _SETTLING_SECONDS:
                return False
        return state.is_ours and not any(flag.startswith("REBOOT") for flag in state.flags)

    def resume(self) -> None:
        self._update("State=UNDRAIN", f"Reason={_RESUMED}")  # RESUME would end a DOWN as well

    def clear_stale_reason(self, state: NodeState) -> None:
        """Clears our reason from a node that an admin resumed, lest a later drain seem ours."""
        if state.reason.startswith(_SIGNATURE) and not (state.is_ours or state.is_anothers):
            self._update(f"Reason={_RESUMED}")

    def _update(self, *changes: str) -> None:
        self._slurm.run("scontrol", "update", f"NodeName={self._node}", *changes)
