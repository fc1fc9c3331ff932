"""A real Docker engine on a node, with no network and one image."""

import json

from .node import HOOKS, MINORS, PROBE, TESTS, opened

ROOT = "/run/debian-docker"
IMAGE = "lab/busybox:1"
CLIENT = "/run/site/docker"
DEVICES = [f"/dev/nvidia{minor}" for minor in MINORS]
# The stand-ins are ptys, and a copy that --device makes gives EIO. Docker's own rules allow ptys.
EVERY_GPU = [f"--volume={each}:{each}" for each in (*DEVICES, HOOKS)]
ON_HTCONDOR = f"""
    DOCKER = {CLIENT}
    DOCKER_PERFORM_TEST = false
    DOCKER_EXTRA_ARGUMENTS = {" ".join(EVERY_GPU)} --volume=/run/pool/jobs:/run/pool/jobs
"""
IN_DOCKER = f"universe = docker\ndocker_image = {IMAGE}"

_SETTINGS = {
    "bridge": "none",
    "iptables": False,
    "ip6tables": False,
    "ip-forward": False,
    "storage-driver": "vfs",
    "data-root": "/run/docker-data",
    "group": "condor",
}
_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
# It must leave nothing outside the node, and load no kernel module.
_CONTAINERD = """
version = 2
root = "/run/containerd-data"
disabled_plugins = [
    "io.containerd.grpc.v1.cri",
    "io.containerd.cri.v1.runtime",
    "io.containerd.internal.v1.opt",
    "io.containerd.snapshotter.v1.aufs",
]
"""
_PATH = f"{ROOT}/usr/bin:{ROOT}/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
# A site's own DOCKER. There is no registry to pull from, and no terminal for a session.
_CLIENT = f"""#!/bin/sh
echo "$*" >>/run/site/calls
[ ! -e /run/site/before ] || . /run/site/before
[ "$1 $2" != "exec -ti" ] || {{ shift 2; set -- exec -i "$@"; }}
[ "$1" = pull ] || PATH={_PATH} exec docker "$@"
"""
_MAKE_IMAGE = f"""
    mkdir -p /run/image/bin /run/image/tmp
    cd /run/image
    cp "$(command -v busybox)" bin
    for name in $(bin/busybox --list); do [ -e "bin/$name" ] || ln -s busybox "bin/$name"; done
    cp --parents /usr/bin/flock $(ldd /usr/bin/flock | grep -o '/[^ ]*') .
    printf '#!/bin/sh\\nexec sh "$@"\\n' >bin/bash; chmod 755 bin/bash  # for condor_ssh_to_job
    tar -c . | docker import - {IMAGE}
"""


class Docker:
    """It starts with its image and no container. A guest has Docker among its own packages."""

    def __init__(self, node, settings=None, is_installed=False, options=()):
        self.node = node
        # With `container`, it loads no AppArmor profile.
        self._environment = {"PATH": _PATH, "DOCKER_RAMDISK": "1", "container": "test"}
        if not is_installed:
            unpacked = TESTS.parent / "build/docker"
            assert (unpacked / ".ready").exists(), f"{unpacked} is missing: run `make test-all`"
            node.sh(f"mkdir {ROOT}; mount --bind -o ro '{unpacked}' {ROOT}")
        settings = _SETTINGS | (settings or {})
        node.write(
            "/etc/docker/daemon.json",
            json.dumps({k: v for k, v in settings.items() if v is not None}),
        )
        node.sh("[ -e /dev/nvidia-uvm ] || mknod /dev/nvidia-uvm c 1 3")  # HTCondor passes it
        node.write(CLIENT, _CLIENT, 0o755)
        node.write("/run/site/calls", "", 0o666)
        node.write("/etc/containerd/config.toml", _CONTAINERD)
        if node.exists("/run/systemd/system"):
            node.output("systemctl", "start", "docker")
        else:
            self._start("containerd", "booted", "containerd")
            options = (f"--containerd={_CONTAINERD_SOCKET}", *options)
            self._start("docker", "API listen on", "dockerd", *options)
        node.sh(_MAKE_IMAGE, env=self._environment)

    def _start(self, service, when_ready, *argv):
        cgroup = self.node.cgroup(f"/system.slice/{service}.service")
        self.node.start(*argv, env=self._environment, cgroup=cgroup).await_output(when_ready)

    def __call__(self, *argv):
        return self.node.output("docker", *argv, env=self._environment)

    def opens(self, *options):
        """The minors that a new container can open, when it is given every GPU."""
        [minors] = opened(self("run", "--rm", *EVERY_GPU, *options, IMAGE, PROBE))
        return minors

    def hold(self, name, device, *options):
        """Starts a container that keeps a GPU open."""
        script = f"exec 9<>{device}; echo held; exec sleep 600"
        self("run", "--detach", f"--name={name}", *EVERY_GPU, *options, IMAGE, "sh", "-c", script)
        self.node.until(lambda: "held" in self("logs", name), f"{name} to open {device}")

    def opens_in(self, name):
        [minors] = opened(self("exec", name, PROBE))
        return minors

    def running(self):
        return self("ps", "--format", "{{.Names}}").split()

    def container_of(self, job):
        own = (each for each in self.running() if each.startswith(f"HTCJob{job.id[:-2]}_"))
        return next(own, None)

    def starter_of(self, job):
        return (name := self.container_of(job)) and int(name.rpartition("PID")[2])

    def remove_all(self):
        if ids := self("ps", "--all", "--quiet").split():
            self("rm", "--force", *ids)
