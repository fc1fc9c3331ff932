"""`status`, once or kept current."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NoReturn

from rich.console import Group, RenderableType
from rich.live import Live

from ...errors import DaemonDownError
from ...findings import some
from ...names import owner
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
_MOST_LEASES, _MOST_REFUSALS = 12, 3
_RECENT_SECONDS = 3600


def show(status: Reply, details: bool) -> None:
    screen = console()
    for part in _parts(status, details):
        screen.print(part)


def watch(ask: Callable[[], Reply], details: bool, as_json: bool) -> NoReturn:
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
                    Group(cell(time.strftime("%X"), "dim"), *_parts(look(), details)), refresh=True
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
                show(status, details)
        time.sleep(_WATCH_SECONDS)


def _parts(status: Reply, details: bool) -> Iterator[RenderableType]:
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
    yield from _gpus(status, details) if status["gpus"] else [NO_GPU]
    yield from _leases(status, details)
    yield from _not_started(status)


def _gpus(status: Reply, details: bool) -> Iterator[RenderableType]:
    """Without details, a GPU's instances are only counted."""
    rows = table("GPU", "Device", "UUID", *["PCI address"] * details, "State", "Leases")
    for gpu in (each for each in status["gpus"] if details or not each["mig"]):
        own = [lease["name"] for lease in status["leases"] if gpu["id"] in lease["gpus"]]
        parts = (each for each in status["gpus"] if each["pci_address"] == gpu["pci_address"])
        instances = Counter(each["state"] for each in parts if each["mig"] and not gpu["mig"])
        counts = ", ".join(f"{instances[each]} {each}" for each in _STATE_STYLES if instances[each])
        names = f"instances: {counts}" if counts and not own else some(gpu["leases"], 3)
        device, uuid = gpu["device"], gpu["uuid"]
        if not details:
            uuid = uuid and _shortened(uuid, [each["uuid"] or "" for each in status["gpus"]])
        facts = map(cell, (device, uuid, *[gpu["pci_address"]] * details))
        rows.add_row(
            _number(gpu), *facts, cell(gpu["state"], _STATE_STYLES[gpu["state"]]), cell(names)
        )
    yield rows
    said = set()
    for gpu in status["gpus"]:
        name = f"GPU {_name(gpu)} at {gpu['pci_address']}"
        if gpu["problem"]:
            yield cell(f"{name} cannot be leased: {gpu['problem']}", "red")
        for quarantine in gpu["quarantines"]:
            by = " by an admin" if quarantine["by_admin"] else ""
            if not gpu["mig"] or not by or (gpu["pci_address"], quarantine["reason"]) not in said:
                yield cell(f"{name} is quarantined{by}: {quarantine['reason']}", "red")
            said |= set() if gpu["mig"] else {(gpu["pci_address"], quarantine["reason"])}


def _shortened(uuid: str, others: list[str]) -> str:
    """Shortens an id, but only as far as it still names one GPU on the command line."""
    short = uuid[: len("GPU-12345678")]
    return short if sum(each.startswith(short) for each in others) == 1 else uuid


def _leases(status: Reply, details: bool) -> Iterator[RenderableType]:
    index_of = {gpu["id"]: _name(gpu) for gpu in status["gpus"]}
    rows = table("Lease", "User", "GPUs", "State", "For")
    every = status["leases"] + status["waiting"]
    is_long = not details and len(every) > _MOST_LEASES
    shown = [each for each in every if _lease_state(each) not in ("leased", "watched")]
    shown = shown[:_MOST_LEASES] if is_long else every
    for lease in shown:
        indices = ",".join(index_of.get(gpu, gpu) for gpu in lease["gpus"])
        state = cell(_lease_state(lease), _STATE_STYLES[lease["state"]])
        age = lease.get("since") and _span(_age(lease["since"]))
        alias = f" ({lease['alias']})" if lease.get("alias") else ""
        who = map(cell, (lease["name"] + alias, owner(lease), indices))
        rows.add_row(*who, state, cell(age))
    yield from ("", rows) if rows.rows else ()
    for lease in every if details else ():
        facts = {
            "runs as": lease["user"],
            "group": lease.get("group"),
            "id": lease.get("global_id"),
        }
        known = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
        yield from ("", cell(f"{lease['name']} {known}"))
        yield from (cell(f"  {path}", "dim") for path in lease["cgroups"])
    if is_long:
        users = Counter(owner(each) for each in every).most_common()
        counts = some([f"{user} {count}" for user, count in users], 4)
        yield from ("", cell(f"{len(every)} leases: {counts}. --details lists them."))


def _not_started(status: Reply) -> Iterator[RenderableType]:
    for job in status["waiting"][:_MOST_LEASES]:
        if job.get("waits_because"):
            yield cell(f"Job {job['name']} waits for {job['waits_because']}", "yellow")
    recent = [each for each in status.get("refused", ()) if _age(each["time"]) < _RECENT_SECONDS]
    for refusal in recent[-_MOST_REFUSALS:]:
        yield cell(f"Refused {_span(_age(refusal['time']))} ago: {refusal['message']}", "yellow")


def _age(stamp: str) -> float:
    return time.time() - moment(stamp).timestamp()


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
