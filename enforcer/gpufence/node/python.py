"""Starts one of our own modules in a child."""

import os
import sys

_RUN = "import sys; sys.path[:] = {!r}; from {} import main; main()"


def command(module: str, *arguments: str) -> list[str]:
    """Returns a command that calls the module's main(), and finds modules just where we do.

    In a deb or an rpm, that is no place that Python knows by itself.
    """
    search = [each for each in sys.path if os.path.isabs(each)]
    flags = "-IS" if sys.flags.no_site else "-I"
    return [sys.executable, flags, "-c", _RUN.format(search, module), *arguments]
