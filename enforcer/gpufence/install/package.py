"""What the deb and the rpm do once they are unpacked, and before they are removed.

Schedulers are given links to the hooks. No package owns those, so each can turn into a stand-in in
one step, and stay when the package has gone.
"""

import compileall
import contextlib
import re
import shutil
from pathlib import Path

from .. import files, schedulers, store
from ..errors import NodeError, warn
from . import removal, units

LIBRARIES = Path("/usr/lib/gpufence/python")
HOOKS = Path("/usr/lib/gpufence/hooks")
LINKS = Path("/usr/libexec/gpufence")

_SPARES = LINKS / ".stand-ins"  # for a removal in which none of our code can run
_NEVER_IMPORTED = re.compile(r"/(pygments|markdown_it|mdurl)/")


def installed() -> None:
    """Finishes an installation or an upgrade. It starts nothing that was not running."""
    _drop_bytecode(orphans_only=True)
    # The daemon's sandbox cannot write here, and neither can a user.
    compileall.compile_dir(LIBRARIES, quiet=2, rx=_NEVER_IMPORTED)
    _SPARES.mkdir(parents=True, exist_ok=True)
    LINKS.chmod(0o755)
    for hook in HOOKS.iterdir():
        files.replace(_SPARES / hook.name, _stand_in(hook.name), 0o755)
        with contextlib.suppress(FileExistsError):
            (LINKS / hook.name).symlink_to(hook)
    if not all((LINKS / hook.name).is_symlink() for hook in HOOKS.iterdir()):
        warn(f"{LINKS} keeps its stand-ins until the service starts")
    units.systemctl("daemon-reload")
    if store.is_disarmed():
        warn("this node is disarmed, and stays so until the service next starts")
        return
    try:
        units.systemctl("try-restart", units.SERVICE)
    except NodeError as error:
        warn(f"the guard stays as it was, and no GPU job starts: {error}")


def removing() -> None:
    removal.switch_off()
    in_use = removal.hooks_in_use()
    for link in (LINKS / hook.name for hook in HOOKS.iterdir()):
        if link.name in in_use:
            LINKS.mkdir(parents=True, exist_ok=True)
            files.replace(link, _stand_in(link.name), 0o755, durable=True)
        else:
            link.unlink(missing_ok=True)
    shutil.rmtree(_SPARES, ignore_errors=True)
    if in_use:
        warn(f"a scheduler may still run the hooks, so {LINKS} keeps stand-ins that do nothing")
    else:
        with contextlib.suppress(OSError):
            LINKS.rmdir()
    _drop_bytecode(orphans_only=False)


def _stand_in(name: str) -> str:
    [admin] = (each for each in schedulers.all_admins() if name in each.hook_files)
    return admin.stand_in(HOOKS / name)


def _drop_bytecode(orphans_only: bool) -> None:
    for cache in list(LIBRARIES.rglob("__pycache__")):
        if not (orphans_only and any(cache.parent.glob("*.py"))):
            shutil.rmtree(cache)
