"""The daemon's note of the program that it loaded. The kernel may refuse to show one."""

import contextlib
import json
from dataclasses import asdict, dataclass

from gpufence_bpf.program import DeviceRange, Policy

from .. import files, paths
from ..gpu import Device

_FORMAT = 1


@dataclass(frozen=True)
class Loaded:
    """Which program the daemon gave the guard, and what that fences."""

    program_id: int
    policy: Policy

    @classmethod
    def read(cls) -> "Loaded | None":
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads(paths.PROGRAM.read_bytes())
            if note["format"] == _FORMAT:
                fenced = tuple(DeviceRange(*each) for each in note["fenced"])
                stops = note.get("stops_at_containers", False)
                return cls(note["id"], Policy(fenced, note["audit"], stops))
        return None

    def save(self) -> None:
        """No note is better than that of an earlier program, and neither stops the guard."""
        note = {"format": _FORMAT, "id": self.program_id, **asdict(self.policy)}
        try:
            files.replace(paths.PROGRAM, json.dumps(note) + "\n", 0o600)
        except OSError:
            with contextlib.suppress(OSError):
                paths.PROGRAM.unlink()

    def fences(self, device: Device) -> bool:
        major, minor = device
        return any(
            major == own and first <= minor <= last for own, first, last in self.policy.fenced
        )
