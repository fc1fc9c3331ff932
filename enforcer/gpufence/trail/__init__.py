"""The audit trail's format: one JSON object on each line. docs/monitoring.md lists the fields."""

import json
import socket
import time
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..gpu import Gpu
from ..model import Lease, Quarantine

FORMAT = 1
MOST_LINE_BYTES = 16 * 1024
PARTS = 8  # the current file and its predecessors

_MOST_TEXT, _MOST_ITEMS = 2048, 64

Record = dict[str, Any]


def part(path: Path, age: int) -> Path:
    return path.with_name(f"{path.name}.{age}") if age else path


def stamp(seconds: float) -> str:
    """Formats a time. All stamps have one length and one zone, so they sort as text."""
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def moment(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))  # Python 3.10 knows no Z


def local_time(text: str) -> str:
    return moment(text).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def new(event: str, message: str, fields: Record) -> Record:
    return {
        "format": FORMAT,
        "time": stamp(time.time()),
        "event": event,
        "node": socket.gethostname(),
        **fields,
        "message": message,
    }


def of_gpus(gpus: Iterable[Gpu]) -> list[Record]:
    return [
        {"id": gpu.id, "index": gpu.index, "device": gpu.device, "pci_address": gpu.address}
        | ({"mig": gpu.mig._asdict()} if gpu.mig else {})
        for gpu in gpus
    ]


def of_lease(lease: Lease) -> Record:
    return {
        "job": lease.name,
        "user": lease.user,
        "uid": lease.uid,
        "gpus": of_gpus(() if lease.provisional else lease.gpus),
        "cgroup": lease.cgroups[-1].path,
        "origin": lease.origin,
        "slot": lease.slot,
        "since": stamp(lease.began) if lease.began else None,
        "enforced": lease.enforced,
    } | of_names(lease)


def of_quarantine(quarantine: Quarantine) -> Record:
    return {"gpus": of_gpus([quarantine.gpu]), "by_admin": quarantine.by_admin}


def of_names(lease: Lease) -> Record:
    return {key: each for key, each in lease.known_as._asdict().items() if each}


def encode(record: Record) -> bytes:
    """Jobs choose some of the text, so long values are cut until the line fits. It is ASCII."""
    most_text, most_items = _MOST_TEXT, _MOST_ITEMS
    while True:
        cut = {key: _cut(value, most_text, most_items) for key, value in record.items()}
        line = json.dumps(cut if cut == record else cut | {"truncated": True}).encode() + b"\n"
        if len(line) <= MOST_LINE_BYTES:
            return line
        most_text, most_items = most_text // 2, most_items * 3 // 4


def _cut(value: object, most_text: int, most_items: int) -> object:
    if isinstance(value, list):
        return [_cut(each, most_text, most_items) for each in value[:most_items]]
    return value[:most_text] if isinstance(value, str) else value
