"""The systemd units and the udev rules, for an installation that no package made."""

import re
import subprocess
from pathlib import Path

from .. import files
from ..errors import NodeError
from ..schedulers.installed import hook_path

SERVICE = "gpufence.service"

_SHIPPED = Path(__file__).parent.parent / "systemd"
_PACKAGED_COMMAND = "/usr/bin/gpufence"
_OF_PACKAGES, _OF_ADMINS = Path("/usr/lib/systemd/system"), Path("/etc/systemd/system")
_RULES = Path("/etc/udev/rules.d")
_MARK = "# From `gpufence service install`, which replaces it. To change it: systemctl edit\n"


def texts() -> dict[Path, str]:
    command = str(hook_path("gpufence"))
    if not re.fullmatch(r"[\w/.+@-]+", command):
        raise NodeError(f"systemd would misread {command}: install gpufence under a plainer path")
    found = {place: (_SHIPPED / place.name).read_text() for place in _places()}
    return {
        place: _MARK + text.replace(_PACKAGED_COMMAND, command) for place, text in found.items()
    }


def _places() -> list[Path]:
    shipped = sorted(_SHIPPED.glob("*gpufence*"))
    return [(_RULES if each.suffix == ".rules" else _OF_ADMINS) / each.name for each in shipped]


def install() -> list[Path]:
    """Writes the units. It enables and starts nothing."""
    refuse_if_packaged("has its units already: systemctl enable --now gpufence")
    units = texts()
    for path in units:
        if path.is_symlink() or (path.exists() and not _is_ours(path)):
            raise NodeError(f"{path} is not from this command: move it away first")
    for path, text in units.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, text, 0o644, durable=True)
    systemctl("daemon-reload")
    return list(units)


def remove() -> list[Path]:
    ours = list(filter(_is_ours, _places()))
    for path in ours:
        path.unlink()
    systemctl("daemon-reload")
    return sorted(ours)


def disable() -> None:
    names = (SERVICE, "gpufence-metrics.timer", "gpufence-doctor.timer")
    folders = (_OF_ADMINS, _OF_PACKAGES)
    if present := [name for name in names if any((each / name).exists() for each in folders)]:
        systemctl("stop", *present)
        # By hand, because that works in an image too, where no systemd runs.
        for link in (each for name in present for each in _OF_ADMINS.glob(f"*.wants/{name}")):
            link.unlink()


def refuse_if_packaged(advice: str) -> None:
    if (_OF_PACKAGES / SERVICE).exists():
        raise NodeError(f"the gpufence package {advice}")


def systemctl(*arguments: str) -> None:
    if not Path("/run/systemd/system").is_dir():
        return
    result = subprocess.run(["systemctl", *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        raise NodeError(f"systemctl {' '.join(arguments)} failed: {result.stderr.strip()}")


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_text(errors="replace").startswith(_MARK)
