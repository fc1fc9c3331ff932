"""Asks NVML, through a child. It can hang, and a handle in the daemon would block MIG changes."""

import asyncio
import contextlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import describe, printable
from ..gpu import pci_address
from . import python

SURVEY_SECONDS = 20  # without persistence mode, each GPU takes a second or two to wake

_MOST_BYTES = 1 << 20


class Instance(NamedTuple):
    gi: int
    ci: int
    uuid: str


class Process(NamedTuple):
    pid: int
    gi: int | None
    ci: int | None
    computes: bool  # or else it only draws


@dataclass(frozen=True)
class Card:
    address: str
    uuid: str
    minor: int
    instances: tuple[Instance, ...] | None  # None where NVML would not say
    processes: tuple[Process, ...]
    used_bytes: int | None  # beyond what the driver reserves


@dataclass(frozen=True)
class Survey:
    cards: tuple[Card, ...] = ()
    failures: tuple[str, ...] = ()

    def card(self, address: str, uuid: str | None, minor: int | None) -> Card | None:
        """None too if procfs now says otherwise: the survey is then of an earlier state."""
        for each in self.cards:
            is_there = pci_address(each.address) == pci_address(address)
            if is_there and uuid in (None, each.uuid) and minor in (None, each.minor):
                return each
        return None


class Surveyor:
    def __init__(self) -> None:
        self._child: asyncio.subprocess.Process | None = None

    async def survey(self, with_use: bool = False) -> Survey:
        """With whatever came before a failure: one bad GPU must not hide the others.

        `with_use` adds each GPU's processes and memory.
        """
        if self._child and self._child.returncode is None:
            return Survey((), (f"NVML is stuck, in pid {self._child.pid}",))
        lines: list[dict[str, Any]] = []
        try:
            await asyncio.wait_for(self._read_into(lines, with_use), SURVEY_SECONDS)
        except asyncio.TimeoutError:
            lines.append({"failure": f"NVML gave no answer in {SURVEY_SECONDS} s"})
        except (OSError, ValueError) as error:
            lines.append({"failure": f"cannot ask NVML: {describe(error)}"})
        finally:
            await self.stop()
        return Survey(
            tuple(_card(**line["card"]) for line in lines if "card" in line),
            tuple(printable(line["failure"]) for line in lines if "failure" in line),
        )

    async def stop(self) -> None:
        if self._child and self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._child.kill()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._child.wait(), 1)

    async def _read_into(self, lines: list[dict[str, Any]], with_use: bool) -> None:
        self._child = child = await asyncio.create_subprocess_exec(
            *python.command("gpufence.node.surveyor", *["--use"] * with_use),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            cwd="/",
            limit=_MOST_BYTES,
        )
        assert child.stdout
        async for line in child.stdout:
            if line.startswith(b"{"):  # the library prints warnings of its own
                lines.append(json.loads(line))
        if await child.wait():
            lines.append({"failure": f"NVML crashed, with status {child.returncode}"})


def _card(instances: list[list[Any]] | None, processes: list[list[Any]], **rest: Any) -> Card:
    return Card(
        instances=None if instances is None else tuple(Instance(*each) for each in instances),
        processes=tuple(Process(*each) for each in processes),
        **rest,
    )
