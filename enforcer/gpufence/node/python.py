"""Starts one of our own modules in a child."""

import os
import sys

_RUN = "import runpy, sys; sys.path[:] = {!r}; runpy.run_module({!r}, run_name='__main__')"


def command(module: str, *arguments: str) -> list[str]:
    """It finds modules just where we do, which in a package is no place that Python knows."""
    search = [each for each in sys.path if os.path.isabs(each)]
    flags = "-IS" if sys.flags.no_site else "-I"
    return [sys.executable, flags, "-c", _RUN.format(search, module), *arguments]
