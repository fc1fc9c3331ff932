"""The lines that a site adds to its HTCondor configuration."""

import asyncio
import functools
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from ...errors import GpufenceError, SchedulerError
from .. import integration
from ..installed import hook_path, why_closed_to_users
from ..integration import Integration
from . import (
    CRON_OPTION,
    DOCKER_WRAPPER_FILE,
    SITE_WRAPPER_VARIABLE,
    SKIP_VARIABLE,
    WRAPPER_FILE,
    advert,
    docker,
    offline,
)
from .configuration import (
    WRAPPER,
    Reader,
    Settings,
    docker_names,
    is_our_wrapper,
    run_from_path,
    unwrapped_docker,
    wrapper_flaw,
)

FILE_NAME = "99-gpufence"

# The wrapper takes no arguments and must chain while the daemon is down, so the site's wrapper
# travels in the environment. A job can override STARTER_JOB_ENVIRONMENT, but not the variables
# that the starter sets for a resource, and nobody else has a use for those of Disk.
_CHAIN_NAME = "ENVIRONMENT_FOR_AssignedDisk"
_CHAIN_VALUE = "ENVIRONMENT_VALUE_FOR_UnAssignedDisk"
# What can stand before a policy's name, and then wins over the plain name.
_SCOPE = r"(STARTD\.)?(SLOT(_TYPE_)?\d+[._])?"
START_NAME = re.compile(f"{_SCOPE}START")
_OFFLINE = "OFFLINE_MACHINE_RESOURCE_GPUs"
_HEADING = "# gpufence: keep these lines after any that set"
_OWN_LINE = re.compile(r"gpufence|AssignedDisk|\A\s*(#|\Z)", re.I)
# A value from @=TAG to @TAG, or a line with those that its backslashes join to it.
_LOGICAL_LINE = re.compile(
    r"[^#\n]*@=(\w+)\s*\n(?:.*\n)*?\s*@\1\b.*\n?|(?:[^#\n].*\\[ \t\r]*\n)*.*\n?"
)

# What the wrapper has told the starter. Newer starters gather such attributes in one ad.
_FAILURE = "(TARGET.ChirpDelayedAttrs.ChirpGpufenceFailure ?: TARGET.ChirpGpufenceFailure)"
# Each policy with its value for a job that could not be executed, and HTCondor's default.
_HOLD_POLICIES = {
    "PREEMPT": ("true", "false"),
    "WANT_HOLD": ("true", "false"),
    "WANT_HOLD_REASON": ("$(GPUFENCE_FAILURE).Reason", "undefined"),
    "WANT_HOLD_SUBCODE": ("$(GPUFENCE_FAILURE).Errno", "0"),
}
_HOLDS = "GpufenceHoldsJobs"  # in a slot's ad, it tells the wrapper that a hold will come
# These would put the hold off, and matter only where the site has set them.
_DELAYING_POLICIES = {"WANT_SUSPEND": ("false", "false"), "MAXJOBRETIREMENTTIME": ("0", "0")}


def _lines() -> Integration:
    """Makes our lines, from the site's own settings where they can be read."""
    wrapper = hook_path(WRAPPER_FILE)
    warnings = []
    if problem := why_jobs_cannot_run(wrapper):
        warnings.append(
            f"jobs cannot run {wrapper}: {problem}; install gpufence under /opt or /usr"
        )
    if not shutil.which("condor_config_val"):
        warnings.append(
            f"condor_config_val is not on PATH, so an existing {WRAPPER} is not chained, "
            "and a slot type's own START gets no clause"
        )
        return Integration(configuration(wrapper, {}), warnings)
    site = asyncio.run(_site().settings())
    return Integration(configuration(wrapper, site), warnings)


def integrate() -> Integration:
    """The lines, with a warning for each file that they must follow."""
    found = _lines()
    site = asyncio.run(_site().settings()) if shutil.which("condor_config_val") else {}
    for name, value in site.items():
        if name.endswith(WRAPPER) and value and not is_our_wrapper(value):
            found.warnings.append(
                f"{asyncio.run(_site().file_that_sets(name))} sets {name}: HTCondor must read "
                f"these lines after that file; check with: condor_config_val -v {name}"
            )
    return found


def update(file: Path | None, writes: bool) -> Integration:
    """Finds the files that must change, and changes them if `writes`."""
    if not shutil.which("condor_config_val"):
        raise GpufenceError("condor_config_val is not on PATH, so the configuration cannot be read")
    found, texts = _plan(file)
    if writes and found.changed:
        before = {path: integration.read_text(path) for path in texts}
        integration.write(texts)
        try:
            # Lines that cannot be skipped may have hidden a setting of the site's until now.
            integration.write(_plan(found.file)[1])
        except SchedulerError as error:
            integration.write(before)
            raise GpufenceError(f"HTCondor rejects the result, so it is undone: {error}") from error
        for path in (each for each, text in texts.items() if not text):
            path.unlink()
    if writes:
        site = asyncio.run(_site().settings())
        docker.save_client(site.get("STARTER.DOCKER", site.get("DOCKER", "")))
    if writes or not found.changed:
        asyncio.run(_check_in_force(found))
    return found


