"""A lease on a MIG instance opens its parent and its own capabilities, and no more."""

import json
from dataclasses import replace

import pytest

from gpufence.sim import machines
from gpufence.sim.machines import Instance
from support.faults import Unkillable
from support.hardware import capabilities, change, open_files, seen_by_nvml
from support.node import GPUFENCE, Node, one_line, until

MACHINE = machines.mig(2)
FIRST, SECOND = MACHINE.nvidia
A, B, C = (each.uuid for each in FIRST.instances[:3])
EVERYTHING = "/dev/nvidia[0-9] /dev/nvidia-caps/* /dev/dri/renderD*"
assert (FIRST.minor, SECOND.minor) == (1, 0)


@pytest.fixture
def node():
    with Node("mig:2") as node:
        assert len(open_files(node, EVERYTHING)) == 2 + 28 + 2
        node.start_daemon()
        yield node


def own_files(node, gi, ci=0):
    return {f"nvidia{FIRST.minor}", *capabilities(node, FIRST.minor, gi, ci)}


def hold(node, gi, cgroup, ci=0):
    opens = (
        f"exec {fd}<>/dev/nvidia-caps/{name}"
        for fd, name in enumerate(capabilities(node, FIRST.minor, gi, ci), 7)
    )
    return node.hold(f"/dev/nvidia{FIRST.minor}", before="\n".join(opens), cgroup=cgroup)


def states(node):
    return {gpu["id"]: gpu["state"] for gpu in node.status()["gpus"]}


def with_instances(*instances):
    return replace(MACHINE, nvidia=(replace(FIRST, instances=instances), SECOND))


def test_case_20_each_instance_goes_to_its_own_job_by_either_id(node):
    a, b = node.grant("a", A.lower()), node.grant("b", f"MIG-{FIRST.uuid}/1/0")
    assert open_files(node, EVERYTHING, cgroup=a) == own_files(node, 0)
    assert open_files(node, EVERYTHING, cgroup=b) == own_files(node, 1)
    assert open_files(node, EVERYTHING) == set()
    assert seen_by_nvml(node, cgroup=b) == [FIRST.uuid, B] and seen_by_nvml(node) == []
    assert node.output(GPUFENCE, "run", "--gpus", C, "printenv", "CUDA_VISIBLE_DEVICES") == f"{C}\n"

    holder = hold(node, 0, a)
    report = json.loads(node.output(GPUFENCE, "verify", "--pid", holder.pid, "--json"))
    assert {path.rpartition("/")[2] for path in report["can_open_files"]} == own_files(node, 0)
    assert node.gpufence("verify").returncode == 0


def test_the_ready_made_node_leases_all_56_instances():
    with Node("mig") as node:
        node.start_daemon()
        uuids = [each.uuid for gpu in machines.mig().nvidia for each in gpu.instances]
        cgroup = node.grant("all", ",".join(uuids))
        assert [each for each in seen_by_nvml(node, cgroup=cgroup) if "MIG" in each] == uuids
        assert len(uuids) == 56


def test_a_whole_gpu_and_its_instances_exclude_each_other(node):
    node.grant("a", A)
    assert "job a (root) still owns it" in one_line(
        node.gpufence("run", "--gpus", "0", "true"), 125
    )
    whole = node.grant("whole", "1")
    refused = node.gpufence("run", "--gpus", SECOND.instances[0].uuid, "true")
    assert "job whole (root) still owns it" in one_line(refused, 125)
    assert len(open_files(node, EVERYTHING, cgroup=whole)) == 1 + 14 + 1


def test_teardown_and_quarantine_of_one_leave_its_neighbours_alone(node):
    a, b = node.grant("a", A), node.grant("b", B)
    victim, neighbour = hold(node, 0, a), hold(node, 1, b)
    node.release("a")
    assert not victim.running and neighbour.running and states(node)[A] == "free"

    node.stop_daemon()
    node.configure("[handover]\nkill_seconds = 0")
    node.start_daemon()
    c = node.grant("c", C)
    gi, ci = (f"/dev/nvidia-caps/{name}" for name in capabilities(node, FIRST.minor, 2))
    stuck = Unkillable(node, c, f"{ci} 8<>{gi} 7<>/dev/nvidia{FIRST.minor}")
    assert "instance 2/0" in one_line(node.gpufence("release", "c"))
    assert [states(node)[each] for each in (A, B, C)] == ["free", "leased", "quarantined"]
    assert open_files(node, EVERYTHING, cgroup=node.grant("next", A)) == own_files(node, 0)
    stuck.let_go()
    until(lambda: "quarantined" not in states(node).values(), "the instance to return")
    assert neighbour.running


def test_what_a_whole_gpus_job_leaves_on_an_instance_quarantines_it_at_once(node):
    node.stop_daemon()
    node.configure("[handover]\nkill_seconds = 0")
    node.start_daemon()
    capability = capabilities(node, FIRST.minor, 0)[1]
    stuck = Unkillable(node, node.grant("whole", "0"), f"/dev/nvidia-caps/{capability}")
    one_line(node.gpufence("release", "whole"))
    assert "will not die" in one_line(node.gpufence("run", "--gpus", A, "true"), 125)
    node.grant("b", B)
    stuck.let_go()


