import importlib
import os
import platform
import re
from pathlib import Path

import click

from . import NAMES


@click.command()
@click.option("--scale", default=1.0, help="Below 1, it only shows that each still runs.")
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(scale, names):
    """Print each figure beside its target. A miss is a result, and no error."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, "
        f"Linux {platform.release()}, Python {platform.python_version()}\n\n"
        "| What | Measured | Target | |\n|---|---|---|---|"
    )
    for name in names or NAMES:
        for row in importlib.import_module(f"bench.{name}").measure(scale):
            print(row, flush=True)


main()
