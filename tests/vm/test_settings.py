"""What needs a setting of the whole kernel, and so a kernel of its own."""

import pytest

from support.guest import Guest, GuestNode
from support.node import ALL

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def guest():
    with Guest("slurm-24", emulated=True) as guest:
        yield guest


def test_case_11_verify_works_where_programs_cannot_be_dumped(guest):
    guest.sh("echo 2 >/proc/sys/net/core/bpf_jit_harden; echo 2 >/proc/sys/kernel/kptr_restrict")
    with GuestNode(guest) as node:
        assert node.opens() == ALL
        node.start_daemon()
        node.hold("/dev/nvidia2", cgroup=node.grant("a", "0"))
        report = node.check("verify", "--job", "a", code=0)
        assert (report["checked_by"], report["can_open"]) == ("probe", ["/dev/nvidia2"])


def test_no_probe_joins_a_job_that_is_at_its_memory_limit(guest):
    with GuestNode(guest) as node:
        for path in ("/", node.cgroup("/jobs")):
            node.delegate(path)
        job = node.hold("/dev/nvidia2", cgroup=node.cgroup("/jobs/a"))
        node.sh("cd /sys/fs/cgroup/jobs; echo $(($(cat memory.current) + 65536)) >memory.max")
        report = node.check("verify", "--pid", job.pid)
        assert "memory limit" in report["not_probed_because"] and job.running


def test_the_probe_heeds_the_devices_controller_of_cgroup_v1(guest):
    mount = "mkdir -p /run/v1; mount -t cgroup -o devices none /run/v1"
    guest.sh(mount)
    with GuestNode(guest) as node:
        node.sh(f"{mount}; mkdir /run/v1/job; echo c 136:3 rw >/run/v1/job/devices.deny")
        job = node.hold("/dev/nvidia2", user=None, before="echo 0 >/run/v1/job/cgroup.procs")
        report = node.check("verify", "--pid", job.pid)
        assert report["can_open"] == ["/dev/nvidia0", "/dev/nvidia1", "/dev/nvidia2"]
