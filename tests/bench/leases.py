"""A grant and a release, beside the chown that a site's own hooks do."""

import os
import subprocess
from statistics import median

from gpufence import client, protocol
from support.node import UIDS, Node

from . import Row, in_turns, ms, ratio, scaled, seconds_for, times

TARGET = 3
REPEATS = 20


def measure(scale):
    with Node(8) as node:
        node.write("/etc/sudoers", "condor ALL=(root) NOPASSWD: /bin/chown\n", 0o440)
        node.sh('echo "127.0.0.1 localhost $(hostname)" >/etc/hosts')  # or sudo waits for DNS
        node.start_daemon()
        job = node.cgroup("/jobs/a")
        seconds = in_turns(
            scaled(20, scale),
            ours=lambda: node.call(_median_of, _grant_and_release, job),
            sudo=lambda: node.call(_as_condor, _median_of, _chown_there_and_back),
        )
        grant = median(node.call(_grant_and_release, job) for _ in range(REPEATS))
    factor = ratio(seconds["sudo"], seconds["ours"])
    yield Row(
        "Grant and release through the socket",
        f"{ms(median(seconds['ours']))}, of which the grant {ms(grant)}; "
        f"{times(factor)} as fast as `sudo chown` there and back",
        f"at least {times(TARGET)}",
        factor >= TARGET,
    )


def _median_of(work, *arguments):
    return median(seconds_for(work, *arguments) for _ in range(REPEATS))


def _grant(cgroup):
    assert client.ask(protocol.Grant(name="a", gpus="0", cgroup=cgroup))["lease"]["enforced"]


def _grant_and_release(cgroup):
    """Returns the seconds of the first."""
    seconds = seconds_for(_grant, cgroup)
    assert not client.ask(protocol.Release("a"))["quarantined"]
    return seconds


def _chown_there_and_back():
    for owner in ("alice", "root"):
        subprocess.run(["/usr/bin/sudo", "/bin/chown", owner, "/dev/nvidia0"], check=True)


def _as_condor(work, *arguments):
    os.setresuid(UIDS["condor"], UIDS["condor"], 0)
    try:
        return work(*arguments)
    finally:
        os.setresuid(0, 0, 0)
