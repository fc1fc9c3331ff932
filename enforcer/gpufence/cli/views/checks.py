"""`verify` and `doctor`."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ...findings import Outcome, some
from ...gpu import Gpu
from . import NO_GPU, cell, console, number, table, verdict

if TYPE_CHECKING:
    from ...doctor import Diagnosis
    from ...schedulers.api import Bookings
    from ...verify.report import Cell, Report, Row

_MOST_ACROSS, _CELL_WIDTH = 8, 9
_KEY = "S the scheduler gives it   L leased   K the kernel lets it open   H it is held"
_RIGHTS = {"none": "bold red", "exempt": "yellow", "watched": "yellow"}


def show_report(report: "Report") -> None:
    screen = console()
    parts = _grid(report.rows, screen.width) if report.is_of_node else _details(report.rows[0])
    for part in (*parts, *_occupants(report), *map(_bookings, report.bookings)):
        screen.print(part)
        screen.print()
    also = f", and with {' and '.join(report.schedulers)}" if report.schedulers else ""
    _conclude(screen, report, f"The kernel agrees with the leases{also}.")


def show_diagnosis(diagnosis: "Diagnosis") -> None:
    screen = console()
    if diagnosis.mode != "enforce":
        mode = "in AUDIT MODE" if diagnosis.mode == "audit" else "DISARMED"
        screen.print(f"This node is {mode}: it keeps nobody from any GPU.\n", style="bold yellow")
    for topic, seen in diagnosis.seen.items():
        screen.print(Text.assemble((f"{topic:12}", "bold"), cell(seen)))
    screen.print()
    _conclude(screen, diagnosis, "No finding.")


def _conclude(screen: Console, outcome: Outcome, all_is_well: str) -> None:
    for each in (*outcome.notes, *outcome.findings):
        label, style = ("note", "yellow") if each.is_note else (each.kind, "bold red")
        screen.print(Text.assemble((f"{label}: ", style), cell(each.message)))
        for line in (each.fix or "").splitlines():
            screen.print(Text.assemble(("    fix: ", "dim"), cell(line)))
    for problem in outcome.unchecked if outcome.findings else ():
        screen.print(cell(f"not checked: {problem}", "yellow"))
    if not outcome.findings and not outcome.unchecked:
        screen.print(all_is_well, style="green")


def _grid(rows: "list[Row]", width: int) -> Iterator[RenderableType]:
    cells = {id(row): [each for each in row.cells if each.stands_for_gpu] for row in rows}
    gpus = [each.gpu for each in cells[id(rows[0])]] if rows else []
    if not gpus:
        yield NO_GPU if rows else "There is no job."
        return
    order = sorted(range(len(gpus)), key=lambda at: (gpus[at].index or 0, gpus[at].key))
    reasons: dict[str, int] = {}
    names = max(len(row.name or "(no job)") + len(row.user) for row in rows) + len("  User  probe")
    across = min(max((width - names) // _CELL_WIDTH, 1), _MOST_ACROSS)
    for first in range(0, len(gpus), across):
        columns = order[first : first + across]
        grid = table("Job", "User", "K by", *(_heading(gpus[at]) for at in columns))
        for row in rows:
            own = [cells[id(row)][at] for at in columns]
            # Over several tables, a job shows only where it has something.
            if len(gpus) <= across or not row.name or any(_marks(c).strip("-") for c in own):
                asked = "maps" if row.not_probed_because else "probe"
                texts = (_in_grid(each, reasons) for each in own)
                grid.add_row(cell(row.name or "(no job)"), cell(row.user), asked, *texts)
        yield grid
    lines = [_KEY, *(f"{at} {reason}" for reason, at in reasons.items())]
    lines += (f"maps: {r.title}: {r.not_probed_because}" for r in rows if r.not_probed_because)
    yield Text("\n").join(cell(line, "dim") for line in lines)


def _heading(gpu: Gpu) -> str:
    name = (gpu.device or "").rpartition("/")[2].removeprefix("nvidia-")
    return f"{'' if gpu.mig else 'GPU '}{_number(gpu)}\n{name}"


def _number(gpu: Gpu) -> str:
    return number(gpu.index, gpu.mig and gpu.mig._asdict())


def _marks(each: "Cell") -> str:
    facts = (each.given, each.leased, each.can_open, each.holders)
    return "".join(mark if fact else "-" for mark, fact in zip("SLKH", facts, strict=True))


def _in_grid(each: "Cell", reasons: dict[str, int]) -> Text:
    is_own = bool(each.leased or each.given)
    style = "green" if is_own else "dim"
    if is_own != each.can_open or (each.holders and not is_own):
        style = "bold red"
    return Text(f"{_marks(each)} {reasons.setdefault(each.reason, len(reasons) + 1)}", style)


def _details(row: "Row") -> Iterator[RenderableType]:
    is_root = os.geteuid() == 0  # a user cannot see the holders
    how = "a probe with its cgroup and ids"
    how = f"the guard's maps, because {row.not_probed_because}" if row.not_probed_because else how
    who = row.title if row.title.endswith(f"({row.user})") else f"{row.title} of {row.user}"
    lines = (
        f"{who}, in cgroup {row.cgroup or 'none yet'}",
        f"Lease: {row.lease or 'none'}",
        f"The kernel's answer comes from {how}.",
    )
    yield Text("\n").join(map(cell, lines))
    rows = table("GPU", "Device", "Scheduler", "Leased", "Kernel", *["Holders"] * is_root, "Why")
    for each in row.cells:
        # Of another's GPU that is closed, its own file says enough.
        if _marks(each) == "----" and (each.gpu.mig or not each.stands_for_gpu):
            continue
        given = {True: "gives it", False: "no", None: None}[each.given]
        names = map(cell, (_number(each.gpu), each.file.path, given, "yes" * each.leased))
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
