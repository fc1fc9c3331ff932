"""The admin's last word outlives a reboot and a failed start. tests/vm has real reboots."""

import json
import signal
from dataclasses import replace

import pytest

from gpufence.sim import machines
from support import hardware
from support.node import ALL, GPUFENCE, PROBE, WRAPPER, Node, one_line, opened, until

TYPO = 'exempt_user = ["root"]\n'
DAMAGE = "echo '{' >/var/lib/gpufence/quarantines.json"
OFF = 'mode = "off"'


def reboot(node):
    """What a reboot does to gpufence: the kernel's objects and /run go."""
    if node.daemon and node.daemon.running:
        node.stop_daemon()
    node.sh("rm -rf /run/gpufence /sys/fs/bpf/gpufence")
    until(lambda: node.opens() == ALL, "the guard to go")


def mode_for_hooks(node):
    """As the wrapper reads it for a user, which must be what the Python hooks read."""
    cron = node.start(WRAPPER, "--startd-cron", user="alice")
    ad = cron.await_output("- update").stdout
    cron.signal(signal.SIGKILL)
    mode = ad.partition('GpufenceMode = "')[2].partition('"')[0]
    assert ("GpufenceReady = true" in ad) == (mode != "enforce")
    assert f'gpufence_mode{{mode="{mode}"}} 1' in node.output(GPUFENCE, "metrics")
    return mode


def fails_to_start(node):
    result = node.gpufence("daemon")
    assert result.returncode == 1 and "damaged" in result.stderr, result


def test_case_56_a_typo_and_a_reboot_leave_the_last_good_settings(node):
    node.reload('exempt_users = ["root", "bob"]')
    node.configure(TYPO)
    reboot(node)
    assert mode_for_hooks(node) == "enforce"
    said = node.start_daemon().peek().stderr
    assert "unknown key 'exempt_user'" in said and "last good settings" in said
    assert (node.opens(), node.opens(user="bob")) == (set(), ALL)
    assert node.opens(cgroup=node.grant("a", "0")) == {2}
    assert "last good settings" in node.gpufence("status").stdout
    assert "gpufence_bad_configuration 1" in node.output(GPUFENCE, "metrics")
    assert "bad-configuration" in node.check("doctor")["kinds"]
    node.reload("")
    assert node.opens(user="bob") == set() and node.status()["warnings"] == []


@pytest.mark.parametrize(("before", "named"), [("enforce", "audit"), ("audit", "enforce")])
def test_beside_a_typo_the_last_good_mode_counts_and_no_job_is_refused_meanwhile(
    bare, before, named
):
    bare.configure(f'mode = "{before}"')
    bare.start_daemon()
    bare.configure(f'mode = "{named}"\n{TYPO}')
    reboot(bare)
    assert mode_for_hooks(bare) == "audit"
    bare.start_daemon()
    assert bare.status()["mode"] == before and (bare.opens() == ALL) == (before == "audit")


def test_an_enforcing_node_is_closed_although_its_daemon_cannot_start(node):
    service = node.cgroup("/system.slice/monitor.service")
    node.reload(f'exempt_users = ["root", "bob"]\nexempt_cgroups = ["{service}"]')
    node.sh(DAMAGE)
    reboot(node)
    for _ in range(2):
        fails_to_start(node)
        assert (node.opens(), node.opens(user="bob"), node.opens(cgroup=service)) == (
            (set(), ALL, ALL)
        )
    assert "the guard is armed" in node.gpufence("status").stderr

    node.sh("rm /var/lib/gpufence/quarantines.json")
    node.start_daemon()
    job = node.grant("a", "0")
    node.stop_daemon()
    node.sh(DAMAGE)
    fails_to_start(node)
    assert (node.opens(), node.opens(cgroup=job)) == (set(), {2})


@pytest.mark.parametrize("before", [None, "audit", "off"])
def test_a_start_that_fails_begins_no_enforcement(bare, before):
    """Running jobs have no lease, and would lose their GPUs."""
    if before:
        bare.configure(f'mode = "{before}"')
        bare.start_daemon(says="armed on" if before == "audit" else "no guard")
        bare.stop_daemon()
    bare.configure("")
    bare.sh(DAMAGE)
    fails_to_start(bare)
    assert bare.opens() == ALL and (not before or mode_for_hooks(bare) == before)


@pytest.mark.parametrize("lost", ["", "settings.json"])
def test_a_faulty_file_does_not_open_an_enforcing_node_whose_start_fails(node, lost):
    node.configure(f'mode = "audit"\n{TYPO}' if not lost else TYPO)
    node.sh(f"{DAMAGE}; rm -f /var/lib/gpufence/{lost or 'nothing'}")
    reboot(node)
    assert node.gpufence("daemon").returncode == 1
    assert (node.opens(), node.opens(user=None), mode_for_hooks(node)) == (set(), ALL, "enforce")


def test_a_start_that_fails_still_ends_enforcement(node):
    job = node.grant("a", "0")
    node.stop_daemon()
    node.configure('mode = "audit"')
    node.sh(DAMAGE)
    fails_to_start(node)
    assert (mode_for_hooks(node), node.opens(), node.opens(cgroup=job)) == ("audit", ALL, {2})


