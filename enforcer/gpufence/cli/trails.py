"""What `log` and `report` share: times, and the trails to read."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .. import client, paths, protocol
from ..errors import DaemonDownError, GpufenceError

if TYPE_CHECKING:
    from ..trail.sources import Trail

_FLUSH_SECONDS = 3
_QUICK_BYTES = 16 << 20


def _time(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    from .. import trail
    from ..trail import times

    try:
        return trail.stamp(times.parse(text, time.time()))
    except GpufenceError as error:
        raise click.BadParameter(str(error)) from error


since_option = click.option(
    "--since", metavar="TIME", callback=_time, help="As 03:00, 2026-03-01 or 90m."
)
until_option = click.option("--until", metavar="TIME", callback=_time, help="The same.")
at_option = click.option("--at", metavar="TIME", callback=_time, help="Show who had the GPUs then.")
trails_argument = click.argument(
    "places", metavar="[TRAIL]...", nargs=-1, type=click.Path(exists=True, path_type=Path)
)


def prepare_own_trail(with_use: bool = False) -> bool:
    """Has the daemon write what it has yet to. Returns False if the daemon is down."""
    if paths.LOGS.exists() and not os.access(paths.LOGS, os.R_OK | os.X_OK):
        raise GpufenceError(f"only root can read the audit trail in {paths.LOGS}")
    try:
        client.ask(protocol.FlushUse() if with_use else protocol.FlushLog(), _FLUSH_SECONDS)
    except GpufenceError as error:
        return not isinstance(error, DaemonDownError)
    return True


@contextlib.contextmanager
def progress(trails: Sequence["Trail"]) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each file's size. A long run shows a bar on a terminal."""
    from ..trail import sources

    if (size := sources.size(trails)) < _QUICK_BYTES or not sys.stderr.isatty():
        yield lambda _: None
        return
    with click.progressbar(length=size, label=f"Reading {size >> 20} MiB", file=sys.stderr) as bar:
        yield bar.update
