"""`report`."""

import csv
import itertools
import json
import re
import sys
from collections.abc import Iterable

import click
from rich.text import Text

from ... import trail
from ...report import timelines as steps
from ...report.timelines import Timelines
from ...report.totals import Row, Totals
from ..common import JSON_FORMAT
from . import cell, console, table

_MOST_ROWS = 40  # on a terminal
_KEY_WIDTH, _SHORT_KEY, _BAR_WIDTH, _STEPS = 20, 16, 12, 40
_MARKS = {
    steps.HELD: ("█", "green"),
    steps.UNHELD: ("░", "yellow"),
    steps.UNSAMPLED: ("-", "cyan"),
    steps.QUARANTINED: ("x", "red"),
    steps.FREE: ("·", "dim"),
}
_HELD_IS_NOT_BUSY = "Held means that the job had the GPU open. That is not the same as busy."


def timelines(since: float, until: float) -> Timelines | None:
    return Timelines(since, until, _STEPS) if sys.stdout.isatty() else None


def print_csv(by: str, totals: Totals) -> None:
    out = csv.writer(sys.stdout, lineterminator="\n")
    out.writerow([by, *Row._fields[1:]])
    for key, *numbers in totals.rows():
        # A spreadsheet would run it as a formula.
        is_formula = key.lstrip().startswith(("=", "+", "-", "@"))
        out.writerow(["'" * is_formula + key, *(_plain(each) for each in numbers)])


def _plain(number: object) -> str:
    return "" if number is None else f"{number:.6f}".rstrip("0").rstrip(".") or "0"


def print_json(by: str, totals: Totals, about: dict[str, str | None]) -> None:
    """A row at a time, since there can be millions."""

    def fields(row: Row) -> dict[str, object]:
        return dict(zip((by, *Row._fields[1:]), row, strict=True))

    total = {key: each for key, each in fields(totals.total()).items() if key != by}
    head = json.dumps({"format": JSON_FORMAT, "by": by, **about, "total": total})
    sys.stdout.write(f'{head[:-1]}, "rows": [')
    for number, row in enumerate(totals.rows()):
        sys.stdout.write(f"{',' * bool(number)}\n  {json.dumps(fields(row))}")
    sys.stdout.write("\n]}\n")


def show(
    by: str, totals: Totals, since: str | None, until: str | None, gpus: Timelines | None
) -> None:
    screen, total = console(), totals.total()
    if since is None:
        screen.print("There is no audit trail: the daemon has not run here.")
        return
    held = "" if total.held_share is None else f", {total.held_share:.0%} of them held"
    lost = f" {_hours(total.quarantine_hours)} lost to quarantine." * bool(total.quarantine_hours)
    screen.print(f"{_hours(total.gpu_hours)} GPU-hours leased{held}.{lost}", style="bold")
    screen.print(
        f"From {trail.local_time(since)}{f' to {trail.local_time(until)}' if until else ''}.\n"
    )
    if not screen.is_terminal:
        _print_plain(by, totals.rows())
    elif rows := list(itertools.islice(totals.rows(), _MOST_ROWS)):
        screen.print(_with_timelines(rows, gpus) if gpus else _with_bars(by, rows))
        if (more := len(totals) - len(rows)) > 0:
            screen.print(f"… and {more} more, which --csv has.", style="dim")
        kinds = _MARKS if gpus else (steps.HELD, steps.UNHELD, steps.UNSAMPLED)
        screen.print(Text("\n") + Text("  ").join(_mark(each) + f" {each}" for each in kinds))
        if gpus:
            ends = (trail.local_time(trail.stamp(each)) for each in (gpus.since, gpus.until))
            screen.print("The timeline runs from {} to {}.".format(*ends), style="dim")
    screen.print(_HELD_IS_NOT_BUSY, style="dim")


def _print_plain(by: str, rows: Iterable[Row]) -> None:
    """Without rich, which would keep every row."""
    layout = f"{{:{_KEY_WIDTH}}} {{:>6}} {{:>9}} {{:>5}} {{:>6}} {{:>6}} {{:>8}} {{:>11}}"
    headings = ("Jobs", "GPU-hours", "Held", "Waits", "Kills", "Denials", "Quarantined")
    click.echo(layout.format(_heading(by), *headings))
    for row in rows:
        click.echo(layout.format(row.key, row.jobs, *_figures(row), _hours(row.quarantine_hours)))
    click.echo()


def _with_bars(by: str, rows: list[Row]) -> object:
    most = max(row.gpu_hours for row in rows) or 1
    found = table(_heading(by), "Jobs", "Hours", "Held", "Waits", "Kills", "Denials", "Quar.", "")
    for row in rows:
        length = round(_BAR_WIDTH * row.gpu_hours / most)
        held = round(length * (row.held_share or 0))
        rest = steps.UNSAMPLED if row.held_share is None else steps.UNHELD
        bar = _mark(steps.HELD, held) + _mark(rest, length - held)
        figures = (row.jobs, *_figures(row), _hours(row.quarantine_hours))
        found.add_row(_key(row), *map(cell, figures), bar)
    return found


def _with_timelines(rows: list[Row], gpus: Timelines) -> object:
    found = table("GPU", "Hours", "Held", "")
    for row in rows:
        line = Text().join(map(_mark, gpus.of(row.key)))
        found.add_row(_key(row), *map(cell, _figures(row)[:2]), line)
    return found


def _figures(row: Row) -> tuple[object, ...]:
    share = "-" if row.held_share is None else f"{row.held_share:.0%}"
    return _hours(row.gpu_hours), share, row.waits, row.kills, row.denials


def _key(row: Row) -> Text:
    """Drops a global id's time, and then a long key's middle: ids differ at their ends."""
    key = re.sub(r"(#[\d.]+)#\d+$", r"\1", row.key)
    return cell(key if len(key) <= _SHORT_KEY else f"{key[:4]}…{key[5 - _SHORT_KEY :]}")


def _heading(by: str) -> str:
    return "GPU" if by == "gpu" else by.capitalize()


def _mark(kind: str, count: int = 1) -> Text:
    return Text.assemble((_MARKS[kind][0] * count, _MARKS[kind][1]))


def _hours(hours: float) -> str:
    return f"{hours:.{0 if hours >= 100 or not hours else 1 if hours >= 1 else 3}f}"
