"""Turns the kernel's counts of denials into few records."""

import asyncio
import contextlib
import json
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ... import files, paths, trail
from ...fence import Denial, Fence
from ...gpu import Device, Gpu
from ...model import Lease
from ...node.cgroups import Hierarchy
from ...schedulers.services import Inventory, State
from ...timeouts import Backoff, now
from ..rate_limit import RecordLimit
from ..watch.containers import ExemptContainers
from ..watch.users import Users
from .log import AuditLog
from .near_misses import NearMisses

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 3600
_REST_SECONDS = 600
_NAME_SECONDS = 2
_MOST_USERS_APART = 64
_ITEMS_PER_TURN = 32

T = TypeVar("T")


class _Source(NamedTuple):
    cgroup_id: int | None  # None for what is beyond a user's rate limit
    uid: int | None  # None for what is beyond _MOST_USERS_APART
    in_job: bool
    enforced: bool


@dataclass
class _Streak:
    """One source's denials. A device is reported when it is first asked for, then ever less."""

    path: str | None = None
    lease: Lease | None = None
    container: str | None = None  # as exempt_containers would have it
    said: set[Device] = field(default_factory=set)
    unsaid: Counter[Device] = field(default_factory=Counter)
    pauses: Backoff = field(
        default_factory=lambda: Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, factor=4)
    )
    due: float = 0


