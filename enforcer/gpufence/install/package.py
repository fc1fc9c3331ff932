"""What the deb and the rpm do once they are unpacked, and before they are removed.

Schedulers are given links to the hooks. No package owns those, so each can turn into a stand-in in
one step, and stay when the package has gone.
"""

import compileall
import contextlib
import re
import shlex
import shutil
from pathlib import Path

from gpufence_hooks import CRON_OPTION, HTCONDOR_WRAPPER, SITE_WRAPPER_VARIABLE
from gpufence_hooks import slurm as slurm_hooks
from gpufence_hooks.slurm import SlurmError, slurmd
from gpufence_hooks.slurm.chain import site_programs
from gpufence_hooks.slurm.conf import Conf

from .. import files, store
from ..errors import NodeError, warn
from . import removal, units

LIBRARIES = Path("/usr/lib/gpufence/python")
HOOKS = Path("/usr/lib/gpufence/hooks")
LINKS = Path("/usr/libexec/gpufence")

_SPARES = LINKS / ".stand-ins"  # for a removal in which none of our code can run
_NEVER_IMPORTED = re.compile(r"/(pygments|markdown_it|mdurl)/")
_STAND_IN = """#!/bin/sh
# gpufence has been removed, and this only passes jobs through. Delete it once the scheduler has
# loaded a configuration without gpufence's lines.
"""
_WRAPPER = f"""if [ "$1" = {CRON_OPTION} ]; then
	printf 'GpufenceReady = true\\nGpufenceMode = "removed"\\nGpufencePausedUsers = ""\\n'
	echo '- update:true'
	exec sleep 10
fi
if [ -n "${SITE_WRAPPER_VARIABLE}" ]; then
	set -- "${SITE_WRAPPER_VARIABLE}" "$@"
	unset {SITE_WRAPPER_VARIABLE}
fi
exec "$@"
"""


def installed() -> None:
    """After an upgrade too. It starts nothing that was not running."""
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
    """It still runs the site's own program, if the hook did."""
    if name == HTCONDOR_WRAPPER:
        return _STAND_IN + _WRAPPER
    [key] = (key for key, hook in slurm_hooks.HOOKS.items() if hook == name)
    if key == "TaskProlog":
        return (HOOKS / name).read_text()  # it needs nothing of ours
    running, programs = slurmd.find(None), []
    slurm = running.slurm if running else slurmd.Installation()
    try:
        programs = site_programs(slurm, Conf(slurm.find_conf()), key)
    except SlurmError as error:
        if Path(slurm.tool("slurmd")).is_absolute():
            warn(f"a stand-in for the {key} hook would run no {key} of yours: {error}")
    return _STAND_IN + "".join(f"{shlex.quote(program)} || exit\n" for program in programs)


def _drop_bytecode(orphans_only: bool) -> None:
    for cache in list(LIBRARIES.rglob("__pycache__")):
        if not (orphans_only and any(cache.parent.glob("*.py"))):
            shutil.rmtree(cache)
