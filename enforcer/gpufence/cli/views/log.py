"""`log`."""

from collections.abc import Iterable, Sequence

import click

from ...errors import printable
from ...findings import some
from ...trail import Record, moment
from ...trail.history import Tally, Tenure, name_of
from . import cell, console, table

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
    """Prints the records without rich, which would take minutes over a long log."""
    for record in records:
        event = click.style(f"{printable(record['event']):10}", _COLOURS.get(record["event"]))
        if record["event"] != "kept":
            click.echo(f"{_local(record['time'])}  {event}  {printable(record['message'])}")


def show_tenures(
    tenures: Sequence[Tenure], quarantines: Sequence[Record], at: str, log_begins: str | None
) -> None:
    screen = console()
    rows = table("GPUs", "Job", "User", "From", "Until")
    for each in tenures:
        until = _local(each.until) if each.until else "not ended"
        until = until if each.is_exact else f"{until} at the latest"
        who = (",".join(map(name_of, each.lease["gpus"])), *map(each.lease.get, ("job", "user")))
        rows.add_row(*map(cell, (*who, _local(each.lease["since"]), until)))
    screen.print(f"At {_local(at)}:")
    is_known = log_begins is not None and log_begins <= at
    if tenures or is_known:
        screen.print(rows if tenures else "No job had a lease.")
    for record in quarantines:
        screen.print(cell(f"Since {_local(record['time'])}: {record['message']}", "red"))
    if not is_known:
        screen.print(f"The log begins {'at ' + _local(log_begins) if log_begins else 'later'}.")


def show_summary(tallies: Sequence[Tally], since: str | None, fix: str | None) -> None:
    screen = console()
    for what, headings in _HEADINGS.items():
        has_reasons = what in ("refusal", "kill", "quarantine")
        for enforced, heading in zip((True, False), headings, strict=True):
            rows = table("User", "Times", "Last", "GPUs", "Why" if has_reasons else "Where")
            for each in (t for t in tallies if (t.what, t.enforced) == (what, enforced)):
                where = each.where or (f"job {', '.join(each.jobs)}" if each.jobs else None)
                facts = (each.user, each.count, _local(each.last), some(each.gpus))
                rows.add_row(*map(cell, (*facts, each.latest if has_reasons else where)))
            if rows.rows:
                screen.print(heading, style="bold")
                screen.print(rows)
                screen.print()
    if fix:
        screen.print("To exempt containers, keep in this line those that need every GPU, put it")
        screen.print("in gpufence.toml, and run gpufence reload:")
        click.echo(f"    {printable(fix)}\n")  # on one line, however long
    if since is None:
        screen.print("There is no audit trail: the daemon has not run here.")
    else:
        nothing = "" if tallies else " It has no such denial, refusal or kill, real or audited."
        screen.print(f"This is from the log since {_local(since)}.{nothing}")


def _local(stamp: str) -> str:
    return moment(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")
