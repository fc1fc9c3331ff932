"""The child that freezes new jobs' cgroups, run by itself."""

import json
import os
import subprocess
import tempfile

from gpufence.node import python
from gpufence.node.pauser import Orders
from support.node import until

PARENT = "/sys/fs/cgroup/jobs"


def test_it_thaws_and_ends_quietly_when_the_daemon_dies_as_a_job_starts(node):
    node.cgroup("/jobs")
    assert node.call(make_a_cgroup_with_no_listener) == (0, "")
    assert set(node.sh(f"cat {PARENT}/*/cgroup.freeze").split()) == {"0"}
    assert "frozen-" not in node.sh("ls /run/gpufence")


def make_a_cgroup_with_no_listener():
    listener, output = os.pipe()
    os.close(listener)
    pipes = {"stdin": subprocess.PIPE, "stdout": output, "stderr": subprocess.PIPE}
    with subprocess.Popen(python.command("gpufence.node.pauser"), text=True, **pipes) as child:
        print(json.dumps(Orders(["/jobs"], seconds=600, always=True)), file=child.stdin, flush=True)

        def has_ended():
            """It takes several tries, since a cgroup that is older than the orders is not new."""
            if child.poll() is None:
                tempfile.mkdtemp(dir=PARENT)
            return child.returncode is not None

        until(has_ended, "its exit", pause=0.2)
        return child.returncode, child.stderr.read()
