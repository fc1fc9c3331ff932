"""A Debian system that boots with systemd, as a container in a simulated node. It has Ansible."""

import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from gpufence.sim import filesystems, hardware, machines

from . import guest
from .node import GPUFENCE, TESTS, furnish

# Runs on the simulated node. The node ends when the agent does, and takes the container with it.
_START = """
mkdir /sys/fs/cgroup/machine
echo $$ >/sys/fs/cgroup/machine/cgroup.procs
mkfifo /run/ended
exec 3<&0
unshare --mount --cgroup --pid --fork sh -ec "$@" 4>/run/ended &
read -r _ </run/ended
"""
# The kernel is the host's, so systemd must find no way to set it up: /sys and /proc/sys are
# read-only, and the units and the capabilities for that are gone.
_BOOT = """
mkdir /run/root /run/upper /run/work
mount -t tmpfs -o mode=755 root /run/root
cd /run/root
find "$1" -mindepth 1 -maxdepth 1 ! -name usr ! -name dev -exec cp -a -t . {} +
(cd "$2" && cp -a --parents etc/apt var/cache/apt var/lib/apt var/log/apt /run/root)
mkdir -p usr dev boot/host
mount -t overlay -o "lowerdir=$1/usr:$2/usr,upperdir=/run/upper,workdir=/run/work" usr usr
tar -xf "$3"
echo /usr/lib/unified.so >etc/ld.so.preload

mount -t tmpfs -o mode=755 dev dev
(cd /dev && cp -a null zero full random urandom tty ptmx fd stdin stdout stderr /run/root/dev)
mkdir dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=666,mode=620 devpts dev/pts
mount -t tmpfs shm dev/shm
mount -t tmpfs -o mode=755 run run
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount --bind /proc/sys/kernel/hostname proc/sys/kernel/hostname
mount -t sysfs sysfs sys
mount -o remount,bind,ro sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t bpf -o mode=700 bpf sys/fs/bpf
pivot_root . boot/host
umount --lazy /boot/host
mount --make-rshared /

rm -r /etc/systemd/system/*.wants
find /usr/lib/systemd/system/*.wants -type l \\
    ! -name 'dbus.*' ! -name 'systemd-journald*' ! -name systemd-tmpfiles-setup.service -delete
{ env -i PATH=/usr/sbin:/usr/bin /boot/test || true; echo >&4; } <&3 &
exec env -i container=test setpriv \\
    --bounding-set=-sys_module,-sys_time,-sys_rawio,-sys_boot,-audit_control,-audit_read,-syslog \\
    /sbin/init </dev/null >/dev/null 3<&- 4>&-
"""
_stand_ins: list[int] = []  # in the container


class SystemdContainer(guest.Guest):
    """Only the journal and D-Bus run at first. Its real root has four stand-in GPUs."""

    def __init__(self, image: str, files: Mapping[str, str | Path]) -> None:
        tree, layer = (TESTS.parent / "build" / name for name in (image, "ansible"))
        for each in (tree, layer):
            assert (each / ".ready").exists(), f"{each} is missing: run `make test-all`"
        self.emulated, self.daemon = False, None
        self._scratch = tempfile.TemporaryDirectory(prefix="gpufence-guest-")
        self._console, payload = (Path(self._scratch.name, each) for each in ("console", "payload"))
        self._console.touch()
        guest._write_payload(payload, {"/etc/hostname": "lab\n", **files, **guest._installed()})
        private = ["setpriv", "--pdeathsig", "KILL", "unshare", "--net", "--uts", "--ipc"]
        simulate = [GPUFENCE, "sim", "--no-daemon", "--node", "host", "--"]
        boot = ["sh", "-ec", _START, "start", _BOOT, "boot", tree / "root", layer, payload]
        self._agent = subprocess.Popen(
            [*private, *simulate, *boot], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.await_boot()

    def delegate(self, _cgroup: str) -> None:
        """systemd does that. This adds the GPUs, and waits for the boot."""
        self.call(_add_gpus)
        self.until(lambda: self.is_active("multi-user.target"), "the boot")

    def is_active(self, unit: str) -> bool:
        return self.run("systemctl", "is-active", unit).stdout == "active\n"


def _add_gpus() -> None:
    filesystems.cover_adapters()
    _stand_ins.extend(hardware.install(machines.plain(4)))
    furnish()
