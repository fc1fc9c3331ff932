"""The lines that a site adds to its HTCondor configuration."""

import asyncio
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import gpufence_hooks

from ... import paths
from .. import tools
from ..installed import hook_path, why_closed_to_users
from . import advert, offline

_WRAPPER = "USER_JOB_WRAPPER"
# The wrapper takes no arguments and must chain while the daemon is down, so the site's wrapper
# travels in the environment. A job can override STARTER_JOB_ENVIRONMENT, but not the variables
# that the starter sets for a resource, and nobody else has a use for those of Disk.
_CHAIN_NAME = "ENVIRONMENT_FOR_AssignedDisk"
_CHAIN_VALUE = "ENVIRONMENT_VALUE_FOR_UnAssignedDisk"
# The plain START, and those that win over it.
START_NAME = re.compile(r"(STARTD\.)?(SLOT(_TYPE_)?\d+[._])?START")
_OFFLINE = "OFFLINE_MACHINE_RESOURCE_GPUs"


def integrate() -> tuple[str, list[str]]:
    """The configuration, and warnings for the admin."""
    wrapper = hook_path(gpufence_hooks.HTCONDOR_WRAPPER)
    warnings = []
    if problem := why_jobs_cannot_run(wrapper):
        warnings.append(
            f"jobs cannot run {wrapper}: {problem}; install gpufence under /opt or /usr"
        )
    tool = tools.find("condor_config_val")
    if tool is None:
        warnings.append(
            f"condor_config_val is not on PATH, so an existing {_WRAPPER} is not chained, "
            "and a slot type's own START gets no clause"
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
    heading = (
        f"# gpufence: keep these lines after any that set {_WRAPPER}, START,\n"
        f"# STARTD_CRON_JOBLIST or {_OFFLINE}."
    )
    sections = (
        _wrapper_lines(wrapper, site),
        _cron_lines(wrapper),
        _start_lines(site),
        _offline_lines(),
    )
    return f"{heading}\n" + "\n".join("\n".join(lines) + "\n" for lines in sections)


def _wrapper_lines(wrapper: Path, site: Mapping[str, str]) -> list[str]:
    lines = []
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
    return lines


def _cron_lines(wrapper: Path) -> list[str]:
    return [
        "# Publishes the node's health: condor_status -af Machine GpufenceReady GpufenceProblem",
        "STARTD_CRON_JOBLIST = $(STARTD_CRON_JOBLIST) GPUFENCE",
        f"STARTD_CRON_GPUFENCE_EXECUTABLE = {wrapper}",
        f"STARTD_CRON_GPUFENCE_ARGS = {gpufence_hooks.CRON_OPTION}",
        "STARTD_CRON_GPUFENCE_MODE = WaitForExit",
        "STARTD_CRON_GPUFENCE_PERIOD = 1",
    ]


def _start_lines(site: Mapping[str, str]) -> list[str]:
    overrides = sorted(filter(START_NAME.fullmatch, site.keys() - {"START"}))
    return [
        "# Keeps GPU jobs, and only those, away while they could not be fenced.",
        f"GPUFENCE_START = {advert.START}",
        "START = ($(START:true)) && ($(GPUFENCE_START))",
        *(f"{name} = ($({name}:$(START))) && ($(GPUFENCE_START))" for name in overrides),
    ]


def _offline_lines() -> list[str]:
    return [
        "# The daemon lists the GPUs that are out of use, for the running startd alone.",
        f"include ifexist : {paths.HTCONDOR_OFFLINE}",
        f"{_OFFLINE} = $({_OFFLINE}) $({offline.MACRO_PREFIX}$(PID))",
    ]


async def _site_settings(tool: str) -> list[tuple[str, str, str]]:
    """Each with its name, its value and the file that sets it."""
    question = ["-dump", "-expand", "-verbose", _WRAPPER, _CHAIN_VALUE, "START$"]
    dump = await tools.run(tool, question, os.environ)
    return re.findall(r"^([\w.]+) = *(.*?) *$(?:\n # at: (.*?)(?:, line .*)?$)?", dump, re.M)


def why_jobs_cannot_run(
    wrapper: Path, hidden: Collection[str] = ("/tmp", "/var/tmp")
) -> str | None:
    for path in wrapper.parents:
        if str(path) in hidden:
            return f"HTCondor gives each job its own {path}"
    return why_closed_to_users(wrapper)
