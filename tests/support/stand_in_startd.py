"""For moments that a real startd does not give on demand, with root's shells for the daemons."""

import json

from .node import WRAPPER

SLOT = {"Name": "slot1_1@node", "State": "Claimed", "JobId": "7.0", "AssignedGPUs": "CUDA0"}
JOB_START = ("sh", "-c", "echo >/run/start; cat /run/output")
# A real starter's child runs no other program before the wrapper, and the daemon would take one
# for a job without a wrapper. So setpriv goes by the starter's name.
SET_USER = "/run/condor/setpriv/condor_starter"
EXEC_WRAPPER = f"export _CONDOR_AssignedGPUs=CUDA0; exec {SET_USER} --reuid alice {WRAPPER}"


def stand_in_startd(node, script, starter_script):
    node.write("/run/condor/bin/condor_config_val", "#!/bin/sh\necho /run/address\n", 0o755)
    node.write("/run/address", "<127.0.0.1:9618>\n")
    node.write("/run/starter.sh", starter_script)
    for name in ("condor_startd", "condor_starter"):
        node.output("install", "-D", "/bin/sh", f"/run/condor/sbin/{name}")
    node.output("install", "-D", "/usr/bin/setpriv", SET_USER)
    return node.start("/run/condor/sbin/condor_startd", "-c", script)


def answer_as_startd(node, script):
    # Renamed into place, because the daemon may be running the old one.
    node.write("/run/condor/bin/new", f"#!/bin/sh\n{script}\n", 0o755)
    node.sh("mv /run/condor/bin/new /run/condor/bin/condor_status")


def one_slot_startd(node):
    """Each JOB_START then runs a job of alice's on GPU 0, and prints its CUDA_VISIBLE_DEVICES."""
    cgroup = node.cgroup("/htcondor/condor_execute_slot1_1@node")
    starter = f"""
        (echo 0 >/sys/fs/cgroup{cgroup}/cgroup.procs
         {EXEC_WRAPPER} /usr/bin/printenv CUDA_VISIBLE_DEVICES); exit
    """
    loop = """
        while read -r _ <&3; do
            /run/condor/sbin/condor_starter /run/starter.sh -a slot1_1 >/run/output 2>&1
        done 3<>/run/start
    """
    node.output("mkfifo", "/run/start", "/run/output")
    stand_in_startd(node, loop, starter)
    answer_as_startd(node, f"echo '{json.dumps([SLOT])}'")
