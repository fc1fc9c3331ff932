"""Reports each new kind of denial once. The kernel counts the repeats."""

import logging

from ..fence import Fence
from .hardware import hardware

_MOST_LINES_AT_ONCE = 32

log = logging.getLogger(__name__)


class DenialLog:
    def __init__(self, fence: Fence) -> None:
        self._fence = fence
        self._seen = fence.denials()

    def report_new(self) -> None:
        current = self._fence.denials()
        new, self._seen = sorted(current - self._seen), current
        names = {file.device: file.path for gpu in hardware.last_seen for file in gpu.files}
        for each in new[:_MOST_LINES_AT_ONCE]:
            log.info(
                "uid %d in cgroup id %d asked for %s without a lease on it",
                each.uid,
                each.cgroup_id,
                names.get((each.major, each.minor), f"device {each.major}:{each.minor}"),
            )
        if len(new) > _MOST_LINES_AT_ONCE:
            log.info("and %d more such denials", len(new) - _MOST_LINES_AT_ONCE)
