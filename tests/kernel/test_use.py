"""What the trail says of holding, and the views of a large node."""

import json
import re
import time

import pytest

from support.node import GPUFENCE, Node, until


def report(node, *options):
    rows = json.loads(node.output(GPUFENCE, "report", "--json", *options))["rows"]
    return {next(iter(row.values())).rpartition(":")[2]: row for row in rows}


@pytest.mark.parametrize("mode", ["enforce", "audit"])
def test_the_share_that_a_job_holds_and_who_else_does(bare, mode):
    bare.configure(f'mode = "{mode}"')
    bare.start_daemon()
    monitor = bare.hold("/dev/nvidia3", user=None, cgroup=bare.cgroup("/system.slice/m.service"))
    bare.hold("/dev/nvidia2", cgroup=bare.grant("a", "0,1"))
    until(lambda: report(bare, "--by=job")["a"]["held_share"], "a sample", pause=1)
    held, idle = (row["held_share"] for row in report(bare, "--by=gpu").values())
    assert held > 0.5 and idle == 0

    [found] = (each for each in bare.log("--job=a") if each["event"] == "exempt")
    assert (found["holder_pid"], found["gpus"][0]["index"]) == (monitor.pid, 1)
    use = next(each for each in bare.log("--job=a") if each["event"] == "use")
    assert use["also_held_by"] == [f"pid {monitor.pid} (sleep)"]
    assert use["node"] == bare.status()["node"] == bare.output("hostname").strip()


def test_sampling_goes_on_after_a_switch_to_audit_mode(node):
    time.sleep(6)  # for a tick under enforcement
    node.reload('mode = "audit"')
    node.hold("/dev/nvidia2", cgroup=node.grant("a", "0"))
    until(lambda: report(node, "--by=job")["a"]["held_share"], "a sample", pause=1)


def test_rotation_keeps_a_quarantine_and_no_lease_that_has_ended(bare):
    bare.configure("log_megabytes = 1")
    bare.start_daemon()
    bare.ask("quarantine", gpu="3", reason="Xid 79")
    name = "a" * 60  # so that fewer leases fill the trail
    while "quarantine" in {each["event"] for each in bare.log()}:
        for _ in range(50):
            bare.grant(name, "0,1,2")
            bare.release(name)
    now = json.loads(bare.output(GPUFENCE, "log", "--json", "--at=now"))
    assert now["leases"] == [] and "Xid 79" in now["quarantines"][0]["message"]
    assert report(bare, "--by=gpu")["3"]["quarantine_hours"] > 0


def test_audit_mode_shows_no_fault(bare):
    bare.configure('mode = "audit"')
    bare.start_daemon()
    bare.hold("/dev/nvidia3", cgroup=bare.grant("a", "0"))
    assert re.search(r"^a root +opens +could +could", bare.output(GPUFENCE, "verify"), re.M)


def on_a_terminal(node, *words):
    command = " ".join((GPUFENCE, *words))
    shown = node.run("script", "-qec", command, "/dev/null", env={"COLUMNS": "80", "TERM": "dumb"})
    return shown.stdout.splitlines()


@pytest.mark.parametrize("kind", ["shuffled", "mig"])
def test_a_full_node_fits_a_screen_with_its_verdict_first(kind):
    with Node(kind) as node:
        node.start_daemon()
        gpus = [each for each in node.status()["gpus"] if bool(each["mig"]) == (kind == "mig")]
        assert len(gpus) == (56 if kind == "mig" else 8)
        for number, gpu in enumerate(gpus):
            cgroup = node.grant(f"12345.{number}", gpu["id"])
        node.start("sleep", "600", user="alice", cgroup=cgroup)
        node.opens(cgroup=cgroup)
        node.output(GPUFENCE, "quarantine", "7", "--reason=Xid 79")

        verify, status = (on_a_terminal(node, each) for each in ("verify", "status"))
        assert verify[0] == "The kernel agrees with the leases."
        assert status[0].startswith("Mode: enforce. The guard is armed.")
        assert sum("at 0000:47:00.0 is quarantined" in line for line in status) == 1
        log = on_a_terminal(node, "log", "--job", f"12345.{number}")
        for lines in (verify, status, log):
            assert len(lines) <= 24 and max(map(len, lines)) <= 80, "\n".join(lines)
        assert not re.search(r"\d denial ", "\n".join(log)) and "--details" in log[-1]

        assert " denial " in node.output(GPUFENCE, "log", "--details")
        for command in ("verify", "status"):
            assert f"12345.{number} " in node.output(GPUFENCE, command, "--details")
