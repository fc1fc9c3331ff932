"""`verify` asks the kernel."""

import os
import re
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from gpufence.sim import machines
from gpufence_bpf import maps
from support import hardware, programs
from support.faults import WITHOUT_BPF
from support.node import ALL, GPUFENCE, one_line, until

EVERY_DEVICE = [f"/dev/nvidia{minor}" for minor in range(4)]


def verify(node, process, code=0):
    report = node.check("verify", "--pid", process.pid, code=code)
    return report["can_open"], report["kinds"]


def cells(report, job):
    """By minor: what the scheduler, the ledger, the kernel and the scan say."""
    [row] = [each for each in report["jobs"] if each["job"] == job]
    fields = ("scheduler", "leased", "can_open", "holders")
    return {int(each["device"][-1]): tuple(map(each.get, fields)) for each in row["gpus"]}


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
    assert "no job 'b'" in one_line(node.gpufence("verify", "--job", "b"), 3)
    assert "root" in one_line(node.gpufence("verify", "--pid", job.pid, user="bob"), 3)
    one_line(node.gpufence("verify", "--pid", "self"), 2)
    one_line(node.gpufence("verify", "--pid", job.pid, "--job", "a"), 2)
    assert "doctor" in one_line(node.run(*WITHOUT_BPF, GPUFENCE, "verify"), 3)


def test_a_frozen_cgroup_is_read_from_the_maps(node):
    job = sleeper(node, cgroup=node.grant("a", "0"))
    assert node.check("verify", "--job", "a", code=0)["checked_by"] == "probe"
    node.sh("echo 1 >/sys/fs/cgroup/jobs/cgroup.freeze")
    for subject in (("--job", "a"), ("--pid", job.pid)):
        report = node.check("verify", *subject, code=0)
        assert (report["checked_by"], report["can_open"]) == ("maps", ["/dev/nvidia2"])
    assert "no probe: its cgroup is frozen" in node.output(GPUFENCE, "verify", "--details")
    node.output(GPUFENCE, "disarm")
    assert "frozen" in node.check("verify", "--job", "a")["unchecked"][0]


def test_the_grid_of_a_sound_node_blames_nobody_for_its_probes(node):
    holder = node.hold("/dev/nvidia2", cgroup=node.grant("a", "0,1"))
    for name in "bc":
        node.hold("/dev/nvidia0", user="bob", cgroup=node.grant(name, "2", "--share"))
    report = node.check("verify", code=0)
    closed = (None, False, False, [])
    assert cells(report, "a") == {
        2: (None, True, True, [holder.pid]),
        3: (None, True, True, []),
        0: closed,
        1: closed,
    }
    assert set(map(str, cells(report, None).values())) == {str(closed)}
    assert [each["right"] for each in report["holders"]] == ["lease"] * 3
    [idle] = report["notes"]
    assert idle["message"].startswith("job a (root) has GPU 1 (GPU-b1223334), which none")
    text = node.output(GPUFENCE, "verify")
    assert re.search(r"^a root +holds +opens +denied +denied", text, re.M), text
    reasons = "0, 1: granted to its cgroup; 2, 3: not in its lease"
    assert reasons not in text and reasons in node.output(GPUFENCE, "verify", "--details")
    assert [each for each in node.log() if each["event"] == "denial"] == []


def test_the_whole_node_with_no_guard_a_watched_job_no_daemon_and_maps_that_differ(bare):
    def kinds(code):
        return set(bare.check("verify", code=code)["found"]) - {"idle"}

    assert kinds(1) == {"no-guard", "no-daemon"}
    bare.configure('mode = "audit"')
    bare.start_daemon()
    bare.grant("a", "0")
    assert kinds(0) == {"audit-mode", "watched"}
    before = bare.read("/run/gpufence/ledger.json")
    bare.release("a")
    bare.grant("b", "1")
    bare.stop_daemon()
    bare.write("/run/gpufence/ledger.json", before)
    report = bare.check("verify", code=1)
    assert report["kinds"] == ["lease-without-grant", "grant-without-lease"]
    assert "to cgroup /jobs/b," in report["found"]["grant-without-lease"]["message"]


@pytest.mark.parametrize("name", ["foreign", "gpufence"])
def test_a_program_swapped_into_the_guards_link_is_named_and_replaced(node, name):
    node.daemon.signal(signal.SIGSTOP)
    node.call(programs.swap_guard, name)
    assert node.opens() == ALL
    report = node.check("verify", "--pid", sleeper(node).pid, code=1)
    assert report["kinds"] == ["foreign-guard"] and f"({name})" in report["findings"][0]["message"]
    node.daemon.signal(signal.SIGCONT)
    until(lambda: node.opens() == set(), "the daemon to mend it")


def test_a_guard_with_other_maps_or_on_another_cgroup(node):
    def complaint():
        return node.check("verify", "--pid", 1, code=1)["found"]["foreign-guard"]["message"]

    node.stop_daemon()
    node.sh("rm /sys/fs/bpf/gpufence/grants")
    assert "reads other maps" in complaint()
    node.call(programs.move_guard, node.cgroup("/elsewhere"))
    assert "on cgroup /elsewhere" in complaint()


def test_a_holder_without_a_lease_is_named_with_or_without_the_guard(bare):
    stranger = bare.hold("/dev/nvidia3", user="bob")
    for _ in range(2):
        message = bare.check("verify", code=1)["found"]["holder-without-lease"]["message"]
        assert message.startswith(f"pid {stranger.pid} (sleep) of bob, in cgroup /user.slice/")
        assert "GPU 1 (GPU-b1223334)" in message
        bare.daemon or bare.start_daemon()


