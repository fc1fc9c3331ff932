"""The lines that a site adds to its HTCondor configuration."""

import asyncio
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

import gpufence_hooks

from ...errors import GpufenceError
from . import tools

_WRAPPER = "USER_JOB_WRAPPER"
# The wrapper takes no arguments and must chain while the daemon is down, so the site's wrapper
# travels in the environment. A job can override STARTER_JOB_ENVIRONMENT, but not the variables
# that the starter sets for a resource, and nobody else has a use for those of Disk.
_CHAIN_NAME = "ENVIRONMENT_FOR_AssignedDisk"
_CHAIN_VALUE = "ENVIRONMENT_VALUE_FOR_UnAssignedDisk"


def integrate() -> tuple[str, list[str]]:
    """The configuration, and warnings for the admin."""
    wrapper = gpufence_hooks.installed_path(gpufence_hooks.HTCONDOR_WRAPPER)
    if wrapper is None:
        raise GpufenceError(f"{gpufence_hooks.HTCONDOR_WRAPPER} is missing: reinstall gpufence")
    warnings = []
    if problem := _why_jobs_cannot_run(wrapper):
        warnings.append(
            f"jobs cannot run {wrapper}: {problem}; install gpufence under /opt or /usr"
        )
    tool = tools.find("condor_config_val")
    if tool is None:
        warnings.append(
            f"condor_config_val is not on PATH, so an existing {_WRAPPER} is not chained"
        )
    site = {}
    for name, value, file in asyncio.run(_site_settings(tool)) if tool else ():
        site[name.upper()] = value
        if name.upper().endswith(_WRAPPER) and value and Path(value).name != wrapper.name:
            warnings.append(
                f"{file} sets {name}: HTCondor must read these lines after that file, or GPU "
                f"jobs will get no GPU; check with: condor_config_val -v {name}"
            )
    return configuration(wrapper, site), warnings


def configuration(wrapper: Path, site: Mapping[str, str]) -> str:
    """`site` has the present settings, by names in upper case."""
    lines = [f"# gpufence: keep these lines after any other that sets {_WRAPPER}."]
    # STARTER.USER_JOB_WRAPPER and its like would win over the plain name.
    prefixes = {name.removesuffix(_WRAPPER) for name in site if name.endswith(f".{_WRAPPER}")}
    chained_above = False
    for prefix in ("", *sorted(prefixes)):
        theirs = site.get(prefix + _WRAPPER, "")
        if Path(theirs).name == wrapper.name:
            theirs = site.get((prefix + _CHAIN_VALUE).upper(), "")
        lines.append(f"{prefix}{_WRAPPER} = {wrapper}")
        if theirs:
            lines.append("# The site's own wrapper runs next, inside the fence.")
        if theirs or chained_above:
            lines.append(f"{prefix}{_CHAIN_NAME} = {gpufence_hooks.SITE_WRAPPER_VARIABLE}")
            lines.append(f"{prefix}{_CHAIN_VALUE} = {theirs}".rstrip())
            chained_above = True
    return "\n".join(lines) + "\n"


async def _site_settings(tool: str) -> list[tuple[str, str, str]]:
    """Each with its name, its value and the file that sets it."""
    question = ["-dump", "-expand", "-verbose", _WRAPPER, _CHAIN_VALUE]
    dump = await tools.run(tool, question, os.environ)
    return re.findall(r"^([\w.]+) = *(.*?) *$(?:\n # at: (.*?)(?:, line .*)?$)?", dump, re.M)


def _why_jobs_cannot_run(wrapper: Path) -> str | None:
    for path in (*reversed(wrapper.parents), wrapper):
        if str(path) in ("/tmp", "/var/tmp"):
            return f"HTCondor gives each job its own {path}"
        if not path.stat().st_mode & stat.S_IXOTH:
            return f"{path} is closed to other users"
    return None
