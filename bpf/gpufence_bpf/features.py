"""What this kernel lets a device program do. Found by trial load: vendors backport."""

import errno
import os
from dataclasses import dataclass

from . import syscalls
from .asm import Helper, Line, Register, assemble, call, compute, leave, move
from .btf import Btf
from .errors import BpfError

_ANCESTOR_HELPER_TRIAL = (move(Register.R1, 0), call(Helper.GET_CURRENT_ANCESTOR_CGROUP_ID))
_KERNEL_READ_TRIAL = (
    call(Helper.GET_CURRENT_TASK),
    move(Register.R3, Register.R0),
    move(Register.R2, 8),
    move(Register.R1, Register.FP),
    compute(Register.R1, "+=", -8),
    call(Helper.PROBE_READ_KERNEL),
)


@dataclass(frozen=True)
class CredentialOffsets:
    """The way to task->cred->fsuid."""

    cred: int
    fsuid: int

    @classmethod
    def read(cls, btf: Btf) -> "CredentialOffsets":
        return cls(btf.offset("task_struct", "cred"), btf.offset("cred", "fsuid"))


@dataclass(frozen=True)
class CgroupOffsets:
    """The way to task->cgroups->dfl_cgrp and its array of ancestors."""

    cgroups: int
    dfl_cgrp: int
    level: int
    ancestors: int
    to_id: tuple[int, ...]  # from an element of the array to that ancestor's id

    @classmethod
    def read(cls, btf: Btf) -> "CgroupOffsets":
        # Linux 6.1 replaced the array of ids with an array of pointers.
        holds_ids = "ancestor_ids" in btf.offsets("cgroup")
        return cls(
            btf.offset("task_struct", "cgroups"),
            btf.offset("css_set", "dfl_cgrp"),
            btf.offset("cgroup", "level"),
            btf.offset("cgroup", "ancestor_ids" if holds_ids else "ancestors"),
            () if holds_ids else (btf.offset("cgroup", "kn"), btf.offset("kernfs_node", "id")),
        )


@dataclass(frozen=True)
class ContainerOffsets:
    """The ways to a task's cgroups' names and owners, its pid namespaces and its root directory."""

    task_to_cgroup: tuple[int, int]
    cgroup_parent: int
    cgroup_to_node: int
    node_id: int
    node_name: int
    node_attributes: int
    attributes_uid: int
    task_pid: int
    pid_level: int
    pid_first_namespace: int  # in an array with an element for each level
    pid_number_bytes: int  # of such an element
    namespace_parent: int
    namespace_inode: int
    namespace_init: int
    task_to_root: tuple[int, int]

    @classmethod
    def read(cls, btf: Btf) -> "ContainerOffsets":
        at = btf.offset
        return cls(
            task_to_cgroup=(at("task_struct", "cgroups"), at("css_set", "dfl_cgrp")),
            cgroup_parent=at("cgroup_subsys_state", "parent"),  # a cgroup begins with one
            cgroup_to_node=at("cgroup", "kn"),
            node_id=at("kernfs_node", "id"),
            node_name=at("kernfs_node", "name"),
            node_attributes=at("kernfs_node", "iattr"),
            attributes_uid=at("kernfs_iattrs", "ia_uid"),
            task_pid=at("task_struct", "thread_pid"),
            pid_level=at("pid", "level"),
            pid_first_namespace=at("pid", "numbers") + at("upid", "ns"),
            pid_number_bytes=btf.size("upid"),
            namespace_parent=at("pid_namespace", "parent"),
            namespace_inode=at("pid_namespace", "ns") + at("ns_common", "inum"),
            namespace_init=at("pid_namespace", "child_reaper"),
            task_to_root=(at("task_struct", "fs"), at("fs_struct", "root") + at("path", "dentry")),
        )


@dataclass(frozen=True)
class Features:
    """How the guard finds a caller's cgroups and uids on this kernel."""

    walk: CgroupOffsets | None  # None: the ancestor helper is there
    credentials: CredentialOffsets | None  # None: only the real uid can be checked
    unreadable_because: str | None = None
    containers: ContainerOffsets | None = None  # None: a container cannot be told from the host


def detect() -> Features:
    has_helper = _loads(*_ANCESTOR_HELPER_TRIAL)
    try:
        if not _loads(*_KERNEL_READ_TRIAL):
            raise BpfError("the kernel forbids probe_read_kernel, as lockdown=confidentiality does")
        btf = Btf.of_kernel()
        walk = None if has_helper else CgroupOffsets.read(btf)
        credentials = CredentialOffsets.read(btf)
    except BpfError as error:
        if error.errno:
            raise  # a passing failure of bpf(2) must not buy a weaker guard
        if not has_helper:
            raise BpfError(f"the kernel has no ancestor cgroup helper, and {error}") from error
        return Features(None, None, str(error))
    try:
        return Features(walk, credentials, containers=ContainerOffsets.read(btf))
    except BpfError as error:
        return Features(walk, credentials, str(error))


def _loads(*body: Line) -> bool:
    code = assemble([*body, move(Register.R0, 1), leave()], {})
    try:
        os.close(syscalls.program_load("gpufence_trial", code))
    except BpfError as error:
        if error.errno != errno.EINVAL:  # the verifier's word for a helper that it does not offer
            raise
        return False
    return True
