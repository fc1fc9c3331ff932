"""Takes single GPUs out of the startd's offer, and puts them back.

An id that is offline when the startd starts stays so until it restarts. So each list is filed
under one startd's pid, and a new startd begins with every GPU.
"""

import asyncio
import re
import time
from collections.abc import Collection

from ... import files, paths
from ...errors import SchedulerError
from ...node import processes
from . import ads, starters
from .startd import Startd

FILE = paths.RUN / "htcondor-offline"  # the startd's configuration includes it
MACRO_PREFIX = "GPUFENCE_OFFLINE_"

_RECONFIG_SECONDS = 15
_POLL_SECONDS = 0.2
_PLAIN_ID = re.compile(r"[\w./:-]+", re.ASCII)
_LINE = re.compile(rf"^({MACRO_PREFIX}\d{{1,9}}) = ([\w./:,-]*)$", re.ASCII | re.M)


def is_on_file(startd: Startd) -> bool:
    return _macro(startd) in _read()


async def set_ids(startd: Startd, ids: Collection[str]) -> None:
    """Returns once the startd says that they are offline."""
    startd.offline_since = {name: at for name, at in startd.offline_since.items() if name in ids}
    # An empty list stays on file until the startd has been told, in case we crash in between.
    _write(startd, ",".join(sorted(filter(_PLAIN_ID.fullmatch, ids))))
    startd.reconfigure()
    deadline = time.monotonic() + _RECONFIG_SECONDS
    while ids and (online := set(ids) - ads.offline_ids(await startd.slot_ads())):
        if time.monotonic() > deadline:
            raise SchedulerError(
                f"the startd does not take {', '.join(sorted(online))} offline: "
                "no later line may set OFFLINE_MACHINE_RESOURCE_GPUs"
            )
        await asyncio.sleep(_POLL_SECONDS)
    startd.offline_since = dict.fromkeys(ids, processes.ticks_now()) | startd.offline_since
    if not ids:
        _write(startd, None)


def clear_all() -> None:
    """Puts every GPU back online. It needs no daemon."""
    macros = _read()
    FILE.unlink(missing_ok=True)
    for process in starters.running_startds() if macros else ():
        if _macro(startd := Startd(process)) in macros:
            startd.reconfigure()


def _macro(startd: Startd) -> str:
    return f"{MACRO_PREFIX}{processes.pid_in_own_namespace(startd.process)}"


def _read() -> dict[str, str]:
    try:
        text = FILE.read_text(errors="replace")
    except FileNotFoundError:
        return {}
    return dict(_LINE.findall(text))


def _write(startd: Startd, ids: str | None) -> None:
    lists = {
        macro: value
        for macro, value in _read().items()
        if macro != _macro(startd) and processes.identify(int(macro.removeprefix(MACRO_PREFIX)))
    }
    if ids is not None:
        lists[_macro(startd)] = ids
    text = "".join(f"{macro} = {value}\n" for macro, value in lists.items())
    files.replace(FILE, text, 0o644)
