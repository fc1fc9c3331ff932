"""Sends log records to the journal, with fields that journalctl can match."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping

from ..errors import printable

_SOCKET = "/run/systemd/journal/socket"
_PRIORITIES = {logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}
_MOST_CHARACTERS = 4096


class Handler(logging.StreamHandler):  # type: ignore[type-arg]  # generic only from Python 3.11
    """Writes to standard error too, unless that is the journal."""

    def __init__(self) -> None:
        super().__init__()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        stderr = os.fstat(2)
        self._is_journal = os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"

    def format(self, record: logging.LogRecord) -> str:
        line = f"gpufence: {printable(record.getMessage())}"
        trace = record.exc_info and logging.Formatter().formatException(record.exc_info)
        return "\n".join([line, *map(printable, trace.split("\n"))]) if trace else line

    def emit(self, record: logging.LogRecord) -> None:
        if not (self._send(record) and self._is_journal and not record.exc_info):
            super().emit(record)

    def _send(self, record: logging.LogRecord) -> bool:
        fields = [
            ("MESSAGE", record.getMessage()),
            ("PRIORITY", _PRIORITIES.get(record.levelno, 6)),
            ("SYSLOG_IDENTIFIER", "gpufence"),
            *_fields_of(getattr(record, "event", {})),
        ]
        lines = (f"{name}={printable(str(value))[:_MOST_CHARACTERS]}\n" for name, value in fields)
        try:
            self._socket.sendto("".join(lines).encode(), _SOCKET)
        except OSError:  # there is none, or it lags, and no job may wait for it
            return False
        return True


def _fields_of(event: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for key, value in event.items():
        if key == "gpus" and isinstance(value, list):
            yield from (("GPUFENCE_GPU", gpu["id"]) for gpu in value)
        elif key not in ("format", "time", "message") and isinstance(value, str | int | float):
            yield f"GPUFENCE_{key.upper()}", str(value).lower() if type(value) is bool else value
