"""`log`."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

import click

from ... import names
from ...errors import printable
from ...findings import some
from ...trail import Record, local_time
from ...trail.history import Tally, name_of
from ...trail.moments import Tenure
from . import cell, console, table

_COLOURS = {"refusal": "red", "quarantine": "red", "kill": "yellow", "denial": "yellow"}
_SHORT_UUID = re.compile(r"(GPU \d+(?: instance \d+/\d+)?) \((?:GPU|MIG)-[0-9a-f]+\)")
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


def show_records(records: Iterable[Record], details: bool) -> None:
    """Prints the records without rich, which would take minutes over a long log.

    A pipe gets one whole line for each, and a terminal gets them by day, wrapped.
    """
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    folded, last_day = 0, None
    for record in (each for each in records if each["event"] != "kept"):
        if not details and _is_routine(record):
            folded += 1
            continue
        event = click.style(f"{printable(record['event']):10}", _COLOURS.get(record["event"]))
        message = printable(record["message"])
        day, clock = local_time(record["time"]).split()
        if not width:
            click.echo(f"{day} {clock}  {event}  {message}")
            continue
        if last_day != (last_day := day):
            click.secho(day, bold=True)
        indent = len(f"{clock} {'':10} ")
        message = message if details else _SHORT_UUID.sub(r"\1", message)
        lines = textwrap.wrap(message, max(width - indent, 20), break_on_hyphens=False)
        click.echo(f"{clock} {event} " + f"\n{'':{indent}}".join(lines))
    if folded:
        click.secho(
            f"--details adds {folded} routine record{'s' * (folded > 1)}.", dim=True, err=True
        )


def _is_routine(record: Record) -> bool:
    """CUDA and NVML try every GPU, and a teardown takes no time as a rule."""
    is_quick = record["event"] == "handover" and record.get("seconds", 0) < 1
    return is_quick or record["event"] == "use" or bool(record.get("in_job"))


def show_tenures(
    tenures: Sequence[Tenure], quarantines: Sequence[Record], at: str, log_begins: str | None
) -> None:
    screen = console()
    rows = table("GPUs", "Job", "User", "From", "Until")
    for each in tenures:
        until = local_time(each.until) if each.until else "not ended"
        until = until if each.is_exact else f"{until} at the latest"
        who = (
            ",".join(map(name_of, each.lease["gpus"])),
            each.lease.get("alias") or each.lease.get("job"),
            names.owner(each.lease),
        )
        rows.add_row(*map(cell, (*who, local_time(each.lease["since"]), until)))
    screen.print(f"At {local_time(at)}:")
    is_known = log_begins is not None and log_begins <= at
    if tenures or is_known:
        screen.print(rows if tenures else "No job had a lease.")
    for record in quarantines:
        screen.print(cell(f"Since {local_time(record['time'])}: {record['message']}", "red"))
    if not is_known:
        screen.print(f"The log begins {'at ' + local_time(log_begins) if log_begins else 'later'}.")


def show_summary(
    tallies: Sequence[Tally], since: str | None, fix: str | None, of_many: bool = False
) -> None:
    screen = console()
    for what, headings in _HEADINGS.items():
        has_reasons = what in ("refusal", "kill", "quarantine")
        for enforced, heading in zip((True, False), headings, strict=True):
            rows = table(
                "User",
                "Times",
                "Last",
                "Nodes" if of_many else "GPUs",
                "Why" if has_reasons else "Where",
            )
            for each in (t for t in tallies if (t.what, t.enforced) == (what, enforced)):
                where = each.where or (f"job {', '.join(each.jobs)}" if each.jobs else None)
                facts = (
                    each.user,
                    each.count,
                    local_time(each.last),
                    some(each.nodes, 2) if of_many else some(each.gpus),
                )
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
        screen.print(f"This is from the log since {local_time(since)}.{nothing}")
