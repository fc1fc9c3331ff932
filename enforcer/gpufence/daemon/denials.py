"""Reports each new kind of denial once. The kernel counts the repeats."""

import logging

from ..fence import Fence

_MOST_LINES_AT_ONCE = 32

log = logging.getLogger(__name__)


class DenialLog:
    def __init__(self, fence: Fence) -> None:
        self._fence = fence
        self._seen = fence.denials()

    def report_new(self) -> None:
        current = self._fence.denials()
        new, self._seen = sorted(current - self._seen), current
        for each in new[:_MOST_LINES_AT_ONCE]:
            log.info(
                "uid %d in cgroup id %d asked for /dev/nvidia%d without a lease on it",
                *(each.uid, each.cgroup_id, each.minor),
            )
        if len(new) > _MOST_LINES_AT_ONCE:
            log.info("and %d more such denials", len(new) - _MOST_LINES_AT_ONCE)
