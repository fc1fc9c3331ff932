"""An index is nvidia-smi's, and each name that `status` prints is accepted back."""

import json
import re
from dataclasses import replace

import pytest

from gpufence import client, protocol
from gpufence.sim import machines
from support.hardware import change, seen_by_nvml
from support.node import GPUFENCE, MINORS, UUIDS, Node, one_line, until

PLAIN = machines.plain(4)
FIRST_IS_DEAD = replace(
    PLAIN, nvidia=(replace(PLAIN.nvidia[0], has_started=False), *PLAIN.nvidia[1:])
)


def test_case_40_a_gpu_that_failed_to_start_has_no_index_and_no_lease(bare):
    change(bare, FIRST_IS_DEAD)
    assert seen_by_nvml(bare) == UUIDS[1:]
    bare.start_daemon()
    assert bare.opens(cgroup=bare.grant("a", "0")) == {MINORS[1]}
    assert [gpu["index"] for gpu in bare.status()["gpus"]] == [None, 0, 1, 2]
    for name, why in (("3", "unknown GPU"), ("nvidia2", "NVML does not list it")):
        assert why in one_line(bare.gpufence("run", "--gpus", name, "true"), 125)
    for command in ("verify", "doctor"):
        assert "0000:40:00.0" in bare.check(command, code=1)["found"]["dead-gpu"]["message"]

    change(bare, PLAIN)
    until(lambda: [gpu["index"] for gpu in bare.status()["gpus"]] == [0, 1, 2, 3], "its return")
    assert bare.opens(cgroup="/jobs/a") == {MINORS[1]}


def test_case_40_without_nvml_no_later_index_is_guessed(bare):
    change(bare, FIRST_IS_DEAD)
    bare.sh("rm /dev/.sim/state")
    bare.start_daemon()
    assert "cannot tell which GPU" in one_line(bare.gpufence("run", "--gpus", "1", "true"), 125)
    assert bare.opens(cgroup=bare.grant("a", UUIDS[2])) == {MINORS[2]}


@pytest.mark.parametrize("kind", ["amd", "mig:2", "lost"])
def test_case_41_each_name_in_status_is_accepted_back(kind):
    with Node(kind) as node:
        node.start_daemon()
        until(lambda: all(g["uuid"] for g in node.status()["gpus"] if g["mig"]), "NVML")
        gpus = node.status()["gpus"]
        instances = [gpu for gpu in gpus if gpu["mig"]]
        for gpu in (each for each in gpus if each not in instances[1:-1]):  # each asks NVML
            names = {gpu["id"], gpu["uuid"], gpu["device"], gpu["device"].rpartition("/")[2]}
            for name in filter(None, names):
                node.call(client.ask, protocol.QuarantineGpu(name, "test"))
                now = node.call(client.ask, protocol.Status())["gpus"]
                found = [
                    g["id"] for g in now if g["quarantines"] and bool(g["mig"]) == bool(gpu["mig"])
                ]
                assert found == [gpu["id"]], name
                node.call(client.ask, protocol.ResumeGpu(name))

        narrow = node.output(GPUFENCE, "status", env={"COLUMNS": "80"})
        for name in {*re.findall(r"GPU-\S+", narrow), *(gpu["pci_address"] for gpu in gpus)}:
            assert json.loads(node.output(GPUFENCE, "resume", "--json", name))["gpu"]
