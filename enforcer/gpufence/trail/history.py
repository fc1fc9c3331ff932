"""Answers that take more than one record: who had a GPU when, and who was denied what."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from . import Record

# Each tells of a whole lease. `kept` repeats it after a restart, and in each new part of the log.
_LEASE_EVENTS = ("lease", "kept", "handover")
_SUMMARISED = ("denial", "refusal", "kill", "quarantine")


@dataclass
class Tenure:
    """The time from a lease's start to the end of its teardown."""

    lease: Record
    until: str | None = None
    is_exact: bool = True  # or else it ended unseen before then, as in a reboot

    def as_json(self) -> Record:
        fields = ("job", "user", "gpus", "cgroup", "slot", "enforced", "since")
        ends = {"until": self.until, "until_is_exact": self.is_exact}
        return {key: self.lease.get(key) for key in fields} | ends


def tenures_at(records: Iterable[Record], time: str) -> list[Tenure]:
    found: dict[str, Tenure] = {}
    for record in records:
        since = record.get("since")
        if record["event"] == "start":
            for tenure in (each for each in found.values() if each.until is None):
                tenure.until, tenure.is_exact = record["time"], False
        elif record["event"] in _LEASE_EVENTS and isinstance(since, str) and since <= time:
            until = record["time"] if record["event"] == "handover" else None
            if until and until < time:
                found.pop(since, None)
            elif record.get("gpus"):
                found[since] = Tenure(record, until)
    return [each for each in found.values() if each.until is None or each.until >= time]


def quarantines_at(records: Iterable[Record], time: str) -> list[Record]:
    """Lists the quarantines of a moment. They name the holders that had no lease."""
    found: dict[tuple[str, object], Record] = {}
    for record in itertools.takewhile(lambda each: each["time"] <= time, records):
        ids = [gpu["id"] for gpu in record.get("gpus", ())]
        if record["event"] == "quarantine" and ids:
            found[ids[0], record.get("by_admin")] = record
        elif record["event"] == "resume":
            found = {key: each for key, each in found.items() if key[0] not in ids}
        elif record["event"] == "start":
            found = {k: each for k, each in found.items() if k[0] in record.get("quarantined", ())}
    return list(found.values())


@dataclass
class Tally:
    """Counts one kind of event, real or only audited, for one user in one place."""

    what: str
    enforced: bool
    user: str | None
    where: str | None
    count: int = 0
    first: str = ""
    last: str = ""
    jobs: list[str] = field(default_factory=list)  # the latest few
    gpus: list[str] = field(default_factory=list)
    latest: str = ""
    container: str | None = None  # as exempt_containers would have it


def summarise(records: Iterable[Record]) -> list[Tally]:
    tallies: dict[tuple[str, bool, str | None, str | None], Tally] = {}
    gpus: defaultdict[object, set[str]] = defaultdict(set)
    for record in records:
        if not (what := _what(record)):
            continue
        where = _place(record.get("cgroup")) if what == "denial" else None
        container = record.get("container") if isinstance(record.get("container"), str) else None
        where = f"container {container}" if container else where
        key = (what, record.get("enforced") is not False, record.get("user"), where)
        tally = tallies.setdefault(key, Tally(*key, first=record["time"], container=container))
        tally.count += record.get("count", 1)
        tally.last, tally.latest = record["time"], record["message"]
        if (job := record.get("job")) and job not in tally.jobs:
            tally.jobs = [*tally.jobs[-2:], job]
        gpus[key].update(map(name_of, record.get("gpus", ())))
    for key, tally in tallies.items():
        tally.gpus = sorted(gpus[key])
    return sorted(tallies.values(), key=lambda each: (each.what, -each.count))


def name_of(gpu: Record) -> str:
    """Names a GPU as `status` numbers it, and as `--gpu` takes it."""
    instance = "/{gi}/{ci}".format(**gpu["mig"]) if "mig" in gpu else ""
    return str(gpu["id"]) if gpu.get("index") is None else f"{gpu['index']}{instance}"


def _what(record: Record) -> str | None:
    if record["event"] == "lease":
        return "renumbering" if record.get("renumbered") and not record.get("enforced") else None
    if record["event"] == "denial" and record.get("in_job"):
        return "denial-in-job"
    return record["event"] if record["event"] in _SUMMARISED else None


def _place(cgroup: object) -> str | None:
    """A service keeps its name, and each login or job gets a new one."""
    if not isinstance(cgroup, str):
        return None
    parts = cgroup.split("/")
    service = next((at for at, name in enumerate(parts) if name.endswith(".service")), None)
    return "/".join(parts[: 3 if service is None else service + 1])
