"""HTCondor's part of the commands and the packages."""

import asyncio
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...errors import GpufenceError, SchedulerError, describe, warn
from ...findings import Finding
from ...model import Gpu
from ...node.cgroups import Hierarchy
from ...site import Site
from ..api import STAND_IN_HEADER, Admin, Records
from ..integration import Integration
from . import (
    CRON_OPTION,
    DOCKER_WRAPPER_FILE,
    NAME,
    SITE_WRAPPER_VARIABLE,
    SKIP_VARIABLE,
    WRAPPER_FILE,
    checks,
    integrate,
    offline,
    records,
    starters,
)
from .configuration import run_from_path
from .jobs import HtcondorJobs

_STAND_IN = f"""if [ "$1" = {CRON_OPTION} ]; then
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
_DOCKER_STAND_IN = f"""\
docker=$({SKIP_VARIABLE}=true condor_config_val -subsystem STARTER DOCKER) || exit
case $docker in
*/{DOCKER_WRAPPER_FILE}) exit 126 ;;
"sudo "*) exec /usr/bin/$docker "$@" ;;
esac
exec "$docker" "$@"
"""


class HtcondorAdmin(Admin):
    """Reads, checks and sets up HTCondor on this node."""

    name = NAME
    title = "HTCondor"
    reconfigure_command = "condor_reconfig"
    hook_files = (WRAPPER_FILE, DOCKER_WRAPPER_FILE)

    async def read_records(self, hierarchy: Hierarchy, gpus: Sequence[Gpu]) -> Records:
        return Records(await records.read_assignments(HtcondorJobs(hierarchy), gpus))

    def check(self, site: Site) -> Iterable[Finding]:
        return checks.check(site)

    def lines(self) -> Integration:
        return integrate.integrate()

    def update_lines(self, file: Path | None, writes: bool) -> Integration:
        return integrate.update(file, writes)

    def after_disarm(self) -> None:
        try:
            offline.clear_all()
        except (GpufenceError, OSError) as error:
            warn(f"GPUs stay offline in HTCondor until condor_reconfig -startd: {describe(error)}")

    def example_lines(self, hook_folder: Path) -> str:
        return integrate.configuration(hook_folder / WRAPPER_FILE, {})

    def may_call_hooks(self) -> bool:
        if os.path.exists("/proc/self") and starters.running_startds():
            return True
        if not shutil.which("condor_config_val"):
            return False
        try:
            return WRAPPER_FILE in asyncio.run(run_from_path("condor_config_val", "-dump"))
        except SchedulerError:
            return True

    def stand_in(self, hook: Path) -> str:
        return STAND_IN_HEADER + (_STAND_IN if hook.name == WRAPPER_FILE else _DOCKER_STAND_IN)