def _site() -> Reader:
    return Reader(functools.partial(run_from_path, **{SKIP_VARIABLE: "true"}))


def _plan(file: Path | None) -> tuple[Integration, dict[Path, str]]:
    """The new text of the file that is to have our lines, and then of others that have them."""
    found = _lines()
    sources = (Path(each) for each in asyncio.run(Reader().sources()) if not each.endswith("|"))
    texts = {path: integration.read_text(path) for path in sources}
    holders = [path for path, text in texts.items() if _HEADING in text]
    found.file = target = file or (holders[-1] if holders else _usual_file())
    theirs = without_our_lines(integration.read_text(target))
    wanted = {target: integration.joined(theirs, found.configuration)}
    others = (path for path in holders if path.resolve() != target.resolve())
    wanted |= {path: without_our_lines(texts[path]) for path in others}
    found.changed = integration.differing(wanted)
    return found, wanted


def _usual_file() -> Path:
    directories = [each for each in map(Path, asyncio.run(Reader().directories())) if each.is_dir()]
    if not directories:
        raise GpufenceError("HTCondor has no LOCAL_CONFIG_DIR: name one of its files with --file")
    return directories[-1] / FILE_NAME


async def _check_in_force(found: Integration) -> None:
    """Raises if HTCondor does not read the file, or reads another after it that undoes it."""
    config = Reader()
    settings = await config.settings()
    if "GPUFENCE_START" not in settings:
        raise GpufenceError(f"{found.file} has gpufence's lines, but HTCondor does not read it")
    if name := next(replaced_settings(settings), None):
        later = await config.file_that_sets(name)
        raise GpufenceError(
            f"{found.file} has gpufence's lines, but {later} comes later and replaces {name}; "
            f"run: gpufence integrate htcondor --write --file {later}"
        )


def replaced_settings(settings: Settings) -> Iterator[str]:
    """The names of those of our settings that are not in force."""
    if flaw := wrapper_flaw(settings):
        yield flaw.split()[0]
    yield from filter(None, [unwrapped_docker(settings)])
    joblist = _names_of("STARTD_CRON_JOBLIST", settings)[-1]
    if "GPUFENCE" not in re.split(r"[\s,]+", settings.get(joblist, "").upper()):
        yield joblist
    yield from (n for n in filter(START_NAME.fullmatch, settings) if "Gpufence" not in settings[n])
    yield from replaced_hold_policies(settings)


def replaced_hold_policies(settings: Settings) -> list[str]:
    names = [
        *_names_of("STARTD_ATTRS", settings),
        *(name for name, _, _ in _hold_policies(settings)),
    ]
    return [name for name in names if "Gpufence" not in settings.get(name, "")]


def _names_of(name: str, site: Settings) -> list[str]:
    """A setting's name, and then its STARTD. form if the site uses that, since it would win."""
    return [name, *filter(site.__contains__, [f"STARTD.{name}"])]


def without_our_lines(text: str) -> str:
    """Removes gpufence's block, but keeps the lines that the site has put into it."""
    kept, is_ours = [], False
    has_condition, depth = False, 0  # the depth is that of the site's own conditions
    for line in (found[0] for found in _LOGICAL_LINE.finditer(text)):
        is_ours = is_ours or line.startswith(_HEADING)
        word = "".join(line.lower().split()[:1])
        has_condition = has_condition or (is_ours and SKIP_VARIABLE in line)
        is_theirs = is_ours and word in ("if", "elif", "else") and SKIP_VARIABLE not in line
        is_last = (word, depth) == ("endif", 0) if has_condition else offline.MACRO_PREFIX in line
        if not is_ours or is_theirs or not (is_last or _OWN_LINE.search(line)):
            kept.append(line)
        depth += (is_theirs and word == "if") - (depth > 0 and word == "endif")
        if is_last:
            is_ours = has_condition = False
    return "".join(kept) if "".join(kept).strip() else ""


def configuration(wrapper: Path, site: Settings) -> str:
    heading = (
        f"{_HEADING} {WRAPPER}, START,\n"
        f"# DOCKER, PREEMPT, STARTD_CRON_JOBLIST or {_OFFLINE}.\n"
        "# `gpufence integrate` sets this variable, to read your own settings.\n"
        f"if ! $ENV({SKIP_VARIABLE}:false)"
    )
    sections = (
        _wrapper_lines(wrapper, site),
        _docker_lines(wrapper, site),
        _cron_lines(wrapper, site),
        _group_lines(site),
        _start_lines(site),
        _hold_lines(site),
        _offline_lines(),
    )
    body = "".join("\n".join(lines) + "\n\n" for lines in sections if lines)
    return f"{heading}\n\n{body}endif\n"


