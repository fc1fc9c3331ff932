"""A Debian system of another release, in a container or under QEMU, and simulated nodes in it."""

import contextlib
import io
import pickle
import platform
import select
import subprocess
import sys
import tarfile
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from .node import BIN, GPUFENCE, TESTS, UIDS, Node, until

_PATIENCE_SECONDS = 180
_PACKAGES = "/usr/lib/python3/dist-packages"
# The tests' own paths hold in the guest too, where they lead to its Python.
_BOOT = f"""#!/bin/sh -e
echo lab >/proc/sys/kernel/hostname
for file in passwd group; do
    while read -r line; do
        grep -qs "^${{line%%:*}}:" /etc/$file || echo "$line" >>/etc/$file
    done </boot/$file
done
ip link set lo up
# getaddrinfo(3) finds nothing on a machine that has only 127.0.0.1.
ip address add 192.0.2.1/32 dev lo
mkdir -p '{BIN}'
for name in python python3 {Path(sys.executable).name}; do
    ln -sf /usr/bin/python3 '{BIN}'/$name
done
printf 'home = /usr/bin\\ninclude-system-site-packages = true\\n' >'{BIN.parent}/pyvenv.cfg'
PATH='{BIN}':$PATH exec python -c 'from support.guest import serve; serve()'
"""
# Runs on a simulated node, whose cgroups and namespaces the container takes over.
_ENTER = """
mkdir /run/root /run/upper /run/work
mount -t tmpfs -o mode=755 root /run/root
cd /run/root
find "$1" -mindepth 1 -maxdepth 1 ! -name usr -exec cp -a -t . {} +
mkdir -p usr boot/host
mount -t overlay -o "lowerdir=$1/usr,upperdir=/run/upper,workdir=/run/work" usr usr
tar -xf "$2"
echo /usr/lib/unified.so >etc/ld.so.preload
for each in dev proc sys; do mount --rbind /$each $each; done
pivot_root . boot/host
umount --lazy /boot/host
exec env -i PATH=/usr/sbin:/usr/bin /boot/test
"""
_ACCOUNTS = {"root": 0, "munge": 61010, "nobody": 65534, **UIDS}

_nodes = []  # in the guest


def eventually(condition, what):
    """Under emulation each look takes the one processor from the work, so it rests as long."""

    def look():
        began = time.monotonic()
        return condition() or time.sleep(min(time.monotonic() - began, 1))

    return until(look, what, _PATIENCE_SECONDS, pause=0.1)


class Guest(Node):
    """It has no network, and its files are thrown away. Only QEMU gives it a kernel of its own."""

    until = staticmethod(eventually)

    def __init__(self, name, emulated, files=None, arm64=False):
        """`files` gives paths in the guest a text, or a Path to copy.

        An arm64 guest starts without gpufence, since this machine's build cannot run there.
        """
        image = TESTS.parent / "build" / name
        assert (image / ".ready").exists(), f"{image} is missing: run `make test`"
        self.emulated, self.daemon = emulated, None
        self._scratch = tempfile.TemporaryDirectory(prefix="gpufence-guest-")
        self._console, payload = (Path(self._scratch.name, each) for each in ("console", "payload"))
        self._console.touch()
        _write_payload(payload, (files or {}) | ({} if arm64 else _installed()))
        if emulated:
            command = _qemu(image, payload, self._console, arm64)
        else:
            command = _container(image, payload)
        self._agent = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.await_boot()

    def await_boot(self):
        with contextlib.suppress(EOFError):
            if select.select([self._agent.stdout], [], [], 2 * _PATIENCE_SECONDS)[0]:
                pickle.load(self._agent.stdout)
                return self.delegate("/")
        console = self._console.read_text()
        self.__exit__()
        raise AssertionError(f"the guest did not boot:\n{console}")

    def __exit__(self, *_):
        if self.emulated:
            self._agent.kill()
        super().__exit__()
        self._scratch.cleanup()


def _container(image, payload):
    simulate = [GPUFENCE, "sim", "--no-daemon", "--node", "host", "--"]
    enter = ["sh", "-ec", _ENTER, "enter", image / "root", payload]
    return ["unshare", "--net", "--uts", "--ipc", *simulate, *enter]


