"""Asks a scheduler through its command-line tools, without holding up the event loop."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from gpufence_hooks.tools import ToolError

from ..background import in_thread
from ..errors import SchedulerError

P = ParamSpec("P")
T = TypeVar("T")

ANSWER_SECONDS = 30  # a scheduler can take several just after it has been reconfigured


async def ask(function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Calls a function that runs tools or reads their files, which can be on a slow file server."""
    try:
        return await in_thread(functools.partial(function, *arguments, **options))
    except ToolError as error:
        raise SchedulerError(str(error)) from error
