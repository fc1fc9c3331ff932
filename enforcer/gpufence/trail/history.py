"""Counts who was denied, refused or killed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from .. import names
from . import Record

_SUMMARISED = ("denial", "refusal", "kill", "quarantine")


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
    nodes: list[str] = field(default_factory=list)
    container: str | None = None  # as exempt_containers would have it


def summarise(records: Iterable[Record]) -> list[Tally]:
    tallies: dict[tuple[str, bool, str | None, str | None], Tally] = {}
    gpus: defaultdict[object, set[str]] = defaultdict(set)
    nodes: defaultdict[object, set[str]] = defaultdict(set)
    for record in records:
        if not (what := _what(record)):
            continue
        where = _place(record.get("cgroup")) if what == "denial" else None
        container = record.get("container") if isinstance(record.get("container"), str) else None
        where = f"container {container}" if container else where
        key = (what, record.get("enforced") is not False, names.owner(record), where)
        tally = tallies.setdefault(key, Tally(*key, first=record["time"], container=container))
        tally.count += record.get("count", 1)
        tally.first = min(tally.first, record["time"])
        tally.last, tally.latest = max(
            (tally.last, tally.latest), (record["time"], record["message"])
        )
        nodes[key].update(filter(None, [record.get("node")]))
        if (job := record.get("job")) and job not in tally.jobs:
            tally.jobs = [*tally.jobs[-2:], job]
        gpus[key].update(map(name_of, record.get("gpus", ())))
    for key, tally in tallies.items():
        tally.gpus, tally.nodes = sorted(gpus[key]), sorted(nodes[key])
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
