"""`verify`: the verdict, the findings, and then what each job can open."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from ...findings import some
from ...gpu import Gpu
from ...verify.report import UNFENCED_ON_PURPOSE
from . import NO_GPU, cell, console, number, table, verdict
from .checks import show_findings

if TYPE_CHECKING:
    from ...schedulers.api import Bookings
    from ...verify.report import Cell, Report, Row

_MOST_ACROSS, _CELL_WIDTH, _NAME_WIDTH = 8, 8, 16
_MOST_ROWS = 12
_WORDS = {
    "holds": ("green", "its own, and open now"),
    "opens": ("green", "its own"),
    "denied": ("dim", ""),
    "could": ("yellow", "not its own, and it could open it, since it is not fenced"),
    "TAKES": ("bold red", "not its own, and it can open it"),
    "HOLDS": ("bold red", "not its own, and open now"),
    "LOST": ("bold red", "its own, and denied"),
}
_ROUTINE_NOTES = ("idle", "exempt-holder", "open-not-used", "watched")
_RIGHTS = {"none": "bold red", "exempt": "yellow", "watched": "yellow"}


def show(report: "Report", details: bool) -> None:
    screen = console()
    screen.print(_verdict(report))
    is_short = report.is_of_node and not details
    folded = [each for each in report.notes if is_short and each.kind in _ROUTINE_NOTES]
    show_findings(screen, report, [each for each in report.notes if each not in folded])
    if report.is_of_node:
        parts = list(
            _node(report.rows, min(screen.width, 80) if is_short else screen.width, details)
        )
    else:
        parts = list(_one(report.rows[0])) if report.rows[0].cells or report.rows[0].cgroup else []
    if not is_short:
        parts += (*_occupants(report), *map(_bookings, report.bookings))
    for part in parts:
        screen.print()
        screen.print(part)
    if is_short:
        notes = f"{len(folded)} routine note{'s' * (len(folded) > 1)}, " * bool(folded)
        screen.print(f"\n--details adds {notes}the holders and the reasons.", style="dim")


def _verdict(report: "Report") -> Text:
    if count := len(report.findings):
        return Text(f"{count} finding{'s' * (count > 1)}.", "bold red")
    if report.unchecked:
        return Text("No finding, but not all could be checked.", "bold yellow")
    if any(each.kind == "waiting" for each in report.notes) and not report.is_of_node:
        return Text("The job waits for its GPUs.", "bold yellow")
    also = f", and with {' and '.join(report.schedulers)}" if report.schedulers else ""
    return Text(f"The kernel agrees with the leases{also}.", "bold green")


def _word(each: "Cell") -> str:
    if each.leased or each.given:
        return "LOST" if not each.can_open else "holds" if each.holders else "opens"
    if each.can_open and each.reason in UNFENCED_ON_PURPOSE:
        return "could"
    return "HOLDS" if each.holders else "TAKES" if each.can_open else "denied"


def _node(rows: "list[Row]", width: int, details: bool) -> Iterator[RenderableType]:
    """A grid while that fits on a screen, and else a line for each job."""
    if not (rows and (gpus := _gpu_cells(rows[0]))):
        yield NO_GPU if rows else "There is no job."
        return
    shown = rows
    if not details and len(rows) > _MOST_ROWS:
        odd = [row for row in rows if not row.name or any(_word(c).isupper() for c in row.cells)]
        odd.sort(key=lambda row: not {"HOLDS", "LOST"} & set(map(_word, row.cells)))
        shown = odd[:_MOST_ROWS]
    names = max(len(_title(row, details)) for row in shown) if shown else 0
    across = min(max((width - names) // _CELL_WIDTH, 1), _MOST_ACROSS)
    if details or len(gpus) <= across:
        yield from _grids(shown, across, details)
    elif shown:
        yield _list(shown)
    if more := len(rows) - len(shown):
        are_sound = all(row in shown for row in odd)
        yield f"{more} more jobs{', with no fault' * are_sound}."
    if details:
        yield _reasons(rows)


def _gpu_cells(row: "Row") -> "list[Cell]":
    own = (each for each in row.cells if each.stands_for_gpu)
    return sorted(own, key=lambda each: (each.gpu.index or 0, each.gpu.key))


def _title(row: "Row", details: bool) -> str:
    title = f"{row.name} {row.owner or row.user}" if row.name else "(no job)"
    return title if details or len(title) <= _NAME_WIDTH else f"{title[: _NAME_WIDTH - 1]}…"


def _grids(rows: "Sequence[Row]", across: int, details: bool) -> Iterator[RenderableType]:
    cells = [_gpu_cells(row) for row in rows]
    used: set[str] = set()
    for first in range(0, len(cells[0]) if cells else 0, across):
        grid = table("Job", *(_heading(each.gpu) for each in cells[0][first : first + across]))
        for row, own in zip(rows, cells, strict=True):
            words = [_word(each) for each in own[first : first + across]]
            # Over several tables, a job shows only where it has something.
            if len(own) <= across or not row.name or set(words) != {"denied"}:
                grid.add_row(cell(_title(row, details)), *(cell(w, _WORDS[w][0]) for w in words))
                used.update(words)
        yield grid
    key = [
        f"{word}: {meaning}" for word, (_, meaning) in _WORDS.items() if word in used and meaning
    ]
    yield from [Text("\n".join(key), "dim")] if key else ()


def _list(rows: "Sequence[Row]") -> Table:
    found = table("Job", "GPUs", "The kernel")
    for row in rows:
        by_word: dict[str, list[str]] = {}
        for each in _gpu_cells(row):
            by_word.setdefault(_word(each), []).append(_number(each.gpu))
        own = [_number(each.gpu) for each in _gpu_cells(row) if each.leased or each.given]
        own = [each for each in own if not any(other.startswith(f"{each}/") for other in own)]
        wrong = [f"{word} {some(gpus, 3)}" for word, gpus in by_word.items() if word.isupper()]
        sound = cell("opens only these" if own else "denies every GPU", "green")
        sound = cell("is not fenced", "yellow") if "could" in by_word else sound
        said = cell("; ".join(wrong), "bold red") if wrong else sound
        found.add_row(cell(_title(row, details=False)), cell(some(own, 3)), said)
    return found


def _reasons(rows: "Sequence[Row]") -> Table:
    found = table("Job", "Asked by", "Why")
    for row in rows:
        gpus: dict[str, list[str]] = {}
        for each in _gpu_cells(row):
            gpus.setdefault(each.reason, []).append(_number(each.gpu))
        reasons = [f"{some(own, 4)}: {reason}" for reason, own in gpus.items()]
        reasons += [f"no probe: {row.not_probed_because}"] if row.not_probed_because else []
        asked = "maps" if row.not_probed_because else "probe"
        found.add_row(cell(row.name or "(no job)"), asked, cell("; ".join(reasons)))
    return found


def _heading(gpu: Gpu) -> str:
    return f"{'' if gpu.mig else 'GPU '}{_number(gpu)}"


def _number(gpu: Gpu) -> str:
    return number(gpu.index, gpu.mig and gpu.mig._asdict())


def _one(row: "Row") -> Iterator[RenderableType]:
    is_root = os.geteuid() == 0  # a user cannot see the holders
    how = "a probe with its cgroup and ids"
    how = f"the guard's maps, because {row.not_probed_because}" if row.not_probed_because else how
    who = row.title if row.title.endswith(f"{row.user})") else f"{row.title} of {row.user}"
    lines = (
        f"{who}, in cgroup {row.cgroup or 'none yet'}",
        f"Lease: {row.lease or 'none'}",
        f"The kernel's answer comes from {how}.",
    )
    yield Text("\n").join(map(cell, lines))
    rows = table("GPU", "Device", "Given", "Leased", "Kernel", *["Holders"] * is_root, "Why")
    for each in row.cells:
        # Of another's GPU that is closed, its own file says enough.
        if _word(each) == "denied" and (each.gpu.mig or not each.stands_for_gpu):
            continue
        given = {True: "yes", False: "no", None: None}[each.given]
        device = each.file.path.removeprefix("/dev/nvidia-caps/")
        names = map(cell, (_number(each.gpu), device, given, "yes" * each.leased))
        pids = cell(some(list(map(str, each.holders)), 3))
        rows.add_row(*names, verdict(each.can_open), *[pids] * is_root, cell(each.reason))
    yield rows if rows.rows else NO_GPU


def _occupants(report: "Report") -> Iterator[Table]:
    rows = table("Holder", "Command", "User", "GPUs", "Right", "Where")
    for each in report.occupants:
        holder = each.holder
        gpus = ",".join(dict.fromkeys(map(_number, each.gpus)))
        names = map(cell, (holder.process.pid, holder.command, holder.user, gpus))
        where = cell(f"job {each.job}" if each.job else holder.cgroup)
        rows.add_row(*names, cell(each.right, _RIGHTS.get(each.right, "")), where)
    yield from [rows] if rows.rows else ()


def _bookings(bookings: "Bookings") -> Table:
    rows = table("GPU", "Device", *bookings.headings)
    for gpu, values in bookings.rows:
        rows.add_row(*map(cell, (gpu and _number(gpu), gpu and gpu.device, *values)))
    return rows
