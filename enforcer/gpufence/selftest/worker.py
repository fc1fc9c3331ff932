"""The child that plays a job. It prints one line of JSON, and holds its GPU until killed."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from ..node import linux
from ..node.nvml import NvmlWorker
from .runtimes import CallError, Hip, Runtime, card_at

_SILENCES = ("NVML gave no answer", "cannot ask NVML", "NVML crashed")


def main() -> None:
    linux.set_parent_death_signal(signal.SIGKILL)
    task, *arguments = sys.argv[1:]
    tasks: dict[str, Callable[..., object]] = {
        "access": _access,
        "nvml": _nvml,
        "runtime": _runtime,
    }
    print(json.dumps(tasks[task](*arguments)), flush=True)
    sys.stdin.read()


def _access(*paths: str) -> dict[str, Any]:
    """access(2) runs the guard, and wakes no other job's GPU."""
    return {"allowed": [path for path in paths if os.access(path, os.R_OK)]}


def _nvml() -> dict[str, Any]:
    survey = asyncio.run(NvmlWorker().survey())
    instances = [each.uuid for card in survey.cards for each in card.instances or ()]
    return {
        "gpus": [card.uuid for card in survey.cards],
        "instances": instances,
        "failures": survey.failures,
        "has_answered": not any(each.startswith(_SILENCES) for each in survey.failures),
    }


def _runtime(maker: str, use: str = "", address: str = "", *own_files: str) -> dict[str, Any]:
    """With no runtime it holds the GPU's files instead, so that there is still a holder to find."""
    answer: dict[str, Any] = {"gpus": [], "uuid": None, "has_memory": False}
    try:
        runtime = Hip() if maker == "amd" else Runtime()
        answer["gpus"] = runtime.addresses()
        answer["uuid"] = runtime.first_uuid() if answer["gpus"] else None
        is_own = use and answer["gpus"] and card_at(answer["gpus"][0]) == card_at(address)
        if is_own and use == "unless-exclusive" and runtime.is_exclusive():
            answer["exclusive"] = True
        elif is_own:
            runtime.use_memory()
            answer["has_memory"] = True
    except OSError as error:
        answer["missing"] = str(error)
    except (CallError, AttributeError) as error:
        answer["error"] = str(error)
    for path in () if answer["has_memory"] else own_files:
        if os.access(path, os.R_OK):
            os.open(path, os.O_RDONLY | os.O_NOCTTY)
    return answer
