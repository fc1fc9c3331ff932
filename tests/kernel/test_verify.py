"""`verify` asks the kernel."""

import json
from pathlib import Path

from gpufence_bpf import maps
from support import programs
from support.node import GPUFENCE, one_line, until

EVERY_DEVICE = [f"/dev/nvidia{minor}" for minor in range(4)]


def verify(node, process, code=0):
    result = node.gpufence("verify", "--pid", process.pid, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["format"], report["ok"]) == (code, 1, code == 0), result
    return report["can_open"], [finding["kind"] for finding in report["findings"]]


def sleeper(node, user="alice", cgroup=None):
    return node.start("sleep", "600", user=user, cgroup=cgroup)


def test_a_sound_node_with_and_without_its_daemon(node):
    cgroup = node.grant("a", "0")
    job, login, root = sleeper(node, cgroup=cgroup), sleeper(node), sleeper(node, None)
    root_in_job = sleeper(node, None, node.cgroup(f"{cgroup}/sub"))
    for _ in range(2):
        assert verify(node, job) == verify(node, root_in_job) == (["/dev/nvidia2"], [])
        assert verify(node, login) == ([], [])
        assert verify(node, root) == (EVERY_DEVICE, [])
        if node.daemon.running:
            node.stop_daemon()
    text = node.gpufence("verify", "--pid", job.pid).stdout
    assert "granted to its cgroup" in text and "not in its lease" in text


def test_no_guard(bare):
    assert verify(bare, sleeper(bare), 1) == (EVERY_DEVICE, ["no-guard"])
    assert not bare.exists("/sys/fs/bpf/gpufence")


def test_no_guard_and_no_bpffs(bare):
    bare.sh("mount -t tmpfs none /sys/fs/bpf")
    assert verify(bare, sleeper(bare), 1) == (EVERY_DEVICE, ["no-guard"])


def plant_grant(cgroup, minor):
    key = (programs.cgroup_id(cgroup), programs.major(), minor)
    maps.Map(maps.GRANTS, Path("/sys/fs/bpf/gpufence")).add([key])


def test_a_grant_that_no_lease_explains(node):
    cgroup = node.grant("a", "0")
    node.stop_daemon()
    node.call(plant_grant, cgroup, 1)
    assert verify(node, sleeper(node, cgroup=cgroup), 1) == (
        ["/dev/nvidia1", "/dev/nvidia2"],
        ["open-without-lease"],
    )
    node.start_daemon()
    assert node.opens(cgroup=cgroup) == {2}


def test_a_leased_gpu_that_something_else_denies(node):
    cgroup = node.grant("a", "0,1,2")
    node.call(programs.attach_denial, cgroup, 3, programs.EXCLUSIVE)
    node.sh("chmod 600 /dev/nvidia0")
    job = sleeper(node, cgroup=cgroup)
    assert verify(node, job, 1) == (["/dev/nvidia2"], ["leased-but-denied"] * 2)
    text = node.gpufence("verify", "--pid", job.pid).stdout
    assert "another device program" in text and "Permission denied" in text


def test_a_root_process_that_acts_as_a_user(node):
    scheduler = node.start("setpriv", "--euid", "alice", "sleep", "600")
    until(lambda: "sleep" in node.read(f"/proc/{scheduler.pid}/comm"), "the change of uid")
    assert verify(node, scheduler) == ([], [])


def test_when_it_cannot_check(node):
    job = sleeper(node, cgroup=node.grant("a", "0"))
    assert "no process 99999" in one_line(node.gpufence("verify", "--pid", "99999"), 3)
    assert "root" in one_line(node.gpufence("verify", "--pid", job.pid, user="bob"), 3)
    one_line(node.gpufence("verify", "--pid", "self"), 2)
    node.sh("echo 1 >/sys/fs/cgroup/jobs/cgroup.freeze")
    assert "frozen" in one_line(node.gpufence("verify", "--pid", job.pid), 3)


def test_the_whole_node_with_no_guard_a_watched_job_no_daemon_and_maps_that_differ(bare):
    def kinds(code):
        result = bare.gpufence("verify", "--json")
        assert result.returncode == code, result
        report = json.loads(result.stdout)
        return [each["kind"] for each in report["findings"] + report["notes"]]

    assert kinds(1) == ["no-guard", "no-daemon"]
    bare.configure('mode = "audit"')
    bare.start_daemon()
    bare.grant("a", "0")
    assert kinds(0) == ["watched"]
    before = bare.read("/run/gpufence/ledger.json")
    bare.output(GPUFENCE, "release", "a")
    bare.grant("b", "1")
    bare.stop_daemon()
    bare.write("/run/gpufence/ledger.json", before)
    assert kinds(1) == ["lease-without-grant", "grant-without-lease", "watched", "no-daemon"]
