"""Tells a service manager that the guard is armed, and that the event loop still turns."""

import asyncio
import contextlib
import os
import socket

_BEATS_PER_PERIOD = 4


class ServiceManager:
    """Speaks systemd's notification protocol, if systemd has started us."""

    def __init__(self) -> None:
        self.is_ready = False
        # Taken out of the environment, which the schedulers' tools inherit.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        period = os.environ.pop("WATCHDOG_USEC", "")
        self._watchdog_seconds = int(period) / 1e6 if period.isdecimal() else 0
        os.environ.pop("WATCHDOG_PID", None)

    def ready(self) -> None:
        self.is_ready = True
        self._notify("READY=1")
        if self._watchdog_seconds:
            self._beat()

    def _beat(self) -> None:
        self._notify("WATCHDOG=1")
        asyncio.get_running_loop().call_later(
            self._watchdog_seconds / _BEATS_PER_PERIOD, self._beat
        )

    def _notify(self, message: str) -> None:
        if self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out,
            ):
                out.settimeout(1)
                out.sendto(message.encode(), self._address)
