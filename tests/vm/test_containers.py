"""Under real systemd: Docker's systemd driver with HTCondor, podman, and sandboxed services."""

import pytest

from support.booted import BootedGuest
from support.docker import EVERY_GPU, IN_DOCKER, ON_HTCONDOR, Docker
from support.guest import eventually
from support.node import ALL, GPUFENCE, PROBE, UIDS, opened
from support.pool import HOLD_A_GPU, ROOT, Pool

# Debian would start these at boot, before they are set up.
LATE = "[Unit]\nConditionPathExists=/run/pool\n"
FILES = {
    **{
        f"/etc/systemd/system/{unit}.d/late.conf": LATE
        for unit in ("condor.service", "containerd.service", "docker.service", "docker.socket")
    },
    "/etc/systemd/system/docker.socket.d/group.conf": "[Socket]\nSocketGroup=condor\n",
    "/etc/subuid": "alice:200000:65536\n",
    "/etc/subgid": "alice:200000:65536\n",
    "/etc/containers/storage.conf": '[storage]\ndriver = "vfs"\n'
    'runroot = "/run/containers/storage"\ngraphroot = "/srv/podman"\n',
}
SANDBOXES = [
    ("PrivatePIDs=yes", "ProtectSystem=strict", "ProtectControlGroups=yes", "PrivateTmp=yes"),
    ("RootDirectory=/run/empty", "BindReadOnlyPaths=/usr /run/hooks", "PrivateNetwork=yes"),
]
PODMAN_RUN = f"run --rm --network=none {' '.join(EVERY_GPU)}"
# The first two are what a user tries, and the last is the manual's recipe.
HELPERS = f"""
    export PATH HOME=/home/alice XDG_RUNTIME_DIR=/run/user/{UIDS["alice"]}
    systemd-run --user --quiet --pipe {PROBE}
    podman {PODMAN_RUN} --rootfs /run/image:O {PROBE}
    podman --cgroup-manager=cgroupfs {PODMAN_RUN} --cgroups=disabled --rootfs /run/image:O {PROBE}
    pause 1
"""


class Site(BootedGuest, Pool):
    """Each daemon runs as its own unit."""

    wait_for = staticmethod(eventually)

    def __init__(self):
        super().__init__(FILES, "containers")

    def launch(self):
        self.sh(f"ln -s / {ROOT}; install -d -o alice -g alice /home/alice")
        self.set_up("23", ON_HTCONDOR)
        self.docker = Docker(self, is_installed=True)
        assert "Cgroup Driver: systemd" in self.docker("info") and self.docker.opens() == ALL
        self.output(GPUFENCE, "service", "install")
        self.configure('exempt_containers = ["monitor"]')
        self.integrate()
        self.output("systemctl", "start", "gpufence", "condor", f"user@{UIDS['alice']}")
        ask = ("condor_status", "-schedd", "-af", "Name")
        eventually(lambda: self.run(*ask).stdout, "the schedd")

    def slices(self):
        return self.output("systemctl", "list-units", "--all", "-q", "system-gpufence_*").split()


def docker_jobs(site):
    script = f"probe; {HOLD_A_GPU}; pause 1; probe"
    first = site.submit(script, "alice", 2, f"{IN_DOCKER}\nrequest_cpus = 3")
    second = site.submit(script, "bob", 1, IN_DOCKER)
    first.paused(), second.paused().never_again()
    site.output("systemctl", "daemon-reload")
    site.output("systemctl", "restart", "gpufence")

    [own] = site.leases()[first.id]["cgroups"]
    assert own.startswith("/system.slice/system-gpufence_slot1_") and own.endswith(".slice")
    weights = f"cd /sys/fs/cgroup{own}; cat cpu.weight docker-*/cpu.weight"
    eventually(lambda: len(set(site.sh(weights).split())) == 1, "the container's share of the CPU")
    assert site.read(f"/sys/fs/cgroup{own}/cpu.weight") != "100\n"
    assert first.resume().finished().opened == [first.minors] * 2 and second.opened == [
        second.minors
    ]

    with site.stalled(site.pid_of("startd")):
        site.output("kill", "-KILL", site.docker.starter_of(second))
        eventually(lambda: not site.docker.running(), "the container's end")
        eventually(lambda: site.states() == ["free"] * 4 and not site.slices(), "the teardown")


def root(site):
    def in_podman(*options):
        return site.sh(f"podman {PODMAN_RUN} {' '.join(options)} --rootfs /run/image {PROBE}")

    assert (site.docker.opens(), site.docker.opens("--name=monitor")) == (set(), ALL)
    assert opened(in_podman() + in_podman("--name=monitor")) == [set(), ALL]
    site.sh("mkdir /run/empty; cd /run/empty; ln -s usr/bin usr/lib usr/lib64 .")
    for sandbox in SANDBOXES:
        properties = [f"--property={each}" for each in sandbox]
        assert opened(site.output("systemd-run", "--quiet", "--pipe", *properties, PROBE)) == [ALL]


def an_admins_container(site):
    site.output("systemctl", "start", "train.slice")
    site.output(GPUFENCE, "grant", "--cgroup=/train.slice", "--gpus=1", "--name=train")
    assert site.docker.opens("--cgroup-parent=train.slice") == {3}
    site.release("train")


def helpers_of_a_job(site):
    # A user may mount /proc only where one is in full view, and the guest's has stand-ins.
    site.sh("mkdir /run/proc; mount -t proc proc /run/proc")
    job = site.submit(HELPERS).paused()
    assert job.opened == [set(), set(), job.minors], job.file("err")
    finding = site.check("verify", "--job", job.id)["found"]["denied-outside-job"]
    assert "containers.md" in finding["fix"]
    job.resume().finished()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_containers_under_systemd():
    with Site() as site:
        try:
            for step in (Site.launch, docker_jobs, root, an_admins_container, helpers_of_a_job):
                step(site)
        except Exception:
            print(site.run("journalctl", "--lines=60", "--output=cat").stdout)
            site.print_logs()
            raise
