"""Sends log records to the journal, with fields that journalctl can match."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator, Mapping

from ..backlog import Backlog
from ..errors import printable

_SOCKET = "/run/systemd/journal/socket"
_PRIORITIES = {logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}
_MOST_CHARACTERS = 4096
_MOST_WAITING_LINES = 1000
_FLUSH_SECONDS = 1


class Handler(logging.Handler):
    """Writes to the journal, and to standard error unless that is the journal. It never waits."""

    def __init__(self) -> None:
        super().__init__()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        stderr = os.fstat(2)
        self._is_journal = os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
        self._lines = Backlog(_write_to_stderr, _MOST_WAITING_LINES)
        self._dropped = 0

    def format(self, record: logging.LogRecord) -> str:
        line = f"gpufence: {printable(record.getMessage())}"
        trace = record.exc_info and logging.Formatter().formatException(record.exc_info)
        return "\n".join([line, *map(printable, trace.split("\n"))]) if trace else line

    def emit(self, record: logging.LogRecord) -> None:
        if self._send(record) and self._is_journal and not record.exc_info:
            return
        gap = f"gpufence: {self._dropped} lines are missing here: standard error was stalled\n"
        is_taken = self._lines.offer(f"{gap if self._dropped else ''}{self.format(record)}\n")
        self._dropped = 0 if is_taken else self._dropped + 1

    def flush(self) -> None:
        self._lines.flush(_FLUSH_SECONDS)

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


def _write_to_stderr(text: str) -> None:
    """Avoids sys.stderr, whose lock a stalled write would hold at the process's exit."""
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(text.encode(errors="backslashreplace"))


def _fields_of(event: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for key, value in event.items():
        if key == "gpus" and isinstance(value, list):
            yield from (("GPUFENCE_GPU", gpu["id"]) for gpu in value)
        elif key not in ("format", "time", "node", "message") and isinstance(
            value, str | int | float
        ):
            yield f"GPUFENCE_{key.upper()}", str(value).lower() if type(value) is bool else value
