"""Tables for people. Colour appears on a terminal only, and no job's text can add any."""

import sys

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ...errors import printable

NO_GPU = "No GPU to fence, or its driver is not loaded."

_LONG = ("", "UUID", "Leases", "Lease", "Cgroups", "Why", "Where", "Job", "Holders", "GPUs")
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


def table(*headings: str) -> Table:
    """In a narrow window, only the long columns fold."""
    columns = (Column(each, overflow="fold", no_wrap=each not in _LONG) for each in headings)
    return Table(*columns, box=None, pad_edge=False)


def cell(value: object, style: str = "") -> Text:
    return Text("-" if value in (None, "") else printable(str(value)), style)


def verdict(can_open: bool) -> Text:
    return Text("opens", "green") if can_open else Text("denied", "dim")


def number(index: int | None, mig: dict[str, int] | None) -> str:
    """As a GPU can be named on the command line."""
    return f"{index}/{mig['gi']}/{mig['ci']}" if mig else "-" if index is None else str(index)
