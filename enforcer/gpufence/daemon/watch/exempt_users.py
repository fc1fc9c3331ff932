"""The uids of the exempt users. A slow or failing directory takes no exemption away."""

import asyncio
import contextlib
import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ... import files, paths, store
from ...background import SlowCall, in_thread
from ...node import linux, processes
from ...timeouts import now
from .users import Users

_FORMAT = 1
_FIRST_ANSWERS_SECONDS = 60
_SILENCE_SECONDS = 5


class _Answer(NamedTuple):
    uid: int | None  # None if there is no such user
    is_local: bool = False  # the account is in /etc/passwd
    has_vanished: bool = False  # the directory listed this uid earlier, and does not now


class ExemptUsers:
    """Keeps the directory's last good answer about each name, even over a reboot."""

    def __init__(self, users: Users, uids_in_force: Collection[int]) -> None:
        """`uids_in_force` are those that the last daemon left in the guard's map."""
        self.missing: list[str] = []
        self.vanished: list[str] = []
        self.unanswered: list[str] = []
        self._users = users
        self._answers = self._saved = _load()
        self._inherited = set(uids_in_force) - {each.uid for each in self._answers.values()}
        self._names: Sequence[str] = ()
        self._look_ups = SlowCall(lambda: self._look_up(self._names))
        self._saving = SlowCall(self._save)
        self._patient_until = now() + _FIRST_ANSWERS_SECONDS

    def may_be_exempt(self, uid: int) -> bool:
        """Whether a uid may be that of a name for which the first answer is still expected."""
        is_expected = bool(self.unanswered) and now() < self._patient_until
        return is_expected and uid not in self._users.local_names

    async def refresh(self, names: Sequence[str], seconds: float) -> None:
        """Asks about every name, and waits that long at most. Later answers count too."""
        self._names = names
        await self._users.read_files()
        await asyncio.wait([self._look_ups.start()], timeout=seconds)

    async def ask_about(self, names: Sequence[str]) -> list[str]:
        """Waits for as long as first answers keep coming. Returns the names that have none."""
        await self._users.read_files()
        new = [name for name in names if name not in self._names or not self._answer(name)]
        look_ups, answered = in_thread(self._look_up, new), -1
        while not look_ups.done() and answered < (answered := len(self._answers)):
            await asyncio.wait([look_ups], timeout=_SILENCE_SECONDS)
        return [name for name in names if not self._answer(name)]

    def uids(self, names: Sequence[str]) -> frozenset[int]:
        """Returns the uids to put into force, and notes which names have none."""
        self._names = names
        if not set(self.unanswered).issubset(names):
            self._inherited.clear()  # the name that an admin has removed may be any of them
        answers = {name: self._answer(name) for name in names}
        self.unanswered = [name for name, each in answers.items() if each is None]
        self.missing = [name for name, each in answers.items() if each and each.uid is None]
        self.vanished = [name for name, each in answers.items() if each and each.has_vanished]
        if self._worth_saving() != self._saved:
            self._saving.start()
        if not self.unanswered:
            self._inherited.clear()
        known = {each.uid for each in answers.values() if each and each.uid is not None}
        return frozenset(known | (self._inherited - self._users.local_names.keys()))

    def _answer(self, name: str) -> _Answer | None:
        answer = self._answers.get(name)
        local = self._users.local_uids.get(name, 0 if name == "root" else None)
        is_listed = answer is not None and answer.uid is not None and not answer.is_local
        if is_listed or local is None:
            return answer
        return _Answer(local, is_local=True)

    def _look_up(self, names: Sequence[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):  # the last answer stands
                answer = self._ask(name)
                self._answers = self._answers | {name: answer}

    def _ask(self, name: str) -> _Answer:
        if (uid := linux.uid_of(name)) is not None:
            return _Answer(uid, is_local=self._users.local_uids.get(name) == uid)
        # When a directory is down, the C library can go on to the next source, and report that
        # one's "no such user". So a directory's user keeps their uid until someone else has it.
        last = self._answers.get(name)
        if last and last.uid is not None and not last.is_local:
            is_anothers = processes.user_name(last.uid) not in (str(last.uid), name)
            return _Answer(None) if is_anothers else last._replace(has_vanished=True)
        return _Answer(None)

    def _worth_saving(self) -> dict[str, _Answer]:
        answers = self._answers
        return {name: answers[name] for name in self._names if name in answers}

    def _save(self) -> None:
        answers = self._worth_saving()
        document = {"format": _FORMAT, "users": {n: each._asdict() for n, each in answers.items()}}
        with contextlib.suppress(OSError):  # the next refresh tries again
            store.make_state_directory()
            files.replace(paths.EXEMPT_USERS, f"{json.dumps(document)}\n", 0o600, durable=True)
            self._saved = answers


def _load() -> dict[str, _Answer]:
    """A file that cannot be read costs only the answers, which the directory gives again."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        document = json.loads(paths.EXEMPT_USERS.read_bytes())
        answers = {name: _Answer(**fields) for name, fields in document["users"].items()}
        uids = (each.uid for each in answers.values() if each.uid is not None)
        if document["format"] == _FORMAT and all(type(u) is int and 0 <= u < 2**32 for u in uids):
            return answers
    return {}