class DenialLog:
    """Reads the guard's counts, and records what is new in them within the rate limits."""

    def __init__(
        self,
        hierarchy: Hierarchy,
        fence: Fence,
        state: State,
        inventory: Inventory,
        users: Users,
        containers: ExemptContainers,
        audit_log: AuditLog,
    ) -> None:
        self._hierarchy = hierarchy
        self._fence = fence
        self._state = state
        self._inventory = inventory
        self._users = users
        self._containers = containers
        self._audit_log = audit_log
        self.near_misses = NearMisses(state.ledger, users)
        self._counted = self._saved = self._load()
        self._streaks: dict[_Source, _Streak] = {}
        self._rests: dict[_Source, _Streak] = {}  # what is beyond a rate limit
        self._leases: dict[int, Lease] = {}  # since the last look: a job can be over by now
        self._limit = RecordLimit()
        self._one_at_a_time = asyncio.Lock()
        self.note_leases()

    async def report(self, everything: bool = False) -> None:
        async with self._one_at_a_time:
            await self._users.read_files()
            await self._take_counts()
            due = await self._take_due(everything)
            uids = list({source.uid for source, _, _ in due if source.uid is not None})
            names = dict(zip(uids, await asyncio.gather(*map(self._name, uids)), strict=True))
            for source, streak, counts in due:
                user = None if source.uid is None else names[source.uid]
                if streak.path and not (streak.container or source.in_job):
                    streak.container = await self._containers.entry_for(streak.path)
                self._record(source, streak, counts, user)
            self._save()

    def note_leases(self) -> None:
        self._leases |= {c.id: lease for lease in self._state.ledger for c in lease.cgroups}

    async def _take_counts(self) -> None:
        leases, self._leases = self._leases, {}
        self.near_misses.follow_jobs()
        self.note_leases()
        current = {denial: count async for denial, count in _in_turns(self._fence.denials())}
        homes: dict[int, str | None] = {}
        async for denial, count in _in_turns(current.items()):
            if denial.cgroup_id not in homes:
                homes[denial.cgroup_id] = self._hierarchy.path_of(denial.cgroup_id)
            before = self._counted.get(denial, 0)
            # Less than before: the map was full, and dropped the entry in between.
            more = count - before if count >= before else count
            lease = self._leases.get(denial.cgroup_id) or leases.get(denial.cgroup_id)
            self._add(denial, more, homes[denial.cgroup_id], lease)
            self._counted[denial] = count
        # Nobody can add to these any more, and the map is read whole at each look.
        async for denial in _in_turns(each for each in current if not homes[each.cgroup_id]):
            self._fence.forget([denial])
        self._counted = {each: n for each, n in current.items() if homes[each.cgroup_id]}

    def _add(self, denial: Denial, more: int, path: str | None, lease: Lease | None) -> None:
        if more:
            enforced = lease.enforced if lease else self._state.config.mode == "enforce"
            source = _Source(denial.cgroup_id, denial.uid, lease is not None, enforced)
            streak = self._streaks.setdefault(source, _Streak(path, lease))
            streak.unsaid[denial.major, denial.minor] += more
            if not lease:
                self.near_misses.note(denial, path)
            self._audit_log.count("denials_in_jobs" if lease else "denials_outside_jobs", more)

    async def _take_due(self, everything: bool) -> list[tuple[_Source, _Streak, Counter[Device]]]:
        due = []
        in_map = {(each.cgroup_id, each.uid) for each in self._counted}
        async for source, streak in _in_turns(list(self._streaks.items())):
            is_over = source[:2] not in in_map or source.in_job != (source[0] in self._leases)
            counts = Counter({d: n for d, n in streak.unsaid.items() if d not in streak.said})
            if everything or is_over or now() >= streak.due:
                counts = streak.unsaid.copy()
            if is_over:
                del self._streaks[source]
            if not counts:
                continue
            streak.unsaid -= counts
            streak.said |= counts.keys()
            # CUDA and NVML try every GPU, so a job's repeats wait for its end.
            streak.due = math.inf if source.in_job else now() + streak.pauses.next_seconds()
            if self._limit.allows(self._as_one(source)):
                due.append((source, streak, counts))
            else:
                self._rest_of(source).unsaid.update(counts)
        for source, streak in list(self._rests.items()):
            if everything or now() >= streak.due:
                due.append((source, self._rests.pop(source), streak.unsaid))
        return due

    def _rest_of(self, source: _Source) -> _Streak:
        rest = self._as_one(source)
        if rest not in self._rests and len(self._rests) >= _MOST_USERS_APART:
            rest = rest._replace(uid=None)
        return self._rests.setdefault(rest, _Streak(due=now() + _REST_SECONDS))

    def _save(self) -> None:
        """Saves the counts that are on record, so that the next daemon reports only the rest."""
        said = Counter(self._counted)
        for source, streak in self._streaks.items():
            assert source.cgroup_id is not None and source.uid is not None
            for device, count in streak.unsaid.items():
                said[Denial(source.cgroup_id, *device, source.uid)] -= count
        if (counts := dict(+said)) != self._saved:
            note = {"maps": sorted(self._fence.map_ids), "counts": list(counts.items())}
            with contextlib.suppress(OSError):
                files.replace(paths.DENIALS, json.dumps(note) + "\n", 0o600)
                self._saved = counts

    def _load(self) -> dict[Denial, int]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads(paths.DENIALS.read_bytes())
            if set(note["maps"]) == self._fence.map_ids:
                return {Denial(*key): int(count) for key, count in note["counts"]}
        return {}

    async def _name(self, uid: int) -> str:
        return self._users.subordinates.owner_of(uid) or await self._users.name(uid, _NAME_SECONDS)

    def _as_one(self, source: _Source) -> _Source:
        """Merges a user's cgroups and subordinate uids, which all share one rate limit."""
        return source._replace(
            cgroup_id=None, uid=self._users.subordinates.first_of(source.uid or 0)
        )

    def _record(
        self, source: _Source, streak: _Streak, counts: Counter[Device], user: str | None
    ) -> None:
        known = _by_device(self._inventory.last_seen)
        files = [known[d][0] if d in known else f"device {d[0]}:{d[1]}" for d in sorted(counts)]
        gpus = dict.fromkeys(known[device][1] for device in sorted(counts) if device in known)
        if source.cgroup_id is None:
            where = "further jobs" if source.in_job else "further cgroups"
        else:
            where = f"cgroup {streak.path}" if streak.path else "a cgroup that is now gone"
        where = f"container {streak.container}" if streak.container else where
        indices = ", ".join(dict.fromkeys(str(gpu.index) for gpu in gpus))
        what = ", ".join(files) + f" (GPU {indices})" * bool(gpus)
        who = streak.lease or f"{user or 'other users'}, in {where},"
        times = f", {counts.total()} times" if counts.total() > len(counts) else ""
        outcome = "denied" if source.enforced else "allowed, but would be denied"
        routine = "; CUDA and NVML try every GPU" if source.in_job else ""
        self._audit_log.record(
            "denial",
            f"{who} asked for {what} without a lease{times}: {outcome}{routine}",
            job=streak.lease and streak.lease.name,
            user=user,
            uid=source.uid,
            gpus=trail.of_gpus(gpus),
            files=files,
            cgroup=streak.path,
            container=streak.container,
            in_job=source.in_job,
            enforced=source.enforced,
            count=counts.total(),
            **(trail.of_names(streak.lease) if streak.lease else {}),
        )


def _by_device(gpus: list[Gpu]) -> dict[Device, tuple[str, Gpu]]:
    """Each device's path and GPU. A GPU's own node does not count as its instances'."""
    known = {file.device: (file.path, gpu) for gpu in gpus for file in gpu.files}
    return known | {f.device: (f.path, g) for g in gpus if not g.mig for f in g.files[:1]}


async def _in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """Lets other tasks run now and then, because a user can fill the kernel's map."""
    for number, item in enumerate(items, 1):
        yield item
        if number % _ITEMS_PER_TURN == 0:
            await asyncio.sleep(0)
