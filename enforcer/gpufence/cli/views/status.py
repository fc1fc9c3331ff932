"""`status`, once or kept current."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NoReturn

from rich.console import Console, Group, RenderableType
from rich.live import Live

from ...errors import DaemonDownError
from ...protocol import Reply
from ...trail import moment
from ..common import print_json
from . import NO_GPU, cell, console, number, table

_STATE_STYLES = {
    "free": "green",
    "leased": "cyan",
    "waiting": "yellow",
    "clearing": "yellow",
    "quarantined": "red",
}
_WATCH_SECONDS = 1
_WIDE = 100


def show(status: Reply) -> None:
    screen = console()
    for part in _parts(status, screen):
        screen.print(part)


def watch(ask: Callable[[], Reply], as_json: bool) -> NoReturn:
    """Shows the status again at each change, even across a restart of the daemon."""

    def look() -> Reply:
        try:
            return ask()
        except DaemonDownError as error:
            return {"error": str(error)}

    screen = console()
    if screen.is_terminal and not as_json:
        screen.soft_wrap = False
        with Live(console=screen, screen=True, auto_refresh=False) as live:
            while True:
                live.update(
                    Group(cell(time.strftime("%X"), "dim"), *_parts(look(), screen)), refresh=True
                )
                time.sleep(_WATCH_SECONDS)
    shown = None
    while True:
        status = look()
        if shown != (shown := status | {"totals": None}):
            if as_json:
                print_json(status, indent=None)
            else:
                screen.print(f"--- {time.strftime('%F %X')}")
                show(status)
        time.sleep(_WATCH_SECONDS)


def _parts(status: Reply, screen: Console) -> Iterator[RenderableType]:
    if "error" in status:
        yield cell(status["error"], "bold red")
        return
    counts = Counter(gpu["state"] for gpu in status["gpus"] if not gpu["mig"])
    tally = ", ".join(f"{counts[state]} {state}" for state in _STATE_STYLES if counts[state])
    mode = "disarmed" if status.get("disarmed") else status["mode"]
    head = f"Mode: {mode}. The guard is {'' if status['armed'] else 'NOT '}armed."
    is_sound = status["armed"] and status["mode"] == "enforce"
    yield cell(f"{head} GPUs: {tally or 'none'}.", "bold" if is_sound else "bold yellow")
    for warning in status["warnings"]:
        yield cell(f"Warning: {warning}", "bold yellow")
    yield ""
    yield from _gpus(status, screen.width < _WIDE) if status["gpus"] else [NO_GPU]
    yield from _leases(status)


def _gpus(status: Reply, is_narrow: bool) -> Iterator[RenderableType]:
    """A narrow window gets short UUIDs, and MIG instances only counted while they are free."""
    instances = Counter((gpu["index"], gpu["state"]) for gpu in status["gpus"] if gpu["mig"])
    rows = table("GPU", "Device", "UUID", "State", "Leases")
    for gpu in status["gpus"]:
        own = [lease["name"] for lease in status["leases"] if gpu["id"] in lease["gpus"]]
        is_split = gpu["leases"] and not own and not gpu["mig"]
        names = "(its instances)" if is_split else ", ".join(gpu["leases"])
        state, device, uuid = (
            cell(gpu["state"], _STATE_STYLES[gpu["state"]]),
            gpu["device"],
            gpu["uuid"],
        )
        if is_narrow:
            device = device and device.rpartition("/")[2]
            uuid = uuid and _shortened(uuid, [each["uuid"] or "" for each in status["gpus"]])
            if not gpu["mig"] and (free := instances[gpu["index"], "free"]):
                names = f"{names} {free} instances free".lstrip()
        if not (is_narrow and gpu["mig"] and gpu["state"] == "free"):
            rows.add_row(_number(gpu), cell(device), cell(uuid), state, cell(names))
    yield rows
    for gpu in status["gpus"]:
        if gpu["problem"]:
            place = _name(gpu) if gpu["mig"] or gpu["vendor"] == "amd" else gpu["pci_address"]
            yield cell(f"GPU {place} cannot be leased: {gpu['problem']}", "red")
        for quarantine in gpu["quarantines"]:
            by = " by an admin" if quarantine["by_admin"] else ""
            yield cell(f"GPU {_name(gpu)} is quarantined{by}: {quarantine['reason']}", "red")


def _shortened(uuid: str, others: list[str]) -> str:
    """Shortens an id, but only as far as it still names one GPU on the command line."""
    short = uuid[: len("GPU-12345678")]
    return short if sum(each.startswith(short) for each in others) == 1 else uuid


def _leases(status: Reply) -> Iterator[RenderableType]:
    index_of = {gpu["id"]: _name(gpu) for gpu in status["gpus"]}
    rows = table("Lease", "User", "GPUs", "State", "For", "Cgroups")
    for lease in status["leases"] + status["waiting"]:
        indices = ",".join(index_of.get(gpu, gpu) for gpu in lease["gpus"])
        state = cell(_lease_state(lease), _STATE_STYLES[lease["state"]])
        age = lease.get("since") and _span(time.time() - moment(lease["since"]).timestamp())
        who = map(cell, (lease["name"], lease["user"], indices))
        rows.add_row(*who, state, cell(age), cell(" ".join(lease["cgroups"])))
    yield from ("", rows) if rows.rows else ()


def _number(gpu: Reply) -> str:
    return number(gpu["index"], gpu["mig"])


def _name(gpu: Reply) -> str:
    return gpu["id"] if gpu["index"] is None else _number(gpu)


def _span(seconds: float) -> str:
    minutes, seconds = divmod(max(int(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes}m" if hours else f"{minutes}m" if minutes else f"{seconds}s"


def _lease_state(lease: Reply) -> str:
    if lease["state"] != "leased":
        return str(lease["state"])
    if lease["evicted_for"]:
        return f"evicted for {lease['evicted_for']}"
    if lease["provisional"]:
        return "adopted, GPUs not yet known"
    return "leased" if lease["enforced"] else "watched"
