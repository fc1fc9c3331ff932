"""Which of the other device programs on a cgroup denies a GPU."""

import contextlib
import errno
import os

from ..errors import NodeError
from ..fence import kernel
from ..fence.kernel import Program
from ..gpu import DeviceFile
from ..model import Cgroup
from ..node import probe
from ..node.processes import Credentials
from .facts import Facts

_ROOT = Credentials((0,) * 4, (0,) * 4, ())


class DenyingPrograms:
    """Names the program behind a denial, if need be by trying each one alone."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._trials: dict[Program, dict[str, int]] = {}

    def name(self, cgroup: Cgroup, file: DeviceFile) -> str:
        in_effect = kernel.programs_for(self._facts.hierarchy, cgroup.path)
        suspects = [each for each in in_effect if each.id != self._facts.guard.program_id]
        if not suspects:
            return "none is attached, so it is cgroup v1's devices controller or a security module"
        # With no guard, the look stays read-only.
        if len(suspects) > 1 and self._facts.rules:
            with contextlib.suppress(NodeError, OSError):
                if guilty := [p for p in suspects if self._trial(p).get(file.path) == errno.EPERM]:
                    return " and ".join(map(str, guilty))
        return " or ".join(map(str, suspects))

    def _trial(self, program: Program) -> dict[str, int]:
        """Runs it alone, in an empty cgroup of our own. Its code may be closed to us."""
        if program not in self._trials:
            hierarchy = self._facts.hierarchy
            scratch = hierarchy.create(f"/gpufence-probe-{os.getpid()}")
            try:
                before = self._probe(scratch)
                with kernel.also_attached(hierarchy, program, scratch.path):
                    after = self._probe(scratch)
            finally:
                hierarchy.remove(scratch)
            self._trials[program] = {path: after[path] for path in after if not before[path]}
        return self._trials[program]

    def _probe(self, cgroup: Cgroup) -> dict[str, int]:
        paths, as_root = [file.path for file in self._facts.files], probe.Probe(cgroup, _ROOT)
        [answer] = probe.run_all(self._facts.hierarchy, [as_root], paths, kernel.PROBE_GID)
        if isinstance(answer, str):
            raise NodeError(answer)
        return answer