def _qemu(image, payload, console, arm64):
    if arm64:
        # This core has 16 KiB pages, and no pointer authentication, which is slow to emulate.
        qemu, cpu, terminal = ["qemu-system-aarch64", "-machine", "virt"], "neoverse-n1", "ttyAMA0"
        # The board has no second port, so a card provides ttyS1.
        port = ("-device", "pci-serial-2x,chardev2=agent")
    else:
        assert platform.machine() == "x86_64", "the guests are x86-64"
        qemu, cpu, terminal = ["qemu-system-x86_64"], "qemu64", "ttyS0"
        port = ("-serial", "chardev:agent")
    options = {
        "-accel": "tcg",
        "-cpu": cpu,
        # Its clock counts instructions, so a slow or busy host runs out none of its time limits.
        "-icount": "shift=0",
        "-m": "1536",
        "-display": "none",
        "-nic": "none",
        "-kernel": image / "kernel",
        "-append": f"root=/dev/nvme0n1 rootwait rw init=/init console={terminal} quiet "
        "mitigations=off systemd.getty_auto=no systemd.firstboot=no",
    }
    if (image / "initrd").exists():
        options["-initrd"] = image / "initrd"
    devices = [
        *("-drive", f"file={image / 'disk'},format=raw,if=none,id=root,snapshot=on"),
        *("-device", "nvme,serial=root,drive=root"),  # a cloud kernel has its driver built in
        *("-drive", f"file={payload},format=raw,if=virtio"),
        *("-serial", f"file:{console}"),
        *("-chardev", "stdio,id=agent,signal=off", *port),
    ]
    return [*qemu, "-nodefaults", *sum(options.items(), ()), *devices]


class GuestNode(Node):
    """A simulated node that shares the guest's network and files."""

    until = staticmethod(eventually)

    def __init__(self, guest, gpus=4):
        self.guest, self.daemon = guest, None
        self._number = guest.call(_add_node, gpus)

    def __exit__(self, *_):
        self.guest.call(_remove_node, self._number)

    def call(self, function, *arguments, **options):
        return self.guest.call(_call_on_node, self._number, function, arguments, options)


def serve():
    from . import agent

    pickle.dump("ready", sys.stdout.buffer)
    sys.stdout.buffer.flush()
    agent.serve()


def _add_node(gpus):
    _nodes.append(Node(gpus, private=()))
    return len(_nodes) - 1


def _remove_node(number):
    _nodes[number].__exit__()


def _call_on_node(number, function, arguments, options):
    return _nodes[number].call(function, *arguments, **options)


def _installed():
    """gpufence's files, by their paths in the guest. They keep to every Python's stable ABI."""
    packages = ("gpufence", "gpufence_bpf", "gpufence_hooks")
    return {
        **{f"{_PACKAGES}/{name}": Path(find_spec(name).origin).parent for name in packages},
        f"{_PACKAGES}/pynvml.py": Path(find_spec("pynvml").origin),
        **{str(program): program for program in BIN.glob("gpufence*")},
    }


def _write_payload(path, files):
    texts = {
        "/boot/test": _BOOT,
        "/etc/hosts": "127.0.0.1 localhost lab\n",
        "/boot/passwd": "".join(f"{n}:*:{i}:{i}::/tmp:/bin/sh\n" for n, i in _ACCOUNTS.items()),
        "/boot/group": "".join(f"{name}:x:{gid}:\n" for name, gid in _ACCOUNTS.items()),
    }

    def for_everyone(entry):
        entry.uid, entry.gid, entry.uname, entry.gname, entry.mode = 0, 0, "", "", 0o755
        return None if entry.name.endswith("__pycache__") else entry

    with tarfile.open(path, "w", dereference=True) as archive:
        for name, text in (texts | files).items():
            if isinstance(text, Path):
                archive.add(text, name, filter=for_everyone)
                continue
            entry = for_everyone(tarfile.TarInfo(name.lstrip("/")))
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
        archive.add(TESTS / "support", f"{_PACKAGES}/support", filter=for_everyone)
