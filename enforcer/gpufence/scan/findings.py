"""What a scan finds in one process, and the holder that this makes of it."""

import errno
from dataclasses import dataclass, field, replace

from ..gpu import Device
from ..model import Holder, ProcessId
from ..node import containers, processes


@dataclass
class Found:
    """The wanted devices that one process has."""

    devices: set[Device] = field(default_factory=set)  # open or mapped
    parked: set[Device] = field(default_factory=set)  # in a socket's queue or an io_uring
    is_partial: bool = False  # some of the process could not be read
    may_receive: bool = False  # a descriptor may have left a socket for its table meanwhile

    def add(self, other: "Found") -> None:
        # New sets, because another thread may be reading the old ones.
        self.devices, self.parked = self.devices | other.devices, self.parked | other.parked
        self.is_partial |= other.is_partial
        self.may_receive |= other.may_receive

    def __bool__(self) -> bool:
        return bool(self.devices or self.parked or self.is_partial)


def as_holder(process: ProcessId, found: Found, dying: bool, opaque: bool) -> Holder | None:
    """None if the process has gone."""
    try:
        uids = processes.credentials(process).uids
        command = processes.command_name(process)
        try:
            cgroup = processes.cgroup_path(process).removesuffix(" (deleted)")
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            cgroup = "?"
    except ProcessLookupError:
        return None
    devices = tuple(sorted(found.devices | found.parked))
    parked = tuple(sorted(found.parked - found.devices))
    holder = Holder(process, command, (uids[0], uids[3]), cgroup, devices, dying, opaque)
    return replace(holder, parked=parked, in_container=containers.is_inside(process, cgroup))
