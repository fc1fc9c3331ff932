"""Jobs whose user was denied the job's own GPU, just outside the job."""

import contextlib
import re
from collections.abc import Iterator

from .. import client, protocol
from ..errors import GpufenceError
from ..findings import Finding
from ..node.cgroups import Hierarchy

_LOGIN = re.compile(r"/session[^/]*\.scope(/|\Z)")
_USUAL_CAUSES = "systemd-run --user, rootless podman and a server from a prolog end up outside"
_RECIPE = (
    "keep it in the job's cgroup: see \"Helpers outside the job\" in the manual's containers.md"
)


def find(job: str | None = None) -> Iterator[Finding]:
    """Only the daemon knows of them, so there are none while it is down."""
    found = []
    with contextlib.suppress(GpufenceError):
        found = client.ask(protocol.NearMisses(), client.CHECK_SECONDS)["near_misses"]
    for each in (each for each in found if job in (None, each["job"])):
        path = each["cgroup"]
        is_gone = not (path and Hierarchy.find().directory(path).exists())
        where = "a cgroup that is now gone" if not path else f"cgroup {path}"
        message = (
            f"{each['user']} asked for {each['gpu']} of their job {each['job']} from {where}, "
            "which is outside that job's lease"
        )
        is_login = bool(path and _LOGIN.search(path))
        cause = "a login is no part of it" if is_login else _USUAL_CAUSES
        # One that is gone may have been another job of theirs.
        yield Finding("denied-outside-job", f"{message}: {cause}", _RECIPE, is_login or is_gone)
