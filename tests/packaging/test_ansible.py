"""The role that the deb ships, under real ansible-playbook, systemd and schedulers."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from support.node import ALL, PROBE, Process, opened
from support.packages import PACKAGED, built
from support.systemd_container import SystemdContainer

pytestmark = pytest.mark.slow

CONFIGURATION = "/etc/gpufence/gpufence.toml"
TEXTFILES = "/srv/text files"
SETTINGS = {"exempt_users": ["root", "condor"], "handover": {"grace_seconds": 7}}
ANSIBLE = {
    "PATH": "/usr/sbin:/usr/bin",
    "HOME": "/root",
    "LC_ALL": "C.UTF-8",
    "ANSIBLE_PIPELINING": "1",
    "ANSIBLE_PYTHON_INTERPRETER": "/usr/bin/python3",
    "ANSIBLE_ROLES_PATH": "/srv/unpacked/usr/share/gpufence/ansible/roles",
}
PLAY = {
    "hosts": "all",
    "serial": "{{ batch | default(0) }}",
    "gather_facts": False,
    "roles": ["gpufence"],
}
SLURM = {
    "/etc/slurm/gres.conf": "Name=gpu File=/dev/nvidia[0-3]\n",
    "/etc/slurm/slurm.conf": """
ClusterName=lab
SlurmctldHost=lab(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MessageTimeout=60
GresTypes=gpu
NodeName=lab NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
""",
}
HTCONDOR = {
    "/etc/condor/config.d/50-pool": """
DAEMON_LIST = MASTER COLLECTOR STARTD
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
ENABLE_KERNEL_TUNING = false
CONDOR_DEVELOPERS_COLLECTOR = NONE
DOCKER =
RUNBENCHMARKS = false
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_DAEMON = *
ALLOW_ADMINISTRATOR = *
""",
}


@dataclass
class Play:
    """What one run of the role did."""

    output: str

    @property
    def changed(self) -> list[str]:
        """The names of the tasks that changed something."""
        tasks = re.split(r"^TASK \[gpufence : (.*)\] \*+$", self.output, flags=re.M)[1:]
        pairs = zip(tasks[::2], tasks[1::2], strict=True)
        return [name for name, text in pairs if "\nchanged: " in text]


def play(node: SystemdContainer, *options: str, fails: bool = False, **variables: object) -> Play:
    usual = {
        "package_file": "/srv/gpufence.deb",
        "scheduler": "slurm",
        "settings": SETTINGS,
        "metrics_directory": TEXTFILES,
    }
    extra = json.dumps({f"gpufence_{name}": value for name, value in (usual | variables).items()})
    command = ["ansible-playbook", "-i", "lab,", "-c", "local", "-e", extra, "/srv/site.yml"]
    result = node.start(*command, *options, env=ANSIBLE).wait(300)
    assert result.returncode == (2 if fails else 0), result.stdout + result.stderr
    return Play(result.stdout + result.stderr)


@contextmanager
def fresh_system(image: str, files: dict[str, str]) -> Iterator[SystemdContainer]:
    playbook = json.dumps([PLAY])
    ours = {"/srv/gpufence.deb": built("*.deb"), "/srv/site.yml": playbook}
    with SystemdContainer(image, files | ours) as node:
        node.output("dpkg-deb", "--extract", "/srv/gpufence.deb", "/srv/unpacked")
        assert node.opens(user="bob") == ALL and not node.exists(PACKAGED)
        try:
            yield node
        except Exception:
            print(node.run("journalctl", "--lines=60").stdout)
            raise


def mode(node: SystemdContainer) -> str:
    return str(json.loads(node.output(PACKAGED, "status", "--json"))["mode"])


def check_the_units_of_metrics(node: SystemdContainer) -> None:
    """In their sandboxes, they must say what the commands say outside."""
    assert node.is_active("gpufence-metrics.timer") and node.is_active("gpufence-doctor.timer")
    node.output("systemctl", "start", "gpufence-metrics", "gpufence-doctor")
    assert "gpufence_ready 1.0" in node.read(f"{TEXTFILES}/gpufence.prom")
    written = node.read(f"{TEXTFILES}/gpufence-doctor.prom")
    assert written == node.output(PACKAGED, "metrics", "--doctor")
    assert "gpufence_doctor_unchecked 0.0" in written and "doctor_findings{" not in written


@pytest.mark.timeout(900)
def test_a_slurm_node_goes_to_audit_to_enforce_and_off_and_loses_no_job() -> None:
    with fresh_system("systemd", SLURM) as node:
        node.output("systemctl", "start", "munge", "slurmctld", "slurmd")
        node.until(lambda: node.run("sinfo", "-ho", "%T").stdout == "idle\n", "an idle node")

        def start_job(name: str) -> Process:
            script = f"{PROBE}; until [ -e /run/{name} ]; do sleep 0.2; done; {PROBE}"
            srun = ("srun", "--immediate=60", "--chdir=/", "--gres=gpu:1")
            job = node.start(*srun, "sh", "-c", script, user="alice")
            job.await_output("opened:")
            return job

        early = start_job("early")
        assert play(node, "--check").changed == ["Copy the package"]
        assert not node.exists(PACKAGED) and not node.exists("/var/cache/gpufence")

        node.sh("echo 'late ansible_python_interpreter=/missing' >/srv/late")
        half = play(node, "-i", "/srv/late", "-e", "batch=1", fails=True, metrics=False)
        assert "has not set up late" in half.output
        assert "gpufence" not in node.read("/etc/slurm/slurm.conf")

        assert "Reconfigure Slurm" in play(node, mode="audit").changed
        assert (mode(node), node.opens(user="bob")) == ("audit", ALL)
        assert "gpufence-slurm-prolog" in node.output("scontrol", "show", "config")
        assert node.output("systemctl", "is-enabled", "gpufence") == "enabled\n"
        daemon = node.output("systemctl", "show", "--property=MainPID", "gpufence")

        switch = "Write gpufence.toml, with mode enforce"
        assert play(node, "--check", mode="enforce", metrics=False).changed == [switch]
        assert 'mode = "audit"' in node.read(CONFIGURATION)
        assert play(node, mode="enforce", metrics=False).changed == [switch, "Reload"]
        assert node.opens(user="bob") == set()
        fenced = start_job("fenced")
        assert re.search(r"lab +: ok=\d+ +changed=0 ", play(node, mode="enforce").output)
        check_the_units_of_metrics(node)

        good = node.read(CONFIGURATION)
        assert '"grace_seconds": 7' in node.output(PACKAGED, "daemon", "--check")
        assert "exempt_user" in play(node, fails=True, settings={"exempt_user": []}).output
        assert node.read(CONFIGURATION) == good

        play(node, mode=False, scheduler="none", metrics=False)  # as YAML reads a bare off
        assert (mode(node), node.opens(user="bob")) == ("off", ALL)
        assert node.output("systemctl", "show", "--property=MainPID", "gpufence") == daemon
        node.sh("touch /run/early /run/fenced")
        for job, minors in ((early, ALL), (fenced, {1})):
            result = job.wait()
            assert (result.returncode, opened(result.stdout)) == (0, [minors, minors])

        node.output("dpkg", "--remove", "gpufence")
        assert not node.is_active("gpufence-doctor.timer")
        assert node.sh("find /etc/systemd/system -name 'gpufence*.timer'") == ""


@pytest.mark.timeout(900)
def test_an_htcondor_node_stays_in_audit_mode_while_doctor_has_a_finding() -> None:
    with fresh_system("containers", HTCONDOR) as node:
        node.sh("chown -R condor: /var/*/condor")  # the tests give that account a uid of their own
        node.output("systemctl", "start", "condor")
        wrapper = ("condor_config_val", "-startd", "USER_JOB_WRAPPER")
        node.until(lambda: "Not defined" in str(node.run(*wrapper)), "the startd")
        play(node, mode="off", scheduler="none", metrics=False)
        assert not node.is_active("gpufence")
        node.hold("/dev/nvidia0", user="bob", cgroup=node.cgroup("/system.slice/monitor.service"))

        node.sh(f"""echo 'exempt_users = ["telegraf"]' >{CONFIGURATION}""")
        variables = {"mode": "enforce", "scheduler": "htcondor", "metrics": False}
        assert "did not write: exempt_users" in play(node, fails=True, **variables).output
        run = play(node, fails=True, replace_settings=True, **variables)
        assert "telegraf" in node.sh(f"cat {CONFIGURATION}.*~")
        assert "loses-gpu" in run.output and "Reconfigure HTCondor" in run.changed
        assert (mode(node), node.opens(user="bob")) == ("audit", ALL)
        assert "gpufence-htcondor-wrapper" in node.output(*wrapper)
