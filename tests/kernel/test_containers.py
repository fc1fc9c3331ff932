"""Where a user's exemption stops. Real engines are in tests/schedulers and tests/vm."""

import json

import pytest

from support.node import ALL, GPUFENCE, PROBE, Node, opened, until

ID = "0123456789abcdef" * 4
OTHER_ID = "f" * 64
CONTAINERS = [
    f"/docker/{ID}",
    f"/system.slice/docker-{ID}.scope",
    f"/machine.slice/libpod-{ID}.scope/container",
    f"/libpod_parent/libpod-{ID}",
    f"/kubepods.slice/kubepods-pod1.slice/cri-containerd-{ID}.scope/system.slice/a.service",
    f"/system.slice/kubepods-pod1.slice:cri-containerd:{ID}",
]
ON_THE_HOST = [
    "/system.slice/docker.service",
    f"/machine.slice/libpod-conmon-{ID}.scope",
    f"/user.slice/app-org.example.terminal.with.a.very.long.name-{ID[:32]}.scope",
    f"/{ID[1:]}",
    f"/{ID}.service",
    f"/{ID.upper()}",
    *(f"/{ID[:at]}{odd}{ID[at + 1 :]}" for at, odd in zip((0, 21, 42, 63), ":`g.", strict=True)),
    f"/{ID[:30]}°{ID[32:]}",
]
# Makes a root directory that has all of the node's files, and goes there.
OWN_ROOT = """
    mkdir -p /run/box; mount -t tmpfs box /run/box; cd /run/box
    for each in /usr /dev /run /etc /bin /lib*; do mkdir .$each; mount --rbind $each .$each; done
    exec chroot . "$@"
"""
BOXED = ("unshare", "--pid", "--fork", "--mount", "sh", "-ec", OWN_ROOT, "box")
HOLD = ("sh", "-c", "exec 9<>/dev/nvidia2; echo held; exec sleep 600")


def as_root(node, cgroup):
    return node.opens(user=None, cgroup=node.cgroup(cgroup))


def create(node, container_id, name, image="lab/monitor:3.1"):
    """Leaves what `docker create` does."""
    record = {"ID": container_id, "Name": f"/{name}", "Config": {"Image": image}}
    node.write("/run/docker-data/draft", json.dumps(record))
    folder = f"/run/docker-data/containers/{container_id}"
    node.sh(f"mkdir -p {folder}; mv /run/docker-data/draft {folder}/config.v2.json")


@pytest.fixture
def engine(bare):
    bare.write("/etc/docker/daemon.json", '{"data-root": "/run/docker-data"}')
    bare.sh("mkdir -p /run/docker-data/containers")
    return bare


def test_case_62_root_is_exempt_on_the_host_and_in_no_engines_cgroup(bare):
    assert all(as_root(bare, each) == ALL for each in CONTAINERS)
    bare.start_daemon()
    assert {each: as_root(bare, each) for each in CONTAINERS + ON_THE_HOST} == (
        {each: set() for each in CONTAINERS} | dict.fromkeys(ON_THE_HOST, ALL)
    )
    # `verify` reads the same signs from /proc, and would find that the kernel disagrees.
    for each in (*CONTAINERS[:3], *ON_THE_HOST[:3]):
        process = bare.start("sleep", "600", cgroup=each)
        reason = bare.check("verify", "--pid", process.pid, code=0)["reasons"]["/dev/nvidia0"]
        assert reason.endswith("stops at containers" if each in CONTAINERS else "exempt user")


def test_it_takes_both_a_pid_namespace_and_a_root_directory(bare):
    def attempts():
        own_pids = ("unshare", "--pid", "--fork", "--mount-proc", "--cgroup", "--net", "--ipc")
        own_root = ("unshare", "--mount", "sh", "-ec", OWN_ROOT, "box")
        ways = (own_pids, own_root, BOXED, (*BOXED, "unshare", "--pid", "--fork"))
        return [opened(bare.output(*each, PROBE))[0] for each in ways]

    assert attempts() == [ALL] * 4
    bare.start(*BOXED, *HOLD, cgroup=bare.cgroup("/lxc.payload.box")).await_output("held")
    bare.start_daemon()
    assert attempts() == [ALL, ALL, set(), set()]
    [holder] = bare.status()["gpus"][0]["quarantines"][0]["pids"]
    report = bare.check("verify", "--pid", holder, code=1)
    assert (report["checked_by"], report["can_open"]) == ("probe", [])
    assert report["reasons"]["/dev/nvidia0"].endswith("stops at containers")

    fix = bare.check("doctor")["found"]["loses-gpu"]["fix"]
    assert fix.startswith('exempt_cgroups = ["/lxc.payload.box"]')
    bare.reload(fix)
    assert bare.states() == ["free"] * 4 and bare.check("verify", "--pid", holder, code=0)


