"""What the startd publishes about gpufence, and the START clause that acts on it."""

import re
from collections.abc import Collection, Sequence

from ...model import Quarantine

_MOST_CHARACTERS = 2000

# The slot decides, as it does for the wrapper: a static slot's GPUs go to any job that it runs.
_GETS_NO_GPU = (
    "(TARGET.RequestGPUs ?: 0) <= 0 && "
    '(MY.PartitionableSlot =?= true || ((MY.GPUs ?: 0) <= 0 && (MY.AssignedGPUs ?: "") == ""))'
)
_CAN_BE_FENCED = (
    "MY.GpufenceReady =?= true && "
    '!stringListMember(TARGET.User ?: "-", MY.GpufencePausedUsers ?: "")'
)
START = f"({_GETS_NO_GPU}) || \\\n    ({_CAN_BE_FENCED})"


def cron_output(
    mode: str,
    problem: str | None,
    quarantines: Sequence[Quarantine],
    offline_ids: Collection[str],
    paused_users: Collection[str],
) -> bytes:
    strings = {
        "Mode": mode,
        "Problem": problem or "",
        "QuarantinedGPUs": ",".join(sorted({each.gpu.short_id for each in quarantines})),
        "QuarantineReasons": "; ".join(
            f"{each.gpu.short_id}: {each.reason}" for each in quarantines
        ),
        "OfflineGPUs": ",".join(sorted(offline_ids)),
        "PausedUsers": ",".join(sorted(paused_users)),
    }
    lines = [f"GpufenceReady = {'false' if problem else 'true'}"]
    lines += (f'Gpufence{name} = "{_inert(value)}"' for name, value in strings.items())
    return "\n".join([*lines, "- update:true\n"]).encode()


def _inert(text: str) -> str:
    """Jobs choose some of it. Quotes, backslashes and $$() all mean something to HTCondor."""
    return re.sub(r'[^ -~]|["\\$]', "?", text)[:_MOST_CHARACTERS]
