"""A node's life with the deb, under real systemd and Slurm."""

import json
import os
import subprocess
from dataclasses import replace

import pytest

from gpufence.sim import machines
from support import hardware, programs
from support.booted import BootedGuest
from support.guest import eventually
from support.node import ALL, PROBE, opened
from support.packages import HOOKS, PACKAGED, built

SLURM_CONF = """
ClusterName=lab
SlurmctldHost=lab(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MessageTimeout=60
BatchStartTimeout=120
ReturnToService=2
GresTypes=gpu
NodeName=lab NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""
# It tries every GPU, again and again, and then prints each outcome that it has had.
PROBER = """#!/usr/bin/python3 -IS
import os, time
def opens(minor):
    try:
        os.close(os.open(f"/dev/nvidia{minor}", os.O_RDWR | os.O_NOCTTY))
    except PermissionError:
        return False
    return True
print("began", flush=True)
seen, rounds = set(), 0
while not os.path.exists("/run/stop"):
    seen.add(" ".join(str(minor) for minor in range(4) if opens(minor)))
    rounds += 1
    time.sleep(0.02)
print(*(f"opened: {each}" for each in seen), f"rounds {rounds}", sep="\\n")
"""
FIRST_LOGIN = f"""
[Unit]
After=systemd-user-sessions.service
[Service]
Type=oneshot
User=alice
ExecStart={PROBE}
StandardOutput=file:/run/first-login
[Install]
WantedBy=multi-user.target
"""
NEVER = "[Unit]\nConditionPathExists=/never\n"
FILES = {
    "/srv/prober": PROBER,
    # Under emulation it is slow, and the stand-ins need none of it.
    "/etc/systemd/system/systemd-udev-trigger.service.d/no.conf": NEVER,
    "/etc/slurm/slurm.conf": SLURM_CONF,
    "/etc/slurm/gres.conf": "Name=gpu File=/dev/nvidia[0-3]\n",
}


def with_another_program(deb, folder):
    """The next release, whose guard begins with one more instruction."""
    tree = folder / "tree"
    subprocess.run(["dpkg-deb", "--raw-extract", deb, tree], check=True)
    first = "        *_allow_unless_fenced(policy.fenced),\n"
    for path, old, new in (
        (
            "usr/lib/gpufence/python/gpufence_bpf/program.py",
            first,
            f"        move(R0, 0),\n{first}",
        ),
        ("DEBIAN/control", "\nArchitecture", ".1\nArchitecture"),
    ):
        text = (tree / path).read_text()
        assert old in text
        (tree / path).write_text(text.replace(old, new))
    subprocess.run(["dpkg-deb", "-Znone", "--build", tree, folder / "next.deb"], check=True)
    return folder / "next.deb"


def status(guest):
    return json.loads(guest.output(PACKAGED, "status", "--json"))


def job_opens(guest):
    return opened(guest.output("srun", "--chdir=/", "--gres=gpu:1", PROBE, user="alice"))


def install(guest):
    assert guest.opens() == ALL
    guest.start("dpkg", "--install", "/srv/first.deb").wait(600).check_returncode()
    assert (guest.unit("gpufence", "ActiveState"), guest.unit("gpufence", "UnitFileState")) == (
        ("inactive", "disabled")
    )
    assert guest.opens() == ALL and not guest.exists("/run/gpufence")

    guest.sh(f"{PACKAGED} integrate slurm >/run/lines; cat /run/lines >>/etc/slurm/slurm.conf")
    assert f"Prolog={HOOKS}/" in guest.read("/run/lines")
    guest.output("systemctl", "restart", "slurmctld", "slurmd")
    assert job_opens(guest) == [ALL]  # the package's audit mode needs no daemon

    guest.output("systemctl", "enable", "--now", "gpufence")
    assert (status(guest)["mode"], guest.opens()) == ("audit", ALL)


def reboot_with_no_daemon(guest):
    """Case 57. The daemon is so late that it never comes."""
    guest.output("systemctl", "disable", "--no-reload", "gpufence")
    guest.reboot()
    assert not guest.exists("/run/gpufence") and job_opens(guest) == [ALL]
    eventually(lambda: guest.output("sinfo", "-ho", "%T") == "idle\n", "an idle node")
    guest.output("systemctl", "enable", "--now", "gpufence")


def enforce(guest):
    guest.sh("""sed -i 's/^mode = "audit"/mode = "enforce"/' /etc/gpufence/gpufence.toml""")
    guest.output("systemctl", "reload", "gpufence")
    assert guest.opens() == set()


def disturb(guest):
    """Case 8 is among these."""
    job = guest.start("srun", "--chdir=/", "--gres=gpu:2", "/srv/prober", user="alice")
    login = guest.start("/srv/prober", user="bob")
    job.await_output("began"), login.await_output("began")
    leases, (tag, grants) = status(guest)["leases"], guest.call(programs.guard_identity)

    guest.output("systemctl", "restart", "gpufence")
    guest.output("systemctl", "daemon-reload")
    guest.call(os.kill, int(guest.unit("gpufence", "MainPID")), 9)
    eventually(lambda: guest.unit("gpufence", "NRestarts") == "1", "a restart")
    eventually(lambda: guest.unit("gpufence", "ActiveState") == "active", "the new daemon")
    assert guest.call(programs.guard_identity) == (tag, grants)
    guest.start("dpkg", "--install", "/srv/next.deb").wait(600).check_returncode()
    new_tag, new_grants = guest.call(programs.guard_identity)
    assert new_tag != tag and new_grants == grants and status(guest)["leases"] == leases

    beat = guest.unit("gpufence", "WatchdogTimestampMonotonic")
    assert guest.output(PACKAGED, "doctor")
    eventually(lambda: guest.unit("gpufence", "WatchdogTimestampMonotonic") != beat, "a heartbeat")
    guest.write("/run/stop", "")
    for prober, minors in ((job, {0, 1}), (login, set())):
        output = prober.wait().stdout
        assert opened(output) == [minors] and int(output.split()[-1]) > 100
    assert "alice" in guest.output("journalctl", "--output=cat", "GPUFENCE_EVENT=lease")

    guest.sh("mkdir -p /var/lib/prometheus/node-exporter; systemctl start gpufence-metrics")
    assert "gpufence_guard_armed 1" in guest.read("/var/lib/prometheus/node-exporter/gpufence.prom")


def load_a_driver_with_no_daemon(guest):
    """Real udev runs the rule, for a module that this kernel has."""
    rules = guest.read("/usr/lib/udev/rules.d/60-gpufence.rules")
    guest.write("/run/udev/rules.d/60-gpufence.rules", rules.replace("amdgpu", "overlay"))
    late = machines.plain(4)
    hardware.change(guest, replace(late, nvidia=late.nvidia[:3]), uevent=None)
    status(guest)
    guest.output("systemctl", "stop", "gpufence")
    hardware.change(guest, late, uevent=None)
    assert guest.opens("/dev/dri/renderD131") == {131}
    guest.sh("udevadm control --reload; udevadm trigger --settle --action=add /sys/module/overlay")
    assert guest.opens("/dev/dri/renderD131") == set()


def reboot_with_a_typo(guest):
    """Case 56."""
    guest.sh("echo 'exempt_user = []' >>/etc/gpufence/gpufence.toml")
    guest.write("/etc/systemd/system/first-login.service", FIRST_LOGIN)
    guest.output("systemctl", "enable", "--no-reload", "first-login")
    guest.reboot()
    assert opened(guest.read("/run/first-login")) == [set()]
    armed = int(guest.unit("gpufence", "ActiveEnterTimestampMonotonic"))
    for later in ("systemd-user-sessions", "slurmd"):
        assert 0 < armed <= int(guest.unit(later, "ExecMainStartTimestampMonotonic"))
    assert job_opens(guest) == [{0}] and "last good settings" in status(guest)["warnings"][0]


def remove(guest):
    guest.start("dpkg", "--remove", "gpufence").wait(600).check_returncode()
    assert guest.opens() == ALL and not guest.exists("/usr/lib/gpufence")
    assert guest.unit("gpufence", "ActiveState") == "inactive" and job_opens(guest) == [ALL]
    eventually(lambda: guest.output("sinfo", "-ho", "%T") == "idle\n", "an idle node")


STEPS = (
    *(install, reboot_with_no_daemon, enforce, disturb),
    *(load_a_driver_with_no_daemon, reboot_with_a_typo, remove),
)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_from_installation_to_removal(tmp_path):
    deb = built("*.deb")
    files = {"/srv/first.deb": deb, "/srv/next.deb": with_another_program(deb, tmp_path)}
    with BootedGuest(files | FILES) as guest:
        try:
            for step in STEPS:
                step(guest)
        except Exception:
            print(guest.run("journalctl", "--lines=60").stdout)
            raise
