"""Has the node scanned for holders, by a child that can be left behind if it gets stuck."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any

from ..background import in_thread
from ..errors import NodeError, describe
from ..model import Gpu, Holder
from ..timeouts import wait_for
from . import workers

SCAN_SECONDS = 20

_MAX_ANSWER_BYTES = 1 << 26


class ScannerChild:
    """Runs scans in one long-lived child: starting Python takes longer than a handover should."""

    def __init__(self) -> None:
        self.cpu_seconds = 0.0  # of the last scan
        self._child: asyncio.subprocess.Process | None = None

    async def scan(self, gpus: Iterable[Gpu]) -> list[Holder]:
        devices = sorted({device for gpu in gpus for device in gpu.devices})
        try:
            line = await wait_for(self._ask(json.dumps(devices)), SCAN_SECONDS)
            holders, self.cpu_seconds = await in_thread(_decode, line)
            return holders
        except asyncio.TimeoutError:
            cause = f"no answer in {SCAN_SECONDS} s"
        except (OSError, ValueError) as error:
            cause = describe(error)
        await self.stop()
        raise NodeError(f"the node could not be scanned for holders: {cause}")

    async def stop(self) -> None:
        child, self._child = self._child, None
        await workers.stop(child)

    async def _ask(self, request: str) -> bytes:
        if self._child is None or self._child.returncode is not None:
            self._child = await workers.start(
                "gpufence.node.scanner", longest_line=_MAX_ANSWER_BYTES
            )
        assert self._child.stdin and self._child.stdout
        self._child.stdin.write(f"{request}\n".encode())
        return await self._child.stdout.readline()


def _decode(line: bytes) -> tuple[list[Holder], float]:
    answer: dict[str, Any] = json.loads(line) if line else {"error": "the scanner died"}
    if "error" in answer:
        raise ValueError(answer["error"])
    return [Holder.from_json(record) for record in answer["holders"]], answer["cpu_seconds"]


async def scan_once(gpus: Iterable[Gpu]) -> list[Holder]:
    scanner = ScannerChild()
    try:
        return await scanner.scan(gpus)
    finally:
        await scanner.stop()
