"""The kernel, its mounts, and our privileges."""

import platform
import re
from collections.abc import Iterator
from pathlib import Path

from .. import paths
from ..errors import NodeError
from ..fence import has_bpffs, kernel
from ..findings import Finding, note
from ..scan import kernel as scan
from ..site import UNIFIED, Site

_OLDEST_KERNEL = (5, 10)
_CAPABILITIES = {"CAP_NET_ADMIN": 12, "CAP_SYS_ADMIN": 21, "CAP_PERFMON": 38, "CAP_BPF": 39}
_NEWER_KERNEL = "boot Linux 5.10 or newer, built with CONFIG_CGROUP_BPF and CONFIG_DEBUG_INFO_BTF"


def check(site: Site) -> Iterator[Finding]:
    release = platform.release()
    site.seen["kernel"] = f"Linux {release}"
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_KERNEL:
        yield Finding("old-kernel", f"Linux {release} is older than 5.10", _NEWER_KERNEL)
    if site.hierarchy is None:
        yield Finding("no-cgroup2", "cgroup v2 is not mounted", UNIFIED)
    else:
        site.seen["kernel"] += f", cgroup v2 on {site.hierarchy.root}"
    if not has_bpffs():
        bpffs = paths.PINS.parent
        message = f"no bpffs is mounted on {bpffs}, so the guard could not outlive the daemon"
        yield Finding("no-bpffs", message, f"mount -t bpf bpf {bpffs}")
    if site.is_root:
        yield from _bpf(site)


def _bpf(site: Site) -> Iterator[Finding]:
    try:
        programs = kernel.programs_for(site.hierarchy, "/") if site.hierarchy else []
        abilities = kernel.abilities()
    except NodeError as error:
        if kernel.is_forbidden(error):
            why, fix = _why_forbidden()
            yield Finding("no-privilege", f"{error}, because {why}", fix)
        else:
            yield Finding("old-kernel", str(error), _NEWER_KERNEL)
        return
    site.can_use_bpf = True
    ancestors = "a BTF walk" if abilities.walks_ancestors else "the kernel's helper"
    site.seen["kernel"] += f", ancestors from {ancestors}"
    # A daemon that has not scanned yet would choose as we do.
    site.seen["scan"] = (site.status or {}).get("scan") or scan.choose()[1]
    if why_not := abilities.cannot_read_because:
        yield Finding(
            "real-uid-only",
            f"the guard sees real uids only, because {why_not}: a GPU named as a job's input or "
            "output reaches that job, and root in a container is exempt",
            "boot a kernel that has /sys/kernel/btf/vmlinux, without lockdown=confidentiality",
        )
    for program in programs:
        if not program.allows_others:
            yield Finding(
                "foreign-program",
                f"{program} allows no guard beside it",
                "have the software that attached it use BPF_F_ALLOW_MULTI, or a lower cgroup",
            )
        elif program.cgroup is None:
            yield note("foreign-program", f"{program} can deny GPUs too")


def _why_forbidden() -> tuple[str, str]:
    on_host = "run gpufence on the host, or in a container with --privileged and --cgroupns=host"
    if Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(2**32 - 1)]:
        return "this is a user namespace, whose root has no say over eBPF", on_host
    status = dict(re.findall(r"^(\w+):\s*(\S+)", Path("/proc/self/status").read_text(), re.M))
    held = int(status["CapEff"], 16)
    if missing := [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]:
        return f"this root lacks {', '.join(missing)}, as in a container", on_host
    if status.get("Seccomp", "0") != "0":
        return "a seccomp filter is in force, as in a container", on_host
    return "a security module forbids it", "allow gpufence bpf(2) in the SELinux or AppArmor policy"
