"""`doctor` names each fault that is planted, and its fix mends it."""

import json

import pytest

from support import programs
from support.faults import WITHOUT_BPF
from support.node import ALL, GPUFENCE, Node


def apply_setting(node, finding):
    node.reload(finding["fix"].partition("#")[0])


def test_a_sound_node_before_and_after_the_daemon_starts(bare):
    assert "no-daemon" in bare.check("doctor", code=0)["found"]
    assert not bare.exists("/sys/fs/bpf/gpufence") and not bare.exists("/run/gpufence")
    bare.start_daemon()
    bare.hold("/dev/nvidia2", cgroup=bare.grant("a", "0"))
    assert set(bare.check("doctor", code=0)["found"]) <= {"foreign-program"}
    assert "only root" in bare.check("doctor", code=3, user="alice")["unchecked"][0]
    bare.stop_daemon()
    assert bare.check("doctor")["kinds"] == ["no-daemon"]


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


@pytest.mark.cold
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


def test_services_that_would_lose_their_gpus_keep_them_with_one_fix(bare):
    holding, polling = (bare.cgroup(f"/system.slice/{name}.service") for name in ("a", "b"))
    holder = bare.hold("/dev/nvidia1", user="nobody", cgroup=holding)
    [finding] = bare.check("doctor")["findings"]
    assert finding["kind"] == "loses-gpu" and f"pid {holder.pid} " in finding["message"]
    bare.configure('mode = "audit"')
    bare.start_daemon()
    bare.opens(user="nobody", cgroup=polling)
    bare.log()
    first, second = bare.check("doctor")["findings"]
    assert first["fix"] == second["fix"] and "b.service asked for a GPU" in second["message"]

    bare.reload("")
    assert bare.opens(user="nobody", cgroup=polling) == set() and "quarantined" in bare.states()
    apply_setting(bare, first)
    assert bare.opens(user="nobody", cgroup=polling) == ALL and bare.states() == ["free"] * 4
    bare.check("doctor", code=0)


def test_no_fix_exempts_a_place_where_people_run_code(bare):
    hub = bare.cgroup("/system.slice/hub.service")
    bare.sh("cp /bin/sleep /run/Xorg; cp /bin/sleep /run/crond")
    bare.start("/run/Xorg", "600", user="bob", cgroup=hub)
    bare.check("doctor", code=0)
    bare.hold("/dev/nvidia1", user="bob", cgroup=hub)
    cron = bare.cgroup("/system.slice/cron.service")
    bare.start("/run/crond", "600", cgroup=cron)
    bare.start("/run/Xorg", "600", user="daemon", cgroup=cron)
    fixes = sorted(each["fix"] for each in bare.check("doctor")["findings"])
    assert fixes[0].startswith("exempt_users") and '"daemon"]' in fixes[0]
    assert fixes[1].startswith("have bob run it as a job")


def test_the_drivers_files(bare):
    bare.sh("cd /dev; umount nvidia0 nvidia1; rm nvidia0 nvidia1; mknod nvidia0 c 234 0")
    report = bare.check("doctor")
    assert report["kinds"] == ["wrong-device-file"]
    assert {"file-mode", "no-device-file"} < set(report["found"])


@pytest.mark.parametrize(("gpus", "note"), [(0, "no-gpu"), ("lost", "no-uuid")])
def test_a_driver_that_says_little(gpus, note):
    with Node(gpus) as node:
        assert note in node.check("doctor", code=0)["found"]


def add_user(node, name, uid, shell="/usr/sbin/nologin"):
    node.sh(f"echo '{name}:*:{uid}:{uid}::/:{shell}' >>/etc/passwd")


@pytest.mark.parametrize("name", ["nvpd", "nvidia-persistenced", "nvidia-dcgm"])
def test_case_59_the_vendors_services_are_exempt_under_each_distributions_name(bare, name):
    add_user(bare, name, 777)
    bare.hold("/dev/nvidia0", user=name, cgroup=bare.cgroup("/system.slice/vendor.service"))
    bare.start_daemon()
    assert bare.states() == ["free"] * 4 and bare.opens(user=name) == ALL
    bare.check("doctor", code=0)


@pytest.mark.parametrize(
    ("name", "uid", "cgroup"),
    [
        ("gdm-greeter", 60578, "/user.slice/user-60578.slice/user@60578.service/session.slice"),
        ("sddm", 112, "/user.slice/user-112.slice/session-1.scope"),
        ("exporter", 1500, "/system.slice/exporter.service"),
        ("nobody", None, "/user.slice/user-0.slice/session-4.scope"),
    ],
)
def test_case_60_a_service_gets_a_fix_that_doctor_then_accepts(bare, name, uid, cgroup):
    if uid:
        add_user(bare, name, uid)
    holder = bare.hold("/dev/nvidia0", user=name, cgroup=bare.cgroup(cgroup))
    bare.start_daemon()
    setting, *commands = bare.check("doctor")["found"]["loses-gpu"]["fix"].splitlines()
    if commands:
        assert commands[0].startswith("systemd-run --unit=sleep --uid=65534 ")
        holder.signal(9), holder.wait()
        cgroup = bare.cgroup("/system.slice/sleep.service")
    bare.reload(setting)
    assert bare.opens(user=name, cgroup=cgroup) == ALL and bare.opens(cgroup="/user.slice") == set()
    assert bare.states() == ["free"] * 4 and bare.check("doctor", code=0)


def test_a_greeter_that_has_ended_is_known_from_audit_mode(bare):
    add_user(bare, "gdm-greeter", 60578)
    bare.configure('mode = "audit"')
    bare.start_daemon()
    bare.opens(user="gdm-greeter", cgroup=bare.cgroup("/user.slice/user-60578.slice"))
    bare.log()
    bare.sh("sed -i /^gdm-greeter/d /etc/passwd")
    fix = bare.check("doctor")["found"]["loses-gpu"]["fix"]
    assert '"gdm-greeter"]' in fix
    bare.reload(fix)
    assert bare.check("doctor", code=0)


def test_case_61_doctor_names_what_stays_open(node):
    def left_open():
        notes = node.check("doctor", code=0)["notes"]
        return "\n".join(each["message"] for each in notes if each["kind"] == "unfenced-device")

    assert left_open() == ""
    files = ["/dev/nvgpu/igpu0/ctrl", "/dev/accel/accel0", "/dev/dri/renderD190"]
    channels = [f"/dev/nvidia-caps-imex-channels/channel{n}" for n in range(20)]
    for file in files + channels:
        node.sh(f"mkdir -p $(dirname {file}); mknod -m 666 {file} c 1 3")
    said = left_open()
    assert all(file in said for file in files) and "renderD128" not in said
    assert f"{channels[0]} to {channels[-1]}, 20 files" in said
