"""One user, bob, who asks too much of a simulated node."""

import contextlib
import itertools
import os
import resource
import signal
import socket
import sys
import time

from .node import UIDS

FLOODS = {
    "idle": "1,000 idle connections",
    "slow": "1,000 slow connections",
    "requests": "a flood of requests",
    "connections": "a flood of connections",
    "denials": "a flood of denials",
}
CONNECTIONS = 1000
CGROUPS = 5000  # more than the kernel keeps counts for
HOME = "/user.slice/bob"


@contextlib.contextmanager
def flooding(node, kind):
    node.sh(f"chown -R bob /sys/fs/cgroup{node.cgroup(HOME)}")
    program = f"from support.floods import flood; flood({kind!r})"
    flooder = node.start(sys.executable, "-c", program, cgroup=HOME)
    flooder.await_output("flooding")
    yield
    assert flooder.running, flooder.peek()
    flooder.signal(signal.SIGKILL)
    flooder.wait()


def flood(kind):
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * CONNECTIONS, 2 * CONNECTIONS))
    os.setuid(UIDS["bob"])
    rounds = {
        "idle": _idle,
        "slow": _slow,
        "requests": _requests,
        "connections": _connections,
        "denials": _denials,
    }[kind]()
    next(rounds)
    print("flooding", flush=True)
    for _ in rounds:
        pass


def _connect():
    connection = socket.socket(socket.AF_UNIX)
    connection.connect("/run/gpufence/socket")
    return connection


def _send_on_each(connections, message):
    for connection in connections:
        with contextlib.suppress(OSError):
            connection.send(message)


def _idle(trickle=b""):
    while True:
        held = [_connect() for _ in range(CONNECTIONS)]
        for _ in range(4):
            _send_on_each(held if trickle else (), trickle)
            yield
            time.sleep(1)
        held.clear()


def _slow():
    return _idle(b" ")


def _requests():
    for operation in itertools.cycle([b"status", b"own-grants", b"fence-htcondor-job"]):
        batch = [_connect() for _ in range(200)]
        _send_on_each(batch, b'{"version": 1, "op": "%s"}\n' % operation)
        for connection in batch:
            with contextlib.suppress(OSError):
                connection.recv(1 << 16)
        yield


def _connections():
    """It takes every place in the queue as soon as that is free."""
    while True:
        for _ in range(5000):
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as each:
                each.connect_ex("/run/gpufence/socket")
        yield


def _denials():
    while True:
        for number in range(CGROUPS):
            cgroup = f"/sys/fs/cgroup{HOME}/{number}"
            os.makedirs(cgroup, exist_ok=True)
            with open(f"{cgroup}/cgroup.procs", "w") as members:
                members.write("0")
            assert not os.access("/dev/nvidia0", os.R_OK)
        yield
