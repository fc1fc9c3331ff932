"""The files that carry state over a restart of the daemon, and over a reboot."""

import contextlib
import errno
import functools
import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from gpufence_hooks import modes

from . import config, files, paths
from .errors import ConfigError, GpufenceError
from .ledger import Ledger
from .model import Cgroup, Gpu, Holder, Lease, ProcessId, Quarantine, State
from .names import NO_NAMES, Names

LEDGER_FORMAT = 1
QUARANTINES_FORMAT = 1
SETTINGS_FORMAT = 1

_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class DamagedLedgerError(GpufenceError):
    """The ledger's file cannot be read, so the leases must be rebuilt from the maps."""


def make_run_directory() -> None:
    paths.RUN.mkdir(exist_ok=True)
    paths.RUN.chmod(0o755)  # whatever the umask: jobs must reach the socket


def make_state_directory() -> None:
    paths.STATE.mkdir(parents=True, exist_ok=True)
    paths.STATE.chmod(0o711)  # hooks that run as a job's user read the mode there


def write_mode(mode: str) -> None:
    if mode != modes.ENFORCE:
        paths.UNFENCED.touch()
    try:
        files.replace(paths.MODE, f"{mode}\n", 0o644)
    except OSError as error:
        if error.errno != errno.ENOSPC or not paths.MODE.exists():
            raise
        # The off switch must work on a full disk. In between, readers take it for "enforce".
        with paths.MODE.open("r+") as file:
            file.write(f"{mode}\n")
            file.truncate()


def is_disarmed() -> bool:
    return _read_line(paths.MODE) == modes.DISARMED


def remember_mode(mode: str) -> None:
    """For the hooks after a reboot, until the daemon starts."""
    make_state_directory()
    if modes.remembered() != mode:
        files.replace(modes.REMEMBERED, f"{mode}\n", 0o644, durable=True)


def save_settings(file: Path, settings: config.Config) -> None:
    document = {"format": SETTINGS_FORMAT, "file": str(file), "settings": config.as_table(settings)}
    make_state_directory()
    files.replace(paths.SETTINGS, f"{json.dumps(document, indent=2)}\n", 0o600, durable=True)


def settings_file() -> Path:
    """The file that the last daemon went by."""
    with contextlib.suppress(OSError, *_UNREADABLE):
        return Path(json.loads(paths.SETTINGS.read_bytes())["file"])
    return paths.CONFIG


def load_settings(file: Path | None = None) -> config.Config | None:
    """Returns the last good settings, unless they cannot be read or are from another file."""
    with contextlib.suppress(OSError, ConfigError, *_UNREADABLE):
        document = json.loads(paths.SETTINGS.read_bytes())
        if document["format"] == SETTINGS_FORMAT and file in (None, Path(document["file"])):
            return config.from_table(document["settings"])
    return None


def write_failure(reason: str) -> None:
    files.replace(paths.FAILURE, f"{reason}\n", 0o644)


def read_failure() -> str | None:
    return _read_line(paths.FAILURE)


def save_ledger(ledger: Ledger) -> None:
    content = _as_json(
        {
            "pid_namespace": _pid_namespace(),
            "leases": list(ledger),
            "names": {each.name: each.known_as for each in ledger if any(each.known_as)},
            "quarantines": [each for each in ledger.quarantines if not each.by_admin],
        }
    )
    head = _as_json({"format": LEDGER_FORMAT, "sha256": _digest(content)})
    files.replace(paths.LEDGER, f"{head[:-1]}, {content[1:]}\n", 0o600)
    unfinished = (lease for lease in ledger if lease.killed is None)
    ids = "".join(f"{cgroup.id}\n" for lease in unfinished for cgroup in lease.cgroups)
    files.replace(paths.LEASED_CGROUPS, ids, 0o644)