def test_the_signs_of_a_container_in_brief(engine):
    """For old kernels, whose structures differ."""
    engine.configure('exempt_containers = ["monitor"]')
    create(engine, OTHER_ID, "monitor")
    engine.start_daemon()
    places = (CONTAINERS[1], ON_THE_HOST[1], f"/docker/{OTHER_ID}")
    assert [as_root(engine, each) for each in places] == [set(), ALL, ALL]
    ways = (BOXED, ("unshare", "--pid", "--fork"))
    assert [opened(engine.output(*each, PROBE))[0] for each in ways] == [set(), ALL]


def test_an_exempt_name_follows_its_container_and_nobody_can_borrow_its_id(engine):
    engine.configure('exempt_containers = ["monitor", "image:lab/exporter"]')
    create(engine, ID, "monitor")
    engine.start_daemon()
    own, other = f"/docker/{ID}", f"/docker/{OTHER_ID}"
    assert (as_root(engine, own), engine.opens(cgroup=own), as_root(engine, other)) == (
        (ALL, ALL, set())
    )

    engine.sh(f"chown -R alice /sys/fs/cgroup{engine.cgroup('/user.slice/alice')}")
    engine.output("mkdir", f"/sys/fs/cgroup/user.slice/alice/{ID}", user="alice")
    assert engine.opens(cgroup=f"/user.slice/alice/{ID}") == set()

    create(engine, ID, "renamed")
    create(engine, OTHER_ID, "bold_curie", "lab/exporter:2@sha256:00")
    until(lambda: (as_root(engine, own), as_root(engine, other)) == (set(), ALL), "the new ids")
    engine.stop_daemon()
    assert as_root(engine, other) == ALL

    engine.start_daemon()
    engine.write(f"/run/docker-data/containers/{OTHER_ID}/config.v2.json", '{"ID": "ff')
    assert engine.reload('exempt_containers = ["image:lab/exporter"]')
    assert as_root(engine, other) == ALL
    # A job chooses its image.
    create(engine, OTHER_ID, "HTCJob1_0_slot1_1_PID77", "lab/exporter")
    until(lambda: as_root(engine, other) == set(), "the exemption to end")


def test_containers_that_run_when_the_exemption_stops_keep_it(bare):
    old, new = CONTAINERS[0], f"/docker/{OTHER_ID}"
    bare.configure("exempt_users_in_containers = true")
    bare.start_daemon()
    bare.hold("/dev/nvidia2", user=None, cgroup=bare.cgroup(old))
    assert as_root(bare, new) == ALL and bare.check("verify")["kinds"] == ["exempt-holder"]

    bare.reload("")
    for disturb in ("true", f"{GPUFENCE} disarm", "rm /run/gpufence/*.json"):
        assert (as_root(bare, old), bare.opens(cgroup=old), as_root(bare, new)) == (
            ALL,
            set(),
            set(),
        )
        assert bare.states() == ["free"] * 4
        bare.stop_daemon()
        bare.sh(disturb)
        bare.start_daemon()
    assert as_root(bare, old) == ALL and bare.states() == ["free"] * 4


def test_a_daemon_in_a_container_sees_the_gpus_and_so_does_root_on_the_host():
    with Node("mig:1") as node:
        for own in (f"/docker/{ID}", f"/docker/{OTHER_ID}"):  # it is created again
            node.start_daemon(cgroup=node.cgroup(own))
            instances = [gpu for gpu in node.status()["gpus"] if gpu["mig"]]
            assert len(instances) == 7 and all(gpu["id"].startswith("MIG-") for gpu in instances)
            assert as_root(node, own) == node.opens(user=None) != set()
            assert as_root(node, f"/docker/{'a' * 64}") == set()
            node.stop_daemon()


def test_case_64_a_user_who_is_denied_just_outside_their_job(node):
    job = node.start(GPUFENCE, "run", "--gpus=0", "--user=alice", "--name=a", "sleep", "600")
    until(lambda: "a" in node.leases(), "the lease")
    manager = node.cgroup("/user.slice/user-61001.slice/user@61001.service/app.slice/run-1.scope")
    assert node.opens(user="bob", cgroup=manager) == set()
    assert node.opens("/dev/nvidia3", cgroup=manager) == set()  # not the job's
    assert "denied-outside-job" not in node.check("verify", "--job", "a", code=0)["found"]

    assert node.opens() == set()
    assert (
        "login" in node.check("verify", "--job=a", code=0)["found"]["denied-outside-job"]["message"]
    )

    assert node.opens(cgroup=manager) == set()
    for report in (
        node.check("verify", "--job=a", code=1),
        node.check("verify", "--job=a", code=1, user="alice"),
        node.check("doctor", code=1),
    ):
        finding = report["found"]["denied-outside-job"]
        assert f"GPU 0 (GPU-a0223334) of their job a from cgroup {manager}" in finding["message"]
        assert "containers.md" in finding["fix"]
    assert "denied-outside-job" not in node.check("doctor", user="bob")["found"]
    node.release("a"), job.wait()
    assert "denied-outside-job" not in node.check("doctor")["found"]
