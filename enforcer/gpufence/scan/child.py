"""Has the node scanned for holders, by a child that can be left behind if it gets stuck."""

import asyncio
import contextlib
import json
import signal
from collections.abc import Iterable
from typing import Any

from .. import files
from ..background import in_thread
from ..errors import NodeError, describe
from ..gpu import Device
from ..model import Gpu, Holder
from ..node import processes, workers
from ..timeouts import dismiss

STALL_SECONDS = 20

_LOOKS_PER_STALL = 4
_MAX_ANSWER_BYTES = 1 << 28


class _DiedError(ValueError):
    pass


class ScannerChild:
    """Runs scans in one long-lived child: starting Python takes longer than a handover should."""

    def __init__(self) -> None:
        self.cpu_seconds = 0.0  # of the last scan
        self.method: str | None = None  # in words, once there has been a scan
        self._child: asyncio.subprocess.Process | None = None
        self._is_closed = False

    async def scan(self, gpus: Iterable[Gpu], also: Iterable[Device] = ()) -> list[Holder]:
        """Takes as long as it needs, and fails only if the child stands still or keeps dying."""
        devices = sorted({device for gpu in gpus for device in gpu.devices}.union(also))
        try:
            try:
                line = await self._ask(json.dumps(devices))
            except _DiedError:  # one stray signal must quarantine no GPU
                line = await self._ask(json.dumps(devices))
            holders, self.cpu_seconds, self.method = await in_thread(_decode, line)
            return holders
        except (OSError, ValueError) as error:
            cause = describe(error)
        await self.stop()
        raise NodeError(f"the node could not be scanned for holders: {cause}")

    async def aclose(self) -> None:
        """For good. A scan that is cut short has not failed, so it waits until it is cancelled."""
        self._is_closed = True
        await self.stop()

    async def stop(self) -> None:
        """Ends the child. The next scan starts another."""
        child, self._child = self._child, None
        await workers.stop(child)

    async def _ask(self, request: str) -> bytes:
        if self._is_closed:
            await asyncio.Event().wait()
        if self._child is None or self._child.returncode is not None:
            self._child = await workers.start(
                "gpufence.scan.worker", longest_line=_MAX_ANSWER_BYTES
            )
        child = self._child
        assert child.stdin and child.stdout
        child.stdin.write(f"{request}\n".encode())
        answer = asyncio.ensure_future(child.stdout.readline())
        answer.add_done_callback(dismiss)
        try:
            await _until_done_or_stalled(answer, child.pid)
        finally:
            answer.cancel()
        if not answer.result().endswith(b"\n"):
            await workers.await_exit(child)
            self._child = None
            raise _DiedError(f"the scanner, pid {child.pid}, {_how_it_ended(child.returncode)}")
        return answer.result()


async def _until_done_or_stalled(answer: "asyncio.Future[bytes]", pid: int) -> None:
    before, looks = None, 0
    while not (await asyncio.wait([answer], timeout=STALL_SECONDS / _LOOKS_PER_STALL))[0]:
        after = processes.activity(pid)
        looks = looks + 1 if after and after == before else 0
        before = after
        if looks >= _LOOKS_PER_STALL:
            problem = f"the scanner, pid {pid}, has stood still for {STALL_SECONDS:g} s"
            raise ValueError(f"{problem}: {await in_thread(_where_it_stands, pid)}")


def _where_it_stands(pid: int) -> str:
    if processes.is_stopped(pid):
        return "it was stopped"
    with contextlib.suppress(OSError):
        if (function := files.read_text(f"/proc/{pid}/wchan").strip()) not in ("", "0"):
            return f"it waits in the kernel's {function}"
    return "it waits in the kernel"


def _how_it_ended(code: int | None) -> str:
    if code and code < 0:
        return f"died of signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}; the journal has its last words"


def _decode(line: bytes) -> tuple[list[Holder], float, str]:
    answer: dict[str, Any] = json.loads(line)
    if "error" in answer:
        raise ValueError(answer["error"])
    holders = [Holder.from_json(record) for record in answer["holders"]]
    return holders, answer["cpu_seconds"], answer["method"]


async def scan_once(gpus: Iterable[Gpu]) -> list[Holder]:
    scanner = ScannerChild()
    try:
        return await scanner.scan(gpus)
    finally:
        await scanner.stop()
