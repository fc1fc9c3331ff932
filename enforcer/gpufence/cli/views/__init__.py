"""Tables for people. Colour appears on a terminal only, and no job's text can add any."""

import sys

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from ...errors import printable

NO_GPU = "No GPU to fence, or its driver is not loaded."

_LONG = (
    "",
    "UUID",
    "Leases",
    "Lease",
    "Cgroups",
    "Why",
    "Where",
    "Job",
    "Holders",
    "GPUs",
    "Nodes",
)
_GAP = "  "
_PIPE_WIDTH = 1000  # so that grep sees whole lines


def console() -> Console:
    screen = Console(
        markup=False,
        highlight=False,
        emoji=False,
        soft_wrap=True,
        force_terminal=sys.stdout.isatty(),
    )
    if not screen.is_terminal:
        screen.width = _PIPE_WIDTH
    return screen


class _Table(Table):
    """rich's own layout wraps each cell, which is a quarter of a second for 64 jobs."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        headings = [str(column.header).split("\n") for column in self.columns]
        height = max(map(len, headings))
        columns = [
            [Text(line, "bold") for line in [""] * (height - len(heading)) + heading]
            + [each if isinstance(each, Text) else Text(str(each)) for each in column.cells]
            for heading, column in zip(headings, self.columns, strict=True)
        ]
        widths = [max(text.cell_len for text in column) for column in columns]
        if sum(widths) + len(_GAP) * (len(widths) - 1) > options.max_width or any(
            text.spans or "\n" in text.plain for column in columns for text in column
        ):
            yield from super().__rich_console__(console, options)
            return
        for row in zip(*columns, strict=True):
            for at, (text, width) in enumerate(zip(row, widths, strict=True)):
                yield Segment(_GAP * bool(at))
                padded = text.plain + " " * (width - text.cell_len)
                yield Segment(padded, console.get_style(text.style or "none"))
            yield Segment.line()


def table(*headings: str) -> Table:
    """Makes a table in which, in a narrow window, only the long columns fold."""
    columns = (Column(each, overflow="fold", no_wrap=each not in _LONG) for each in headings)
    return _Table(*columns, box=None, pad_edge=False)


def cell(value: object, style: str = "") -> Text:
    return Text("-" if value in (None, "") else printable(str(value)), style)


def verdict(can_open: bool) -> Text:
    return Text("opens", "green") if can_open else Text("denied", "dim")


def number(index: int | None, mig: dict[str, int] | None) -> str:
    """Returns a GPU's number in the form that the command line takes."""
    if index is None:
        return "-"
    return f"{index}/{mig['gi']}/{mig['ci']}" if mig else str(index)
