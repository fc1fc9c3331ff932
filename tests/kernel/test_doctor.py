"""`doctor` names each fault that is planted, and its fix mends it."""

import json

import pytest

from support import programs
from support.faults import WITHOUT_BPF
from support.node import GPUFENCE, Node


def apply_setting(node, finding):
    node.reload(finding["fix"].partition("#")[0])


def test_a_sound_node_before_and_after_the_daemon_starts(bare):
    assert "no-daemon" in bare.check("doctor", code=0)["found"]
    assert not bare.exists("/sys/fs/bpf/gpufence") and not bare.exists("/run/gpufence")
    bare.start_daemon()
    bare.hold("/dev/nvidia2", cgroup=bare.grant("a", "0"))
    assert set(bare.check("doctor", code=0)["found"]) <= {"foreign-program"}
    assert "only root" in bare.check("doctor", code=3, user="alice")["unchecked"][0]


def test_audit_mode_and_the_off_switch_stand_out(node):
    node.reload('mode = "audit"')
    assert node.output(GPUFENCE, "doctor").startswith("This node is in AUDIT MODE")
    apply_setting(node, node.check("doctor", code=0)["found"]["audit-mode"])
    assert node.opens() == set()
    node.output(GPUFENCE, "disarm")
    assert node.check("doctor")["kinds"] == ["disarmed"]


@pytest.mark.parametrize(
    ("prefix", "cause"),
    [(WITHOUT_BPF, "lacks CAP_NET_ADMIN"), (("unshare", "--map-root-user"), "user namespace")],
)
def test_case_23_no_privilege_inside_a_container(bare, prefix, cause):
    result = bare.run(*prefix, GPUFENCE, "doctor", "--json")
    [finding] = json.loads(result.stdout)["findings"]
    assert result.returncode == 1 and finding["kind"] == "no-privilege"
    assert "Operation not permitted" in finding["message"] and cause in finding["message"]
    assert "--privileged" in finding["fix"]


def test_missing_mounts_and_btf(bare):
    bare.sh("mount -t tmpfs none /sys/fs/bpf; mount -t tmpfs none /sys/kernel/btf")
    report = bare.check("doctor")
    assert report["kinds"] in (["no-bpffs", "real-uid-only"], ["no-bpffs", "old-kernel"])
    bare.sh(report["found"]["no-bpffs"]["fix"])
    bare.sh("umount /sys/kernel/btf; umount /sys/fs/cgroup")
    assert bare.check("doctor")["kinds"] == ["no-cgroup2"]


def test_a_daemon_with_a_bpffs_of_its_own(bare):
    bare.start_daemon("unshare", "-m", "sh", "-c", 'mount -t bpf bpf /sys/fs/bpf; exec "$@"', "sh")
    assert bare.check("doctor")["kinds"] == ["foreign-guard", "private-bpffs"]


def test_a_program_on_the_root_that_allows_no_guard(bare):
    program = bare.call(programs.attach_denial, "/", 200, programs.ALLOW_OVERRIDE)
    [finding] = bare.check("doctor")["findings"]
    assert finding["message"].startswith(
        f"device program {program} (foreign) on cgroup / allows no"
    )


def test_the_configuration_file(node):
    node.configure('mode = "audit"')
    assert "gpufence reload" in node.check("doctor", code=0)["found"]["daemon-warning"]["message"]
    node.write("/etc/gpufence/gpufence.toml", "exempt_user = []", 0o666)
    report = node.check("doctor")
    assert report["kinds"] == ["bad-configuration", "open-configuration"]
    node.sh(report["found"]["open-configuration"]["fix"])
    node.write("/etc/gpufence/gpufence.toml", 'exempt_users = ["alice", "alcie"]')
    report = node.check("doctor")
    assert report["kinds"] == ["root-not-exempt"]
    assert {"unknown-exemption", "escapable-exemption"} < set(report["found"])


def test_exemptions_that_a_job_could_get_into(bare):
    bare.sh("cp /bin/sleep /run/crond")
    bare.start("/run/crond", "600", cgroup=bare.cgroup("/system.slice/cron.service"))
    bare.sh(f"chown alice /sys/fs/cgroup{bare.cgroup('/lab.slice')}/cgroup.procs")
    exempt = ["/system.slice", "/lab.slice", bare.cgroup("/safe.slice"), "/user.slice"]
    bare.configure(f"exempt_cgroups = {json.dumps(exempt)}")
    report = bare.check("doctor")
    cron, delegated = (each["message"] for each in report["findings"])
    assert "/system.slice: crond starts users' code" in cron and "delegated" in delegated
    assert any("/user.slice: by ssh" in each["message"] for each in report["notes"])


def test_a_service_that_would_lose_its_gpu_keeps_it_with_the_fix(bare):
    service = bare.cgroup("/system.slice/exporter.service")
    holder = bare.hold("/dev/nvidia1", user="bob", cgroup=service)
    [finding] = bare.check("doctor")["findings"]
    assert finding["kind"] == "loses-gpu" and f"pid {holder.pid} " in finding["message"]
    bare.start_daemon()
    assert bare.opens(user="bob", cgroup=service) == set() and "quarantined" in bare.states()
    apply_setting(bare, finding)
    assert len(bare.opens(user="bob", cgroup=service)) == 4 and bare.states() == ["free"] * 4
    bare.check("doctor", code=0)

    bare.sh("cp /bin/sleep /run/dcgm-exporter")
    bare.start("/run/dcgm-exporter", "600", user="bob", cgroup=bare.cgroup("/dcgm.service"))
    assert "(dcgm-exporter)" in bare.check("doctor")["found"]["loses-gpu"]["message"]


def test_the_drivers_files(bare):
    bare.sh("cd /dev; umount nvidia0 nvidia1; rm nvidia0 nvidia1; mknod nvidia0 c 234 0")
    report = bare.check("doctor")
    assert report["kinds"] == ["wrong-device-file"]
    assert {"file-mode", "no-device-file"} < set(report["found"])


@pytest.mark.parametrize(("gpus", "note"), [(0, "no-gpu"), ("lost", "no-uuid")])
def test_a_driver_that_says_little(gpus, note):
    with Node(gpus) as node:
        assert note in node.check("doctor", code=0)["found"]
