"""Remembers where a job's user was denied that job's GPU, outside the job.

That is how a helper shows that has left the job's cgroup, as after `systemd-run --user`.
"""

from collections import deque
from collections.abc import Collection

from ...fence import Denial
from ...ledger import Ledger
from ...model import Cgroup, Gpu, Identity, Lease
from ...timeouts import now
from ..watch.users import Users

_MOST_PLACES_OF_A_JOB = 8
_EARLY_SECONDS, _MOST_EARLY = 15, 64


class NearMisses:
    """Keeps them for as long as the job runs. A place is a cgroup's path, or None if it is gone."""

    def __init__(self, ledger: Ledger, users: Users) -> None:
        self._ledger = ledger
        self._users = users
        self._places: dict[Identity, dict[str | None, Gpu]] = {}
        self._early: deque[tuple[float, Denial, str | None]] = deque(maxlen=_MOST_EARLY)

    def note(self, denial: Denial, path: str | None) -> None:
        if not self._match(denial, path):
            self._early.append((now(), denial, path))

    def _match(self, denial: Denial, path: str | None) -> bool:
        owner, has_matched = self._users.subordinates.owner_of(denial.uid), False
        for lease in self._ledger.live():
            is_its_user = denial.uid == lease.uid or owner in (lease.user, str(lease.uid))
            asked = (gpu for gpu in lease.gpus if (denial.major, denial.minor) in gpu.devices)
            if is_its_user and lease.uid and (gpu := next(asked, None)):
                places = self._places.setdefault(lease.identity, {})
                places[path], has_matched = gpu, True
                if len(places) > _MOST_PLACES_OF_A_JOB:
                    del places[next(iter(places))]
        return has_matched

    def follow_jobs(self) -> None:
        """A prolog's helper is denied a moment before its job has a lease."""
        recent = [each for each in self._early if now() - each[0] < _EARLY_SECONDS]
        self._early.clear()
        self._early += (each for each in recent if not self._match(*each[1:]))
        live = {lease.identity for lease in self._ledger.live()}
        self._places = {job: each for job, each in self._places.items() if job in live}

    def forget_those_in(self, cgroups: Collection[Cgroup]) -> None:
        """These are jobs'. One without GPUs may try them all, and is no helper."""
        for places in self._places.values():
            for path in [p for p in places if p and any(each.contains(p) for each in cgroups)]:
                del places[path]

    def of(self, lease: Lease) -> list[tuple[Gpu, str | None]]:
        return [(gpu, path) for path, gpu in self._places.get(lease.identity, {}).items()]
