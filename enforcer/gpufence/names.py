"""A job's names as people know them, and which jobs and users a typed name means."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .errors import GpufenceError, printable

_MOST_CHARACTERS = 200


class Names(NamedTuple):
    """What a scheduler calls a job and its owner. A user can choose some of it."""

    submitter: str | None = None  # such as bob@lab, where the job may run as another user
    group: str | None = None  # an accounting group, or an account
    global_id: str | None = None  # unique among all schedds
    alias: str | None = None  # such as 37_1, for an array's task

    @classmethod
    def of(cls, **values: object) -> "Names":
        """Leaves out what is empty or no text."""
        texts = {key: each for key, each in values.items() if each and isinstance(each, str)}
        return cls(**{key: printable(each)[:_MOST_CHARACTERS] for key, each in texts.items()})


NO_NAMES = Names()


def owner(job: Mapping[str, Any]) -> str | None:
    """Whose a job is: its submitter without the domain, or else the user that it runs as."""
    submitter = job.get("submitter")
    return submitter.rpartition("@")[0] or submitter if submitter else job.get("user")


def is_of_user(typed: str, job: Mapping[str, Any]) -> bool:
    return typed in (job.get("user"), str(job.get("uid")), job.get("submitter"), owner(job))


def is_job(typed: str, name: str | None, job: Mapping[str, Any]) -> bool:
    """Whether a name means that very job. `job` has the fields of Names."""
    global_id = job.get("global_id") or ""
    # SCHEDD#1.0 will do for SCHEDD#1.0#TIME.
    own = (name, job.get("alias"), global_id, global_id.rpartition("#")[0])
    return bool(typed) and (typed in own or (name or "").startswith(f"{typed}@"))


def is_job_or_part(typed: str, name: str | None, job: Mapping[str, Any]) -> bool:
    """A cluster's, an array's or a heterogeneous job's id also means its parts."""
    is_part = (name or "").startswith(f"{typed}.")
    is_part |= (job.get("alias") or "").startswith((f"{typed}_", f"{typed}+"))
    return is_part or is_job(typed, name, job)


def ambiguous(typed: str, matches: Iterable[tuple[str | None, Mapping[str, Any]]]) -> GpufenceError:
    choices = dict.fromkeys(
        f"{job.get('global_id') or job.get('alias') or name} ({owner(job)})"
        for name, job in matches
    )
    more = f" and {len(choices) - 20} more" if len(choices) > 20 else ""
    listed = ", ".join(list(choices)[-20:])
    return GpufenceError(f"{typed} means {len(choices)} jobs; name one: {listed}{more}")