def test_an_admins_quarantine_of_a_gpu_covers_its_instances(node):
    node.output(GPUFENCE, "quarantine", "0", "--reason", "fan")
    node.output(GPUFENCE, "quarantine", A, "--reason", "ECC")
    assert "quarantined: fan" in one_line(node.gpufence("run", "--gpus", B, "true"), 125)
    assert "ECC" in one_line(node.gpufence("resume", "0"))
    assert [states(node)[each] for each in (A, B)] == ["quarantined", "free"]


def test_compute_instances_of_one_gpu_instance_are_no_strangers_to_each_other(node):
    change(node, with_instances(Instance(0, 0, A), Instance(0, 1, B)), uevent=None)
    a, b = node.grant("a", A), node.grant("b", B)
    assert open_files(node, EVERYTHING, cgroup=b) == own_files(node, 0, 1)
    hold(node, 0, a)
    neighbour = hold(node, 0, b, ci=1)
    node.release("a")
    assert neighbour.running and [states(node)[each] for each in (A, B)] == ["free", "leased"]


def test_a_lease_stays_with_its_instance_over_a_reconfiguration(node):
    a, b = node.grant("a", A), node.grant("b", B)
    # A's UUID comes back under other ids, B is gone, and C takes A's old place.
    change(node, with_instances(Instance(0, 0, C), Instance(4, 0, A)), uevent=None)
    c = node.grant("c", C)
    assert open_files(node, EVERYTHING, cgroup=c) == own_files(node, 0)
    assert open_files(node, EVERYTHING, cgroup=a) == own_files(node, 4)
    assert open_files(node, EVERYTHING, cgroup=b) == set()
    assert any("job b (root) has lost" in each for each in node.status()["warnings"])


def test_a_lease_does_not_follow_its_instance_into_another_lease(node):
    a = node.grant("a", A)
    moved = with_instances(Instance(4, 0, A))
    change(node, replace(moved, nvidia=(replace(moved.nvidia[0], nvml_error=999), SECOND)))
    b = node.grant("b", "0/4/0")
    change(node, moved)
    until(lambda: A in states(node), "NVML to be asked again")
    assert open_files(node, EVERYTHING, cgroup=a) == set()
    assert open_files(node, EVERYTHING, cgroup=b) == own_files(node, 4)
    node.release("b")
    assert open_files(node, EVERYTHING, cgroup=a) == own_files(node, 4)


def test_a_failing_nvml_or_an_unreadable_table_takes_nothing_from_a_job(node):
    a = node.grant("a", A)
    own = own_files(node, 0)
    change(node, replace(MACHINE, nvidia=(replace(FIRST, nvml_error=999), SECOND)))
    assert "error 999" in one_line(node.gpufence("run", "--gpus", B, "true"), 125)
    assert states(node)[B] == "free"  # what was known is kept, though no new job rests on it
    node.grant("other", SECOND.instances[0].uuid)
    node.sh("rm /proc/driver/nvidia-caps/mig-minors")
    assert all(gpu["problem"] for gpu in node.status()["gpus"] if gpu["mig"])
    assert open_files(node, EVERYTHING, cgroup=a) == own


def test_a_reconfiguration_is_noticed_with_no_request_and_no_uevent(node):
    a = node.grant("a", A)
    change(node, with_instances(Instance(4, 0, A)), uevent=None)
    until(
        lambda: (
            open_files(node, "/dev/nvidia-caps/*", cgroup=a) == own_files(node, 4) - {"nvidia1"}
        ),
        "the move",
    )


def test_a_restart_with_a_lost_ledger_or_no_nvml_takes_no_instance_away(node):
    a = node.grant("a", A)
    node.stop_daemon()
    node.start_daemon(env={"LD_LIBRARY_PATH": ""})
    assert open_files(node, EVERYTHING, cgroup=a) == own_files(node, 0)
    assert "NVML does not start" in one_line(node.gpufence("run", "--gpus", B, "true"), 125)
    node.output(GPUFENCE, "run", "--gpus", f"MIG-{FIRST.uuid}/1/0", "true")

    node.stop_daemon()
    node.write("/run/gpufence/ledger.json", "{")
    node.start_daemon()
    assert open_files(node, EVERYTHING, cgroup=a) == own_files(node, 0)
    node.grant("b", B)
    assert "still owns it" in one_line(node.gpufence("run", "--gpus", A, "true"), 125)


def test_case_19_the_daemon_at_rest_holds_nothing_of_the_drivers(node):
    node.grant("a", A)
    held = "ls -l /proc/[0-9]*/fd/ 2>/dev/null | grep -E '/dev/(nvidia|dri)' || true"
    until(lambda: not node.sh(held), "NVML's child to end")
    assert "nvidia-ml" not in node.read(f"/proc/{node.daemon.pid}/maps")
    node.hold("/dev/nvidiactl")
    assert node.sh(held)
