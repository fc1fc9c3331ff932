"""A simulated GPU node: private namespaces in which the real daemon and the real kernel work.

Three processes make it. The caller stays outside. A janitor, also outside, removes the node's
cgroup when the caller ends, however it ends. The node's init builds it and runs the command.
"""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from .. import paths
from ..errors import NodeError, describe
from ..model import Cgroup
from ..node import children, linux, members, processes, python
from ..node.cgroups import Hierarchy
from . import filesystems, hardware, terminal
from .machines import Machine

DAEMON_LOG = Path("/run/gpufence.log")
DAEMON_CGROUP = "/system.slice/gpufence.service"
LOGIN_CGROUP = "/user.slice/session.scope"

_DAEMON_START_SECONDS = 60
_CLEAN_UP_SECONDS = 20
_NEEDS = "a simulated node needs overlayfs, and the right to mount and make namespaces and cgroups"


def simulate(machine: Machine | None, body: Callable[[], int], with_daemon: bool = False) -> int:
    """Runs a function in a process on a new node. Returns its exit code, or 128 + its signal.

    With no machine, the node has the host's own GPUs.
    """
    if os.geteuid() != 0:
        raise NodeError("a simulated node needs root, to load an eBPF program: run this with sudo")
    host = Hierarchy.find()

    def init() -> int:
        outside.close()
        stand_ins = _build_node(host, subtree, machine, inside.fileno())
        own_terminal = terminal.substitute(inside)
        if with_daemon:
            start_daemon()
        login = children.Child(lambda: _log_in(stand_ins, own_terminal, body))
        # When this returns, the kernel kills whatever is left in the pid namespace.
        return children.as_exit_code(login.wait(reap_orphans=True))

    # An init is deaf to signals that it has no handler for.
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: os._exit(128 + received))

    with _subtree(host) as subtree:
        outside, inside = socket.socketpair()
        with _explaining_refusals(), open("/proc/self/ns/pid", "rb") as own_namespace:
            linux.unshare(linux.CLONE_NEWPID)
            node = children.Child(init)
            linux.enter_namespace(own_namespace.fileno())  # or we could start no thread
        inside.close()
        with outside, terminal.relayed(outside):
            return children.as_exit_code(node.wait())


def run_command(machine: Machine | None, command: Sequence[str], with_daemon: bool) -> int:
    environment = children.inherited_environment()
    environment.update(_finding_stand_in_nvml(environment) if machine else {})
    # So that `gpufence` is found on the node even if it was started by its path.
    commands = str(Path(sys.executable).parent)
    if not shutil.which("gpufence"):
        environment["PATH"] = os.pathsep.join([*os.get_exec_path(), commands])
    return simulate(machine, lambda: children.execute(command, environment), with_daemon)


def start_daemon() -> "subprocess.Popen[bytes]":
    """Starts the daemon from inside the node, and returns once the guard is armed."""
    hierarchy = Hierarchy.find()
    cgroup = hierarchy.look_up(DAEMON_CGROUP)
    with DAEMON_LOG.open("ab") as log:
        daemon = subprocess.Popen(
            python.command("gpufence.cli", "daemon"),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            start_new_session=True,
            preexec_fn=lambda: hierarchy.join(cgroup),
        )
    deadline = time.monotonic() + _DAEMON_START_SECONDS
    while not paths.SOCKET.exists():
        if daemon.poll() is not None or time.monotonic() > deadline:
            last_words = DAEMON_LOG.read_text().strip().rpartition("\n")[2]
            raise NodeError(f"the daemon did not start: {last_words.removeprefix('gpufence: ')}")
        time.sleep(0.01)
    return daemon


def _build_node(
    host: Hierarchy, subtree: Cgroup, machine: Machine | None, keep_open: int
) -> list[int]:
    os.setsid()
    children.close_descriptors(first=3, keep=keep_open)
    with _explaining_refusals(), _umask(0o022):
        host.join(subtree)
        linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWCGROUP)
        filesystems.replace_all(keep_gpus=machine is None)
        node = Hierarchy.find()
        for path in ("/init.scope", DAEMON_CGROUP, LOGIN_CGROUP):
            node.directory(path).mkdir(parents=True)
        node.join(node.look_up("/init.scope"))
        if machine is None:
            return []
        os.environ.update(_finding_stand_in_nvml(os.environ))
        return hardware.install(machine)


def _finding_stand_in_nvml(environment: Mapping[str, str]) -> dict[str, str]:
    search = filter(None, (str(hardware.LIBRARIES), environment.get("LD_LIBRARY_PATH")))
    return {"LD_LIBRARY_PATH": os.pathsep.join(search)}


def _log_in(stand_ins: list[int], own_terminal: int | None, body: Callable[[], int]) -> int:
    for fd in stand_ins:
        os.close(fd)
    node = Hierarchy.find()
    node.join(node.look_up(LOGIN_CGROUP))
    terminal.start_session(own_terminal)
    return body()


@contextlib.contextmanager
def _subtree(host: Hierarchy) -> Iterator[Cgroup]:
    me = processes.identify(os.getpid())
    if me is None:
        raise NodeError("/proc belongs to another pid namespace: mount this one's")
    path = f"{processes.cgroup_path(me).rstrip('/')}/gpufence-sim-{secrets.token_hex(4)}"
    # The janitor comes first, so that at no moment is there a cgroup without one.
    end_of_life, alive = os.pipe()
    janitor = os.fork()
    if janitor == 0:
        os.close(alive)
        children.run_and_exit(lambda: _clean_up_after(end_of_life, host, path))
    os.close(end_of_life)
    try:
        with _explaining_refusals():
            subtree = host.create(path)
        yield subtree
    finally:
        os.close(alive)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(janitor, 0)


def _clean_up_after(end_of_life: int, host: Hierarchy, path: str) -> int:
    os.setsid()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.read(end_of_life, 1)
    if not host.directory(path).exists():
        return 0
    subtree = host.look_up(path)
    members.kill_all(host, subtree)
    deadline = time.monotonic() + _CLEAN_UP_SECONDS
    while host.is_populated(subtree) or not host.remove(subtree):
        if time.monotonic() > deadline:
            raise NodeError(f"cannot remove {host.directory(path)}: a process in it will not die")
        time.sleep(0.01)
    return 0


@contextlib.contextmanager
def _explaining_refusals() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NodeError(f"{describe(error)}; {_NEEDS}") from error


@contextlib.contextmanager
def _umask(mask: int) -> Iterator[None]:
    previous = os.umask(mask)
    try:
        yield
    finally:
        os.umask(previous)
