"""`log`."""

from collections.abc import Iterable, Sequence

import click

from ...errors import printable
from ...trail import Record, moment
from ...trail.history import Tally, Tenure
from ...verify import some
from . import cell, console, number, table

_COLOURS = {"refusal": "red", "quarantine": "red", "kill": "yellow", "denial": "yellow"}
_HEADINGS = {
    "denial": ("Denied, outside any job", "Would have been denied, outside any job"),
    "refusal": ("Refused", "Would have waited, or been refused"),
    "kill": ("Killed at the end of a job", "Would have been killed at the end of a job"),
    "quarantine": ("Quarantines", "Quarantines"),
    "renumbering": ("", "Would have had their GPUs renumbered from 0"),
    "denial-in-job": (
        "Denied another job's GPU. CUDA and NVML try every one, so this is routine",
        "Would have been denied another GPU. CUDA and NVML try every one, so this is routine",
    ),
}


def show_records(records: Iterable[Record]) -> None:
    """Not through rich, which would take minutes over a long log."""
    for record in records:
        event = click.style(f"{printable(record['event']):10}", _COLOURS.get(record["event"]))
        if record["event"] != "kept":
            click.echo(f"{_local(record['time'])}  {event}  {printable(record['message'])}")


def show_tenures(tenures: Sequence[Tenure], at: str, log_begins: str | None) -> None:
    screen = console()
    rows = table("GPUs", "Job", "User", "From", "Until")
    for each in tenures:
        gpus = ",".join(number(gpu.get("index"), gpu.get("mig")) for gpu in each.lease["gpus"])
        until = _local(each.until) if each.until else "no end on record"
        until = until if each.is_exact else f"{until} at the latest"
        who = (gpus, each.lease.get("job"), each.lease.get("user"))
        rows.add_row(*map(cell, (*who, _local(each.lease["since"]), until)))
    screen.print(f"At {_local(at)}:")
    is_known = log_begins is not None and log_begins <= at
    if tenures or is_known:
        screen.print(rows if tenures else "No such lease.")
    if not is_known:
        screen.print(f"The log begins {'at ' + _local(log_begins) if log_begins else 'later'}.")


def show_summary(tallies: Sequence[Tally]) -> None:
    screen = console()
    for what, headings in _HEADINGS.items():
        for enforced, heading in zip((True, False), headings, strict=True):
            own = [each for each in tallies if (each.what, each.enforced) == (what, enforced)]
            rows = table("User", "Times", "Last", "GPUs", "Where", "Why")
            for each in own:
                gpus = some([name.rpartition("/")[2] for name in each.gpus])
                where = each.where or (each.jobs and f"job {', '.join(each.jobs)}") or None
                why = each.latest if what in ("refusal", "kill", "quarantine") else None
                rows.add_row(
                    *map(cell, (each.user, each.count, _local(each.last), gpus, where, why))
                )
            if own:
                screen.print(heading, style="bold")
                screen.print(rows)
                screen.print()
    if not tallies:
        screen.print("Nobody was denied, refused or killed, and nobody would have been.")


def _local(stamp: str) -> str:
    return moment(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")
