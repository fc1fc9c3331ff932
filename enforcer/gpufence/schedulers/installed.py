"""Where the programs that schedulers execute are installed."""

import stat
import sysconfig
from importlib import metadata
from pathlib import Path

from ..errors import GpufenceError


def hook_path(name: str) -> Path:
    """Hooks lie beside the gpufence command, so that their paths outlive a Python upgrade."""
    recorded = [
        Path(str(file.locate()))
        for distribution in metadata.distributions(name="gpufence")
        for file in distribution.files or ()
        if file.name == name
    ]
    for path in (*recorded, Path(sysconfig.get_path("scripts"), name)):
        if path.is_file():
            return path.parent.resolve() / name  # a package's link stays when its target goes
    raise GpufenceError(f"{name} is missing: reinstall gpufence")


def why_closed_to_users(program: Path) -> str | None:
    for path in (*reversed(program.parents), program):
        if not path.stat().st_mode & stat.S_IXOTH:
            return f"{path} is closed to other users"
    return None
