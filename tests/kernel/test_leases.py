"""grant, release and status."""

import json
import os
import signal

import pytest

from gpufence.model import Cgroup
from gpufence.node import members
from gpufence.node.cgroups import Hierarchy
from support.node import ALL, GPUFENCE, UUIDS, Node, one_line, until

SHOW_VARIABLE = ("sh", "-c", "echo $CUDA_VISIBLE_DEVICES")
FORK_STORM = "echo started; while :; do sleep 600 & kill $!; (setsid sleep 2 &); sleep 0.01; done"


def try_grant(node, cgroup, gpus="0", name="new", *flags):
    return node.gpufence("grant", "--cgroup", cgroup, "--gpus", gpus, "--name", name, *flags)


def test_case_1_an_index_is_not_a_minor(node):
    assert node.opens(cgroup=node.grant("a", "0")) == {2}


def test_case_2_the_last_of_eight_gpus_is_device_0_inside():
    with Node(gpus=8) as node:
        node.start_daemon()
        assert node.gpufence("run", "--gpus", "7", *SHOW_VARIABLE).stdout == "0\n"


def test_case_3_integers_by_default_and_full_uuids_on_request(node):
    assert node.gpufence("run", "--gpus", "3,1", *SHOW_VARIABLE).stdout == "0,1\n"
    node.stop_daemon()
    node.configure('visible_devices = "uuid"')
    node.start_daemon()
    assert (
        node.gpufence("run", "--gpus", "3,1", *SHOW_VARIABLE).stdout == f"{UUIDS[1]},{UUIDS[3]}\n"
    )


def test_spellings_can_be_mixed(node):
    assert node.opens(cgroup=node.grant("a", "GPU-A022,/dev/nvidia3,00000000:42:00.0")) == {2, 3, 0}


def test_status(node):
    node.sh(f"chown alice /sys/fs/cgroup{node.cgroup('/jobs/a')}")
    assert try_grant(node, "/jobs/a/", "0", "a").stdout == "CUDA_VISIBLE_DEVICES=0\n"
    status = json.loads(node.output(GPUFENCE, "status", "--json"))
    assert (status["format"], status["mode"]) == (1, "enforce")
    gpu = {
        "uuid": UUIDS[0],
        "index": 0,
        "device": "/dev/nvidia2",
        "state": "leased",
        "leases": ["a"],
    }
    assert gpu.items() <= status["gpus"][0].items()
    lease = {"name": "a", "user": "alice", "gpus": [UUIDS[0]], "cgroups": ["/jobs/a"]}
    assert lease.items() <= status["leases"][0].items()
    rows = [line.split() for line in node.gpufence("status").stdout.splitlines()]
    assert ["0", "/dev/nvidia2", UUIDS[0][:12], "leased", "a"] in rows
    assert rows[-1][:4] == ["a", "alice", "0", "leased"]
    details = node.output(GPUFENCE, "status", "--details").split()
    assert UUIDS[0] in details and details[-1] == "/jobs/a"


def test_bad_input_gets_one_line_and_changes_nothing(node):
    held, free = node.grant("held", "1"), node.cgroup("/jobs/free")
    node.sh("sed -i s/d3223334/c2ffffff/ /proc/driver/nvidia/gpus/*43*/information")
    threaded = node.cgroup("/domain/threads")
    node.sh(f"echo threaded >/sys/fs/cgroup{threaded}/cgroup.type")
    before = node.status()
    for arguments, words in [
        ((free, "4"), "unknown GPU '4'"),
        ((free, "0,GPU-c2"), "ambiguous GPU 'GPU-c2'"),
        ((free, "0,"), "empty entry"),
        ((free, "MIG-a0223300-4445-5667-899a-abbccddeeff0"), "MIG"),
        ((free, "0,1"), "job held (root) still owns it"),
        ((free, "0", "held"), "name held is taken"),
        ((free, "0", "two\nlines"), "bad lease name"),
        ((free, "0", "new", "--wait", "nan"), "wait must be"),
        (("/jobs/missing",), "no cgroup /jobs/missing"),
        (("/jobs/free/cgroup.procs",), "no cgroup"),
        (("/sys/fs/cgroup/jobs/free",), "leave out /sys/fs/cgroup"),
        (("jobs/free",), "not a cgroup path"),
        (("/../..",), "not a cgroup path"),
        (("/",), "holds the daemons"),
        (("/system.slice",), "gpufence itself"),
        (("/init.scope",), "init"),
        ((threaded,), "threaded"),
        ((node.cgroup("/d" * 33),), "levels deep"),
        (("/jobs",), "do not nest"),
        ((node.cgroup(f"{held}/inner"),), "do not nest"),
    ]:
        assert words in one_line(try_grant(node, *arguments)), arguments
    assert "no lease named 'new'" in one_line(node.gpufence("release", "new"))
    assert "--cgroup" in one_line(node.gpufence("grant", "--gpus", "0", "--name", "x"), 2)
    assert node.status() | {"totals": None} == before | {"totals": None}
    assert node.opens(cgroup=free) == set()


