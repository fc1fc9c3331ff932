"""Device programs, as other software sees them. These functions run on a simulated node."""

import ctypes
import os
import platform
import struct
from pathlib import Path

from gpufence.paths import PINS
from gpufence_bpf import maps, syscalls
from gpufence_bpf.asm import Label, Register, Size, assemble, jump_if, leave, load, move
from gpufence_bpf.guard import raise_memlock_limit

EXCLUSIVE, ALLOW_OVERRIDE, ALLOW_MULTI = 0, 1, 2
_BPF = {"x86_64": 321, "aarch64": 280}[platform.machine()]
_PROG_ATTACH, _CGROUP_DEVICE = 8, 6


def major():
    return os.major(os.stat("/dev/nvidiactl").st_rdev)


def cgroup_id(path):
    return os.stat(f"/sys/fs/cgroup{path}").st_ino


def load_denial(minor, name="foreign"):
    raise_memlock_limit()
    r0, r1, r2 = Register.R0, Register.R1, Register.R2
    lines = [
        move(r0, 1),
        load(Size.U32, r2, r1, 4),
        jump_if(r2, "!=", major(), "out"),
        load(Size.U32, r2, r1, 8),
        jump_if(r2, "!=", minor, "out"),
        move(r0, 0),
        Label("out"),
        leave(),
    ]
    return syscalls.program_load(name, assemble(lines, {}))


def swap_guard(name):
    """For a program that lets everyone in."""
    syscalls.link_update(syscalls.open_pinned(PINS / "guard"), load_denial(200, name))


def move_guard(cgroup):
    link = syscalls.link_create(
        load_denial(200), os.open(f"/sys/fs/cgroup{cgroup}", os.O_DIRECTORY)
    )
    (PINS / "guard").unlink()
    syscalls.pin(link, PINS / "guard")


def attach_denial(cgroup, minor, flags, name="foreign"):
    """Denies one GPU the old way, without a link, as schedulers and runtimes do. Returns its id."""
    program = load_denial(minor, name)
    target = os.open(f"/sys/fs/cgroup{cgroup}", os.O_DIRECTORY)
    attr = struct.pack("=IIII", target, program, _CGROUP_DEVICE, flags)
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.syscall(_BPF, _PROG_ATTACH, attr, len(attr)) == 0, os.strerror(ctypes.get_errno())
    return syscalls.program_info(program).id


def guard_identity():
    """Its program's tag, which is a hash of the code, and the id of its map of grants."""
    with syscalls.closing(syscalls.open_pinned(PINS / "guard")) as link:
        info = Path(f"/proc/self/fdinfo/{link}").read_text().split()
    with syscalls.closing(syscalls.open_pinned(PINS / "grants")) as grants:
        return info[info.index("prog_tag:") + 1], syscalls.map_id(grants)


def in_effect(cgroup="/"):
    return syscalls.programs_in_effect(os.open(f"/sys/fs/cgroup{cgroup}", os.O_DIRECTORY))


def make_maps_small(leases, grants, exemptions=64):
    """Before its first start: the daemon takes the maps that it finds pinned."""
    PINS.mkdir(mode=0o700)
    sizes = {maps.GRANTS: grants, maps.LEASED: leases, maps.EXEMPT_UIDS: exemptions}
    for spec, size in (sizes | {maps.DENIALS: 64}).items():
        table = maps.Map(spec._replace(max_entries=size), PINS)
        with syscalls.closing(table.fd):
            syscalls.pin(table.fd, table.pin_path)
