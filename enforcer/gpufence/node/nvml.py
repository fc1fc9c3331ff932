"""Asks NVML, through a child. It can hang, and a handle in the daemon would block MIG changes."""

import asyncio
import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import describe, printable
from ..gpu import pci_address
from ..timeouts import wait_for
from . import workers

SURVEY_SECONDS = 20  # without persistence mode, each GPU takes a second or two to wake

_MOST_BYTES = 1 << 20
_UUID = re.compile(r"[A-Za-z0-9/-]+")  # it goes into CUDA_VISIBLE_DEVICES


class Instance(NamedTuple):
    """A MIG instance, as NVML names it."""

    gi: int
    ci: int
    uuid: str


class Process(NamedTuple):
    """A process that NVML lists on a GPU."""

    pid: int
    gi: int | None
    ci: int | None
    computes: bool  # or else it only draws
    used_bytes: int | None


@dataclass(frozen=True)
class Card:
    """What NVML says of one GPU."""

    address: str
    uuid: str
    minor: int
    instances: tuple[Instance, ...] | None  # None where NVML would not say
    processes: tuple[Process, ...]
    used_bytes: int | None  # beyond what the driver reserves


class Tally(NamedTuple):
    """How NVML's list of GPUs compares with procfs's."""

    unnamed: tuple[str, ...]  # addresses in procfs for which NVML described no GPU
    failed: int  # GPUs that NVML counts, and gives an error for


@dataclass(frozen=True)
class Survey:
    """All that one run of NVML said, and its failures."""

    cards: tuple[Card, ...] = ()
    failures: tuple[str, ...] = ()
    tally: Tally | None = None  # None unless NVML went through its whole list

    def card(self, address: str, uuid: str | None, minor: int | None) -> Card | None:
        """None too if procfs now says otherwise: the survey is then of an earlier state."""
        for each in self.cards:
            is_there = pci_address(each.address) == pci_address(address)
            if is_there and uuid in (None, each.uuid) and minor in (None, each.minor):
                return each
        return None


class NvmlWorker:
    """Runs the child that asks NVML, and starts no second one while one is stuck."""

    def __init__(self) -> None:
        self._child: asyncio.subprocess.Process | None = None

    async def survey(self, with_use: bool = False) -> Survey:
        """Asks NVML about every GPU. One that fails does not hide the others.

        `with_use` adds each GPU's processes and memory.
        """
        if self._child and self._child.returncode is None:
            return Survey((), (f"NVML is stuck, in pid {self._child.pid}",))
        said: list[Card | Tally | str] = []
        try:
            await wait_for(self._read_into(said, with_use), SURVEY_SECONDS)
        except asyncio.TimeoutError:
            said.append(f"NVML gave no answer in {SURVEY_SECONDS} s")
        except (OSError, ValueError) as error:
            said.append(f"cannot ask NVML: {describe(error)}")
        finally:
            await self.stop()
        return Survey(
            tuple(each for each in said if isinstance(each, Card)),
            tuple(printable(each) for each in said if isinstance(each, str)),
            next((each for each in said if isinstance(each, Tally)), None),
        )

    async def stop(self) -> None:
        await workers.stop(self._child)

    async def _read_into(self, said: list[Card | Tally | str], with_use: bool) -> None:
        self._child = child = await workers.start(
            "gpufence.node.nvml_worker", *["--use"] * with_use, longest_line=_MOST_BYTES
        )
        assert child.stdout
        async for line in child.stdout:
            if line.startswith(b"{"):  # the library prints warnings of its own
                said.append(_decode(line))
        if await child.wait():
            said.append(f"NVML crashed, with status {child.returncode}")


def _decode(line: bytes) -> Card | Tally | str:
    """A card, the closing tally, or a failure."""
    with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
        message = json.loads(line)
        if "failure" in message:
            return str(message["failure"])
        if "unnamed" in message:
            return Tally(tuple(map(str, message["unnamed"])), int(message["failed"]))
        if _is_sound(card := _card(**message["card"])):
            return card
    return f"cannot read NVML's answer {line.decode(errors='replace').strip()[:200]!r}"


def _is_sound(card: Card) -> bool:
    instances = card.instances or ()
    uuids = [card.uuid, *(each.uuid for each in instances)]
    numbers = [card.minor, card.used_bytes or 0, *(n for each in instances for n in each[:2])]
    for each in card.processes:
        numbers += (each.pid, each.gi or 0, each.ci or 0, each.used_bytes or 0)
    return (
        isinstance(card.address, str)
        and all(map(_UUID.fullmatch, uuids))
        and all(type(number) is int and number >= 0 for number in numbers)
    )


def _card(instances: list[list[Any]] | None, processes: list[list[Any]], **rest: Any) -> Card:
    return Card(
        instances=None if instances is None else tuple(Instance(*each) for each in instances),
        processes=tuple(Process(*each) for each in processes),
        **rest,
    )