def test_case_13_an_exempt_holder_is_a_note_unless_in_a_container_or_computing(node):
    node.reload("exempt_users_in_containers = true")
    node.grant("a", "0")
    monitor = node.hold("/dev/nvidia2", user=None, cgroup=node.cgroup("/system.slice/dcgm.service"))
    report = node.check("verify", "--job", "a", code=0)
    assert f"pid {monitor.pid} " in report["found"]["exempt-holder"]["message"]

    machine = machines.plain(4)
    busy = replace(machine.nvidia[0], pids=(monitor.pid,))
    hardware.change(node, replace(machine, nvidia=(busy, *machine.nvidia[1:])))
    node.hold(
        "/dev/nvidia2", user=None, cgroup=node.cgroup(f"/system.slice/docker-{'a' * 64}.scope")
    )
    script = "exec 9<>/dev/nvidia2; echo held; exec sleep 600"
    node.start("unshare", "-pf", "sh", "-c", script, cgroup=node.cgroup("/x")).await_output("held")
    computing, docker = (each["message"] for each in node.check("verify")["findings"])
    assert "dcgm.service" in computing and computing.endswith("computing there")
    assert "docker-aaaa" in docker and "GPU 0 (GPU-a0223334) of job a" in docker
    assert docker.endswith("in a container")


def test_in_audit_mode_one_gpu_given_twice_and_a_neighbour_who_computes(bare):
    bare.configure('mode = "audit"')
    bare.start_daemon()
    bare.grant("a", "0")
    neighbour = bare.hold("/dev/nvidia2", cgroup=bare.grant("b", "1"))
    assert "open-not-used" in bare.check("verify", code=0)["found"]

    machine = machines.plain(4)
    busy = replace(machine.nvidia[0], pids=(neighbour.pid,))
    hardware.change(bare, replace(machine, nvidia=(busy, *machine.nvidia[1:])))
    bare.grant("c", "0")
    found = bare.check("verify", "--job", "a", code=1)["found"]
    assert found["double-allocation"]["message"].endswith("to job a (root) and job c (root)")
    assert found["holder-without-lease"]["message"].endswith("it is of job b (root)")


def test_case_21_the_one_program_that_denies_is_named_with_its_cgroup(node):
    job = node.grant("a", "0")
    node.call(programs.attach_denial, job, 200, programs.ALLOW_MULTI, "harmless")
    assert node.opens(cgroup=job) == {2}
    culprit = node.call(programs.attach_denial, "/jobs", 2, programs.ALLOW_MULTI, "sd_devices")
    assert node.opens(cgroup=job) == set()
    [finding] = node.check("verify", code=1)["findings"]
    assert finding["kind"] == "leased-but-denied"
    assert finding["message"].endswith(f": device program {culprit} (sd_devices) on cgroup /jobs")
    assert "gpufence-probe" not in node.sh("ls /sys/fs/cgroup")


def test_jobs_that_come_and_go_are_no_finding(node):
    job = "exec 9<>/dev/nvidia2; sleep 0.3"
    node.start("sh", "-c", f"while :; do gpufence run --gpus 0 --user bob sh -c '{job}'; done")
    for _ in range(5):
        node.check("verify", code=0)


def test_cpus_on_another_numa_node_are_a_note(node):
    near, far = sorted(os.sched_getaffinity(0))[:2]
    node.sh("mount -t tmpfs none /sys/bus/pci/devices")
    for address in ("0000:40:00.0", "0000:41:00.0"):
        node.write(f"/sys/bus/pci/devices/{address}/numa_node", "1\n")
        node.write(f"/sys/bus/pci/devices/{address}/local_cpulist", f"{near},900-901\n")
    for name, gpu, cpu in (("near", "0", near), ("far", "1", far)):
        job = sleeper(node, cgroup=node.grant(name, gpu))
        node.call(os.sched_setaffinity, job.pid, {cpu})
    [note] = [each for each in node.check("verify", code=0)["notes"] if each["kind"] == "numa"]
    assert note["message"].startswith("job far (root) has no CPU on NUMA node 1")


def test_a_user_verifies_their_own_job_and_no_other(node):
    cgroup = node.cgroup("/jobs/a")
    node.sh("chown alice /sys/fs/cgroup/jobs/a")
    node.grant("a", "0")
    for subject in ((), ("--job", "a")):
        inside = node.check("verify", *subject, code=0, user="alice", cgroup=cgroup)
        assert (inside["checked_by"], inside["can_open"]) == ("probe", ["/dev/nvidia2"])
    job = sleeper(node, cgroup=cgroup)
    for subject in (("--pid", job.pid), ("--job", "a")):
        outside = node.check("verify", *subject, code=0, user="alice")
        assert (outside["checked_by"], outside["can_open"]) == ("maps", ["/dev/nvidia2"])
    assert node.check("verify", code=0, user="alice")["can_open"] == []
    assert "no lease named 'a'" in one_line(node.gpufence("verify", "--job", "a", user="bob"), 3)

    node.call(programs.attach_denial, cgroup, 2, programs.EXCLUSIVE)
    assert node.check("verify", user="alice", cgroup=cgroup)["kinds"] == ["leased-but-denied"]
    node.stop_daemon()
    assert node.check("verify", code=3, user="alice", cgroup=cgroup)["can_open"] == []
