"""The guard's life in the kernel: one link and its maps, pinned so that they outlive us."""

import contextlib
import errno
import os
import resource
from collections.abc import Iterable
from pathlib import Path

from . import program, syscalls
from .asm import assemble
from .containers import Host
from .errors import BpfError
from .features import Features
from .maps import SPECS, Map, MapSpec
from .program import Policy
from .syscalls import closing

PROGRAM_NAME = "gpufence"
LINK_PIN = "guard"
FORMAT = 1  # of the pins. A further map needs no new one, since an older release ignores it.
_FORMAT_PIN = "format"  # a symbolic link, which is all that bpffs offers for text
_TRIAL_CGROUP = "gpufence-trial"


class AttachedElsewhereError(BpfError):
    """The pinned guard is attached to another cgroup than our root."""

    def __init__(self, message: str, cgroup_id: int) -> None:
        super().__init__(message)
        self.cgroup_id = cgroup_id


class Guard:
    """Adopts whatever is pinned in a directory. Changes nothing until it is told to."""

    def __init__(self, pins: Path, root_cgroup: Path) -> None:
        raise_memlock_limit()
        _check_format(pins)
        self._pins = pins
        self._root = root_cgroup
        self._maps = {spec.name: Map(spec, pins) for spec in SPECS}
        # Held open, so that a deleted pin opens no gap while we run.
        self._link = syscalls.open_pinned(pins / LINK_PIN)
        # From another cgroup namespace, every cgroup in the maps would seem to be gone.
        if self._attached_to() and not self.armed:
            raise AttachedElsewhereError(
                f"the guard in {pins} is attached to another cgroup than {root_cgroup}: "
                "run this in the cgroup namespace where it was armed",
                self._attached_to(),
            )

    def map(self, spec: MapSpec) -> Map:
        return self._maps[spec.name]

    @property
    def armed(self) -> bool:
        return self._attached_to() == self._root.stat().st_ino

    @property
    def program_id(self) -> int | None:
        """The id of the program that the link runs. Whoever can open the pin can swap it."""
        return None if self._link is None else syscalls.link_info(self._link).program_id

    def map_ids(self, specs: Iterable[MapSpec]) -> frozenset[int]:
        return frozenset(syscalls.map_id(self.map(spec).fd) for spec in specs)

    def arm(self, policy: Policy, features: Features) -> int:
        """Attach the program, or swap it in atomically where one is attached. Returns its id."""
        fds = {name: table.fd for name, table in self._maps.items()}
        code = assemble(program.build(policy, features, Host.ours(self._root)), fds)
        with closing(syscalls.program_load(PROGRAM_NAME, code)) as program_fd:
            if self._link is not None and self.armed:
                syscalls.link_update(self._link, program_fd)
            else:
                self._attach(program_fd)
            self.pin()
            return syscalls.program_info(program_fd).id

    def pin(self) -> None:
        """Pin whatever is not pinned. The link goes last: it is what a reader looks for."""
        if not self._pins.is_dir():
            self._pins.mkdir(mode=0o700)
        pinned = os.listdir(self._pins)
        if _FORMAT_PIN not in pinned:
            (self._pins / _FORMAT_PIN).symlink_to(str(FORMAT))
        objects = [(table.fd, table.pin_path) for table in self._maps.values()]
        if self._link is not None:
            objects.append((self._link, self._pins / LINK_PIN))
        for fd, path in objects:
            if path.name not in pinned:
                syscalls.pin(fd, path)

    def detach(self) -> None:
        if self._link is not None:
            syscalls.link_detach(self._link)

    def _attached_to(self) -> int:
        return 0 if self._link is None else syscalls.link_info(self._link).cgroup_id

    def _attach(self, program_fd: int) -> None:
        self._check_that_others_stay_in_effect(program_fd)
        (self._pins / LINK_PIN).unlink(missing_ok=True)  # a detached link cannot be revived
        with closing(os.open(self._root, os.O_DIRECTORY)) as root_fd:
            link = _create_link(program_fd, root_fd)
        if self._link is not None:
            os.close(self._link)
        self._link = link

    def _check_that_others_stay_in_effect(self, program_fd: int) -> None:
        """A link silently switches off an ALLOW_OVERRIDE program above it.

        That program's cgroup can lie outside our namespace, where its flags cannot be asked
        for. So attach to an empty cgroup first, and see what drops out.
        """
        trial = self._root / _TRIAL_CGROUP
        trial.mkdir(exist_ok=True)
        try:
            with closing(os.open(trial, os.O_DIRECTORY)) as trial_fd:
                before = set(syscalls.programs_in_effect(trial_fd))
                with closing(_create_link(program_fd, trial_fd)):
                    lost = before.difference(syscalls.programs_in_effect(trial_fd))
        finally:
            trial.rmdir()
        if lost:
            raise BpfError(
                f"attaching would switch off device program {min(lost)}, which other software "
                f"attached with BPF_F_ALLOW_OVERRIDE at or above {self._root}"
            )


def remove(pins: Path) -> bool:
    """Detach and unpin a guard of any version. Returns whether one was attached."""
    link = syscalls.open_pinned(pins / LINK_PIN)
    attached = False
    if link is not None:
        with closing(link):
            attached = syscalls.link_info(link).cgroup_id != 0
            syscalls.link_detach(link)  # unpinning is not enough while a daemon holds it open
    with contextlib.suppress(FileNotFoundError):
        for path in pins.iterdir():
            path.unlink(missing_ok=True)
        pins.rmdir()
    return attached


def _check_format(pins: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        found = os.readlink(pins / _FORMAT_PIN)
        if not found.isdecimal() or int(found) > FORMAT:
            raise BpfError(
                f"{pins} has format {found}, from a newer gpufence; this one reads format {FORMAT}"
            )


def _create_link(program_fd: int, cgroup_fd: int) -> int:
    try:
        return syscalls.link_create(program_fd, cgroup_fd)
    except BpfError as error:
        if error.errno == errno.EPERM and (others := syscalls.programs_in_effect(cgroup_fd)):
            raise BpfError(
                f"{error}: device program {others[0]} of other software allows none beside or "
                "below it; it must be attached with BPF_F_ALLOW_MULTI",
                error.errno,
            ) from error
        raise


def raise_memlock_limit() -> None:
    # Before Linux 5.11 maps count against it. A refusal matters only if a map then fails.
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    for limit in (hard, resource.RLIM_INFINITY):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
