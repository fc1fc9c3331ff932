"""The files in /run/gpufence, which carry state over a restart of the daemon."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import paths
from .errors import GpufenceError
from .ledger import Ledger
from .model import Cgroup, Gpu, Lease, ProcessId, State

LEDGER_FORMAT = 1
DISARMED = "disarmed"


class DamagedLedgerError(GpufenceError):
    pass


def make_run_directory() -> None:
    paths.RUN.mkdir(exist_ok=True)
    paths.RUN.chmod(0o755)  # whatever the umask: jobs must reach the socket


def write_mode(mode: str) -> None:
    _replace(paths.MODE, f"{mode}\n", 0o644)


def is_disarmed() -> bool:
    return _read_line(paths.MODE) == DISARMED


def write_failure(reason: str) -> None:
    _replace(paths.FAILURE, f"{reason}\n", 0o644)


def read_failure() -> str | None:
    return _read_line(paths.FAILURE)


def save_ledger(ledger: Ledger) -> None:
    leases = [asdict(lease) for lease in ledger]
    document = {"format": LEDGER_FORMAT, "pid_namespace": _pid_namespace(), "leases": leases}
    _replace(paths.LEDGER, json.dumps(document) + "\n", 0o600)
    unfinished = (lease for lease in ledger if lease.killed is None)
    ids = "".join(f"{cgroup.id}\n" for lease in unfinished for cgroup in lease.cgroups)
    _replace(paths.LEASED_CGROUPS, ids, 0o644)


def load_ledger(to_act_on: bool = False) -> Ledger | None:
    """None if there is no ledger."""
    try:
        document = json.loads(paths.LEDGER.read_bytes())
        if document["format"] > LEDGER_FORMAT:
            raise GpufenceError(
                f"{paths.LEDGER} has format {document['format']}, from a newer gpufence; "
                f"this one reads format {LEDGER_FORMAT}"
            )
        ledger = Ledger(_lease(**record) for record in document["leases"])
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
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedLedgerError(f"{paths.LEDGER} is damaged: {error}") from error


def set_ledger_aside() -> Path:
    return paths.LEDGER.replace(paths.LEDGER.with_suffix(".damaged"))


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def _lease(**record: Any) -> Lease:
    owner, killed = record["owner"], record["killed"]
    record.update(
        gpus=tuple(Gpu(**gpu) for gpu in record["gpus"]),
        cgroups=tuple(Cgroup(*cgroup) for cgroup in record["cgroups"]),
        shared=tuple(record["shared"]),
        owner=owner and ProcessId(*owner),
        state=State(record["state"]),
        killed=None if killed is None else tuple(ProcessId(*process) for process in killed),
    )
    return Lease(**record)


def _read_line(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except FileNotFoundError:
        return None


def _replace(path: Path, text: str, mode: int) -> None:
    # No fsync: /run is memory, and leases do not outlive a reboot.
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.touch(mode)
        draft.chmod(mode)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
