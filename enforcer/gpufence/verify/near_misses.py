"""Jobs whose user was denied the job's own GPU, just outside the job."""

import contextlib
import re
from collections.abc import Iterator

from .. import client, protocol
from ..errors import GpufenceError
from ..findings import Finding

_LOGIN = re.compile(r"/session[^/]*\.scope(/|\Z)")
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
        where = f"cgroup {path}" if path else "a cgroup that is now gone"
        message = (
            f"{each['user']} asked for {each['gpu']} of their job {each['job']} from {where}, "
            "which is outside that job's lease"
        )
        if path and _LOGIN.search(path):
            yield Finding(
                "denied-outside-job", f"{message}: a login is no part of it", _RECIPE, True
            )
        else:
            cause = "systemd-run --user, rootless podman and a server from a prolog end up outside"
            yield Finding("denied-outside-job", f"{message}: {cause}", _RECIPE)