@pytest.mark.parametrize("permissions", ["644", "600"])
def test_case_57_a_fresh_node_in_audit_mode_needs_no_daemon(bare, permissions):
    def run_job():
        environment = {"_CONDOR_AssignedGPUs": "CUDA0", "CUDA_VISIBLE_DEVICES": "3"}
        script = f"{PROBE}; echo $CUDA_VISIBLE_DEVICES"
        return bare.output(WRAPPER, "/bin/sh", "-c", script, user="alice", env=environment)

    bare.configure("\ufeff# mode = 'enforce'\r\n  mode='audit' # for now\r\n")
    bare.sh(f"chmod {permissions} /etc/gpufence/gpufence.toml")
    assert run_job() == "opened: 0 1 2 3\n3\n"
    bare.start_daemon()
    reboot(bare)
    assert run_job() == "opened: 0 1 2 3\n3\n" and mode_for_hooks(bare) == "audit"


def test_case_58_a_failed_start_does_not_undo_disarm(node):
    node.output(GPUFENCE, "disarm")
    node.stop_daemon()
    node.sh(DAMAGE)
    for disturb in (lambda _: None, reboot):
        disturb(node)
        assert mode_for_hooks(node) == "disarmed"
        fails_to_start(node)
        assert (mode_for_hooks(node), node.opens()) == ("disarmed", ALL)
    node.sh("rm /var/lib/gpufence/quarantines.json")
    node.start_daemon()
    assert node.opens() == set()


def test_off_keeps_fenced_jobs_on_their_gpus_and_then_leaves_no_guard(node):
    fenced = node.grant("fenced", "1")
    job = node.start("sleep", "600", user="alice", cgroup=fenced)
    node.reload(OFF)
    later = node.grant("later", "2")
    for disturb in (lambda: None, lambda: (node.stop_daemon(), node.start_daemon())):
        disturb()
        assert [node.opens(cgroup=each) for each in (fenced, later, None)] == [{3}, ALL, ALL]
        assert node.status()["warnings"] == [
            "off: the guard stays only until these jobs end: fenced"
        ]

    node.release("fenced")
    until(lambda: not node.exists("/sys/fs/bpf/gpufence"), "the guard to go")
    assert job.running and node.opens(cgroup=fenced) == ALL and mode_for_hooks(node) == "off"
    assert not node.status()["armed"] and node.check("doctor", code=0)["found"]["off"]

    node.reload("")
    assert (node.opens(), node.opens(cgroup=later), mode_for_hooks(node)) == (set(), ALL, "enforce")


def test_off_needs_no_daemon(node):
    fenced = node.grant("fenced", "1")
    job = node.start("sleep", "600", user="alice", cgroup=fenced)
    node.stop_daemon()
    assert "does not answer" in one_line(node.gpufence("reload"))
    node.configure(OFF)
    assert "the guard stays for the fenced jobs" in node.gpufence("reload").stderr
    assert (node.opens(cgroup=fenced), node.opens(), mode_for_hooks(node)) == ({3}, ALL, "off")

    job.signal(signal.SIGKILL), job.wait()
    assert node.gpufence("reload").stderr == "" and not node.exists("/sys/fs/bpf/gpufence")
    reboot(node)
    assert mode_for_hooks(node) == "off" and node.check("doctor", code=0)["mode"] == "off"
    assert "the mode is off" in one_line(node.gpufence("status"))


def test_a_reload_without_a_daemon_goes_by_that_daemons_file(bare):
    bare.configure(OFF)
    bare.write("/run/own.toml", "")
    bare.daemon = bare.start(GPUFENCE, "daemon", "--config=/run/own.toml")
    bare.daemon.await_output("armed on")
    bare.stop_daemon()
    assert bare.gpufence("reload").returncode == 1 and bare.opens() == set()
    bare.write("/run/own.toml", 'mode = "audit"')
    for _ in range(2):
        assert json.loads(bare.output(GPUFENCE, "reload", "--json"))["file"] == "/run/own.toml"
    assert bare.opens() == ALL


def test_files_that_appear_while_the_daemon_is_down_are_closed_by_udevs_command():
    def open_files():
        return hardware.open_files(node, "/dev/dri/render* /dev/nvidia-caps/*")

    with Node("mig:1") as node:
        late = machines.mig(1)
        hardware.change(node, replace(late, nvidia=()))
        node.start_daemon()
        job = node.grant("a", "none")
        node.stop_daemon()
        hardware.change(node, late)
        assert len(open_files()) == 15
        node.start(
            "flock", "/run/gpufence/daemon.pid", "sh", "-c", "echo held; sleep 1"
        ).await_output("held")
        node.output(GPUFENCE, "refence")
        assert open_files() == set() == node.opens(cgroup=job)
        assert "foreign-guard" not in node.check("verify")["found"]
        assert opened(node.output(PROBE, "/dev/dri/renderD128")) == [{128}]
