"""A scheduler is one folder, and no other file changes for it."""

import pytest

from gpufence import schedulers
from support.node import ALL, GPUFENCE, TESTS, one_line

pytestmark = pytest.mark.cold


def submit(node, job_id, gpus):
    node.write(f"/run/toy/{job_id}", gpus)
    cgroup = node.cgroup(f"/toy/{job_id}")
    return cgroup, node.start("sleep", "600", user="alice", cgroup=cgroup)


def test_from_adoption_and_grant_to_verify_and_doctor(bare):
    node, [folder] = bare, schedulers.__path__
    one_line(node.gpufence("integrate", "toy"), 2)
    node.overlay(folder)
    node.output("cp", "-r", TESTS / "toy", folder)

    early, _ = submit(node, "1", "0")
    node.start_daemon()
    assert node.leases()["1"]["enforced"] is False and node.opens(cgroup=early) == ALL

    first, process = submit(node, "2", "1,2")
    assert node.opens(cgroup=first) == set()
    assert node.ask("toy-begin", job_id="2")["lease"] == "2" and node.opens(cgroup=first) == {3, 0}
    assert "The kernel agrees with the leases, and with Toy." in node.output(GPUFENCE, "verify")
    node.write("/run/toy/2", "1")
    assert "Toy gives job 2" in node.check("verify")["found"]["scheduler-disagrees"]["message"]

    node.sh("rm /run/toy/2")
    second, _ = submit(node, "3", "2")
    node.ask("toy-begin", job_id="3")
    assert not process.running and (node.opens(cgroup=first), node.opens(cgroup=second)) == (
        set(),
        {0},
    )

    diagnosis = node.check("doctor")
    assert diagnosis["seen"]["Toy"] == "running" and diagnosis["kinds"] == ["no-hook"]
    node.sh(diagnosis["found"]["no-hook"]["fix"])
    assert node.check("doctor")["kinds"] == []