def test_release_revokes_and_kills_the_job_and_nobody_else(node):
    cgroup, neighbour = node.grant("a", "0"), node.grant("ab", "1")
    storm = node.start("sh", "-c", FORK_STORM, user="alice", cgroup=node.cgroup(f"{cgroup}/sub"))
    others = [node.start("sleep", "600", user="alice", cgroup=each) for each in (neighbour, None)]
    storm.await_output("started")
    assert node.gpufence("release", "a").returncode == 0
    assert "populated 0" in node.read(f"/sys/fs/cgroup{cgroup}/cgroup.events")
    assert all(other.running for other in others)
    assert node.states() == ["free", "leased", "free", "free"]
    assert (node.opens(cgroup=cgroup), node.opens(cgroup=cgroup, user=None)) == (set(), ALL)


def freeze_and_kill(path):
    hierarchy = Hierarchy.find()
    members.freeze_and_kill(hierarchy, hierarchy.look_up(path))


def test_the_kill_for_kernels_without_cgroup_kill(bare):
    cgroup = bare.cgroup("/job")
    bare.start("sh", "-c", FORK_STORM, cgroup=bare.cgroup("/job/sub")).await_output("started")
    bystander = bare.start("sleep", "600")
    bare.call(freeze_and_kill, cgroup)
    until(lambda: "populated 0" in bare.read("/sys/fs/cgroup/job/cgroup.events"), "an empty cgroup")
    assert bare.read("/sys/fs/cgroup/job/cgroup.freeze") == "0\n" and bystander.running


def kill_by_stale_id(path):
    hierarchy = Hierarchy.find()
    members.kill_all(hierarchy, Cgroup(hierarchy.look_up(path).id - 1, path))


def test_a_kill_goes_by_id_and_not_by_name(bare):
    job = bare.start("sleep", "600", cgroup=bare.cgroup("/job"))
    bare.call(kill_by_stale_id, "/job")
    job.signal(signal.SIGTERM)
    assert job.wait().returncode == -signal.SIGTERM


def sink_deeper_than_any_path(top, pid):
    fd = os.open(f"/sys/fs/cgroup{top}", os.O_DIRECTORY)
    for _ in range(1200):
        os.mkdir("level", dir_fd=fd)
        fd, parent = os.open("level", os.O_DIRECTORY, dir_fd=fd), fd
        os.close(parent)
    os.write(os.open("cgroup.procs", os.O_WRONLY, dir_fd=fd), str(pid).encode())


def test_teardown_reaches_any_depth(node):
    job = node.start("sleep", "600", user="alice")
    node.call(sink_deeper_than_any_path, node.grant("a", "0"), job.pid)
    assert node.gpufence("release", "a").returncode == 0
    assert job.peek().returncode == -signal.SIGKILL


def test_a_lease_outlasts_an_empty_cgroup_and_ends_with_its_removal(node):
    cgroup = node.grant("a", "0")
    node.run("true", cgroup=cgroup)
    node.grant("b", "1")
    assert node.opens(cgroup=cgroup) == {2}
    node.sh(f"rmdir /sys/fs/cgroup{cgroup}")
    until(lambda: list(node.leases()) == ["b"], "the lease to end")


def test_a_cgroup_that_came_to_hold_the_daemon_is_not_killed(node):
    cgroup = node.grant("a", "0")
    holder = node.hold("/dev/nvidia2", cgroup=cgroup)
    node.stop_daemon()
    node.start_daemon(cgroup=cgroup)
    assert f"pid {holder.pid} (sleep) of job a" in one_line(node.gpufence("release", "a"))
    assert node.daemon.running and holder.running


@pytest.mark.parametrize("breakage", ["rm {0}", "sed -i /Minor/d {0}"])
def test_one_unreadable_gpu_stops_no_other_and_shifts_no_index(node, breakage):
    node.sh("rm /dev/.sim/state")  # or NVML would give the minor
    node.sh(breakage.format("/proc/driver/nvidia/gpus/0000:40:00.0/information"))
    assert "information" in one_line(try_grant(node, node.cgroup("/jobs/new"), "0"))
    assert node.opens(cgroup=node.grant("a", "1")) == {3}