def load_ledger(to_act_on: bool = False) -> Ledger | None:
    """None if there is no ledger."""
    try:
        document = json.loads(paths.LEDGER.read_bytes())
        _check_format(paths.LEDGER, document.pop("format"), LEDGER_FORMAT)
        # One wrong digit in an owner's pid would pass for the end of its job.
        if document.pop("sha256") != _digest(_as_json(document)):
            raise ValueError("its checksum is wrong")
        known_as = {name: Names(*each) for name, each in document.get("names", {}).items()}
        ledger = Ledger(
            (_lease(**r, known_as=known_as.get(r["name"], NO_NAMES)) for r in document["leases"]),
            (_quarantine(**record) for record in document["quarantines"]),
        )
        names_pids = any(lease.owner or lease.killed for lease in ledger)
        if to_act_on and names_pids and document["pid_namespace"] != _pid_namespace():
            # Every running job would seem to have ended, and be killed.
            raise GpufenceError(
                f"{paths.LEDGER} is from another pid namespace: start the daemon there, or "
                "delete the file to have the leases rebuilt from the kernel"
            )
        return ledger
    except FileNotFoundError:
        return None
    except _UNREADABLE as error:
        raise DamagedLedgerError(f"{paths.LEDGER} is damaged: {error}") from error


def set_ledger_aside() -> Path:
    return paths.LEDGER.replace(paths.LEDGER.with_suffix(".damaged"))


def save_admin_quarantines(quarantines: Iterable[Quarantine]) -> None:
    records = [{"gpu": asdict(each.gpu), "reason": each.reason} for each in quarantines]
    text = json.dumps({"format": QUARANTINES_FORMAT, "quarantines": records}, indent=2)
    make_state_directory()
    files.replace(paths.QUARANTINES, f"{text}\n", 0o600, durable=True)


def load_admin_quarantines() -> list[Quarantine]:
    try:
        document = json.loads(paths.QUARANTINES.read_bytes())
        _check_format(paths.QUARANTINES, document["format"], QUARANTINES_FORMAT)
        return [
            Quarantine(Gpu.from_json(record["gpu"]), str(record["reason"]), by_admin=True)
            for record in document["quarantines"]
        ]
    except FileNotFoundError:
        return []
    except _UNREADABLE as error:
        # Nothing else knows which GPUs an admin took out, so it cannot be rebuilt.
        raise GpufenceError(
            f"{paths.QUARANTINES} is damaged ({error}): mend it, or delete it and quarantine "
            "those GPUs again"
        ) from error


def _check_format(path: Path, found: int, known: int) -> None:
    if found > known:
        raise GpufenceError(
            f"{path} has format {found}, from a newer gpufence; this one reads format {known}"
        )


def _fields(value: Any) -> dict[str, Any]:
    """Returns a dataclass's stored fields. Unlike asdict, it copies nothing."""
    return {name: getattr(value, name) for name in _stored_names(value.__class__)}


@functools.cache
def _stored_names(kind: Any) -> list[str]:
    return [each.name for each in fields(kind) if each.metadata.get("is_stored", True)]


_as_json = json.JSONEncoder(default=_fields).encode


def _digest(content: str) -> str:
    return hashlib.sha256(content.encode()).hexdigest()


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def _lease(**record: Any) -> Lease:
    owner, killed = record["owner"], record["killed"]
    record.update(
        gpus=tuple(map(Gpu.from_json, record["gpus"])),
        cgroups=tuple(Cgroup(*cgroup) for cgroup in record["cgroups"]),
        shared=tuple(record["shared"]),
        owner=owner and ProcessId(*owner),
        leftovers=tuple(ProcessId(*process) for process in record["leftovers"]),
        state=State(record["state"]),
        killed=None if killed is None else tuple(ProcessId(*process) for process in killed),
    )
    return Lease(**record)


def _quarantine(gpu: dict[str, Any], holders: list[dict[str, Any]], **rest: Any) -> Quarantine:
    return Quarantine(Gpu.from_json(gpu), holders=tuple(map(Holder.from_json, holders)), **rest)


def _read_line(path: Path) -> str | None:
    try:
        return files.read_text(path).strip()
    except FileNotFoundError:
        return None
