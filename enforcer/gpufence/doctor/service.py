"""The daemon, its configuration file and its guard."""

import contextlib
import stat
from collections.abc import Iterator

from gpufence_hooks import modes

from .. import paths, store
from ..fence import kernel
from ..findings import Finding, note
from ..node import mounts
from ..site import Site
from ..verify import near_misses

_START = "systemctl enable --now gpufence   # or: gpufence daemon"


def check(site: Site) -> Iterator[Finding]:
    site.seen["daemon"] = "running" if site.status else "not running"
    yield from _configuration(site)
    if site.mode == "audit":
        message = "audit mode: nothing is denied; gpufence log --summary shows what would be"
        yield note("audit-mode", message, site.setting("mode", "enforce"))
    if site.mode == modes.OFF and (site.status or site.config.mode == modes.OFF):
        message = "the mode is off: there is no guard, and the hooks pass jobs through"
        fix = site.setting("mode", "audit") if site.status else _to_switch_on(site)
        yield note("off", message, fix)
    elif site.mode == modes.DISARMED:
        message = "gpufence is disarmed, and fences nothing"
        yield Finding("disarmed", message, "systemctl restart gpufence")
    elif not site.status:
        has_begun = (site.has_hooks and bool(site.gpus)) or paths.MODE.exists()
        fix = _START if has_begun or site.mode == modes.AUDIT else _to_switch_on(site)
        is_harmless = not has_begun and not store.read_failure()
        yield Finding("no-daemon", site.silence, fix, is_note=is_harmless)
    if (
        site.can_use_bpf
        and site.hierarchy
        and (foreign := kernel.guard_state(site.hierarchy).foreign)
    ):
        yield Finding("foreign-guard", foreign, "systemctl restart gpufence")
    if site.status:
        yield from near_misses.find()
    if site.status and site.is_root:
        yield from _private_pins()
        yield from (note("daemon-warning", each) for each in site.status["troubles"])


def _to_switch_on(site: Site) -> str:
    return f'mode = "audit"   # first, in {site.config_file}\n{_START}'


def _configuration(site: Site) -> Iterator[Finding]:
    file = site.config_file
    if site.config_fault:
        yield Finding("bad-configuration", site.config_fault, "mend it; then: gpufence reload")
    for path in filter(lambda each: each.exists(), (file, file.parent)):
        status = path.stat()
        is_shared = status.st_mode & stat.S_IWOTH or (
            status.st_gid and status.st_mode & stat.S_IWGRP
        )
        if status.st_uid or (is_shared and not status.st_mode & stat.S_ISVTX):
            message = f"others than root can change {path}, and so exempt themselves"
            yield Finding("open-configuration", message, f"chown root: {path}; chmod go-w {path}")


def _private_pins() -> Iterator[Finding]:
    def bpffs_of(pid: int) -> list[str]:
        return [each.device for each in mounts.table(pid) if each.point == paths.PINS.parent][-1:]

    with contextlib.suppress(OSError, ValueError):
        if bpffs_of(int(paths.LOCK.read_text())) != bpffs_of(1):
            yield Finding(
                "private-bpffs",
                "the daemon has a bpffs of its own, so the guard ends when the daemon does",
                f"mount -t bpf bpf {paths.PINS.parent}   # on the host, before the daemon starts",
            )
