"""`gpufence run`: a command under a lease, with the manners of env(1) and timeout(1)."""

import contextlib
import os
import pwd
import shutil
import signal
from collections.abc import Sequence

from . import client, gpulist, protocol
from .errors import DaemonDownError, GpufenceError, RefusedError, describe, warn
from .model import Cgroup
from .node import children, linux, members
from .node.cgroups import Hierarchy
from .store import is_disarmed


def run(
    command: Sequence[str],
    gpus: str,
    user: str | None,
    name: str | None,
    share: bool,
    wait: float,
    preempt: bool = False,
) -> int:
    """Returns the command's exit code, or minus the signal that killed it, after teardown."""
    account = None if user is None else _account(user)
    name = f"run-{os.getpid()}" if name is None else name
    uid = account.pw_uid if account else os.getuid()
    if preempt and not (shutil.which(command[0]) or os.path.exists(command[0])):
        warn(f"cannot run {command[0]}: no such command, so nobody is evicted")
        return children.EXIT_NOT_FOUND
    children.let_interrupts_kill()
    # Before the wait: after it, a GPU stands idle, and a job may have been evicted.
    hierarchy, environment = Hierarchy.find(), children.inherited_environment()
    if account:
        environment.update(HOME=account.pw_dir, USER=account.pw_name, LOGNAME=account.pw_name)
    request = protocol.Run(name=name, gpus=gpus, share=share, wait=wait, preempt=preempt, uid=uid)
    grant = client.ask(request)
    cgroup = Cgroup(grant["cgroup_id"], grant["lease"]["cgroups"][0])
    if grant["not_fenced_because"]:
        warn(f"job {name} is not fenced: {grant['not_fenced_because']}")
        environment = grant["variables"] | environment
    else:
        for stale in gpulist.STALE_BESIDE_ROCM if gpulist.ROCM in grant["variables"] else ():
            environment.pop(stale, None)
        environment.update(grant["variables"])
    parent = os.getpid()

    def become_the_command() -> int:
        hierarchy.join(cgroup)
        if account:
            children.become(account)
        # The daemon ends the job when we die; this covers for a daemon that is down. A change of
        # uid clears the signal, so it comes last.
        linux.set_parent_death_signal(signal.SIGKILL)
        if os.getppid() != parent:
            return children.EXIT_FAILED
        return children.execute(command, environment)

    status = children.Child(become_the_command).wait()
    try:
        end = client.ask(protocol.Finish(cgroup.id))
        if reason := end.get("not_killed_because"):
            warn(f"some processes of job {name} are left running: {reason}")
        for quarantine in end.get("quarantined", ()):
            warn(f"quarantined {quarantine}")
    except DaemonDownError as error:
        warn(f"{error} The lease of job {name} ends when it is back.")
        if grant["lease"]["enforced"] and not is_disarmed():
            with contextlib.suppress(OSError):
                members.kill_all(hierarchy, cgroup)
    except GpufenceError as error:
        warn(describe(error))
    return status


def _account(user: str) -> pwd.struct_passwd:
    with contextlib.suppress(KeyError, ValueError):
        return pwd.getpwnam(user)
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return pwd.getpwuid(int(user))
    raise RefusedError(f"there is no user {user!r}")