def _wrapper_lines(wrapper: Path, site: Settings) -> list[str]:
    lines = []
    # STARTER.USER_JOB_WRAPPER and its like would win over the plain name.
    prefixes = {name.removesuffix(WRAPPER) for name in site if name.endswith(f".{WRAPPER}")}
    chained_above = False
    for prefix in ("", *sorted(prefixes)):
        theirs = site.get(prefix + WRAPPER, "")
        if Path(theirs).name == wrapper.name:
            theirs = site.get((prefix + _CHAIN_VALUE).upper(), "")
        lines.append(f"{prefix}{WRAPPER} = {wrapper}")
        if theirs:
            lines.append("# The site's own wrapper runs next, inside the fence.")
        if theirs or chained_above:
            lines.append(f"{prefix}{_CHAIN_NAME} = {SITE_WRAPPER_VARIABLE}")
            lines.append(f"{prefix}{_CHAIN_VALUE} = {theirs}".rstrip())
            chained_above = True
    return lines


def _docker_lines(wrapper: Path, site: Settings) -> list[str]:
    names = docker_names(site) if site else ["DOCKER"]
    comment = (
        "# Leases a Docker job its GPUs, and then runs the DOCKER that was set before this line."
    )
    lines = [f"{name} = {wrapper.with_name(DOCKER_WRAPPER_FILE)}" for name in names]
    return lines and [comment, *lines]


def _group_lines(site: Settings) -> list[str]:
    return [
        "# Shows in a slot's ad where its job's accounting group ends and the user's name begins.",
        "GPUFENCE_JOB_ATTRS = AcctGroup",
        *(f"{n} = $({n}) $(GPUFENCE_JOB_ATTRS)" for n in _names_of("STARTD_JOB_ATTRS", site)),
    ]


def _cron_lines(wrapper: Path, site: Settings) -> list[str]:
    return [
        "# Publishes the node's health: condor_status -af Machine GpufenceReady GpufenceProblem",
        *(f"{name} = $({name}) GPUFENCE" for name in _names_of("STARTD_CRON_JOBLIST", site)),
        f"STARTD_CRON_GPUFENCE_EXECUTABLE = {wrapper}",
        f"STARTD_CRON_GPUFENCE_ARGS = {CRON_OPTION}",
        "STARTD_CRON_GPUFENCE_MODE = WaitForExit",
        "STARTD_CRON_GPUFENCE_PERIOD = 1",
    ]


def _start_lines(site: Settings) -> list[str]:
    overrides = sorted(filter(START_NAME.fullmatch, site.keys() - {"START"}))
    return [
        "# Keeps GPU jobs, and only those, away while they could not be fenced.",
        f"GPUFENCE_START = {advert.START}",
        "START = ($(START:true)) && ($(GPUFENCE_START))",
        *(f"{name} = ($({name}:$(START))) && ($(GPUFENCE_START))" for name in overrides),
    ]


def _hold_lines(site: Settings) -> list[str]:
    """A wrapper cannot hold its job. It tells the starter, whose next update brings these on."""
    # The attribute stays in the job's ad, so it says which of the job's runs it is about.
    return [
        "# Holds a job whose executable cannot be run, as HTCondor does where there is no wrapper.",
        f"GPUFENCE_FAILURE = {_FAILURE}",
        "GPUFENCE_HOLD = ($(GPUFENCE_FAILURE).Run == TARGET.NumShadowStarts) =?= true",
        f"{_HOLDS} = true",
        *(f"{name} = $({name}) {_HOLDS}" for name in _names_of("STARTD_ATTRS", site)),
        *(
            f"{name} = ifThenElse({_condition(name)}, {value}, $({name}:{default}))"
            for name, value, default in _hold_policies(site)
        ),
    ]


def _condition(policy: str) -> str:
    """The negotiator reads the retirement time, and would group jobs by each attribute in it."""
    return 'eval("$(GPUFENCE_HOLD)")' if "RETIREMENT" in policy else "$(GPUFENCE_HOLD)"


def _hold_policies(site: Settings) -> Iterator[tuple[str, str, str]]:
    """Each name under which one of the policies is set, with our value and HTCondor's default."""
    for policy, (value, default) in (_HOLD_POLICIES | _DELAYING_POLICIES).items():
        names = {name for name in site if re.fullmatch(f"{_SCOPE}{policy}(_VANILLA)?", name)}
        if policy in _HOLD_POLICIES:
            names = {policy, *filter(site.get, names)}
        else:
            names = {name for name in names if site[name].lower() not in ("", default)}
        yield from ((name, value, default) for name in sorted(names))


def _offline_lines() -> list[str]:
    return [
        "# The daemon lists the GPUs that are out of use, for the running startd alone.",
        f"include ifexist : {offline.FILE}",
        f"{_OFFLINE} = $({_OFFLINE}) $({offline.MACRO_PREFIX}$(PID))",
    ]


def why_jobs_cannot_run(
    wrapper: Path, hidden: Collection[str] = ("/tmp", "/var/tmp")
) -> str | None:
    for path in wrapper.parents:
        if str(path) in hidden:
            return f"HTCondor gives each job its own {path}"
    return why_closed_to_users(wrapper)
