"""What a node has, to compare before a storm and after it."""

import os
from collections import Counter

from gpufence import paths
from gpufence.fence import Fence
from gpufence.node import processes
from gpufence.node.cgroups import Hierarchy

# The daemon makes each of these once, and keeps it.
_LASTING_FILES = {
    *("denials.json", "ledger.damaged", "run-cgroups", "htcondor-offline"),
    *("slurm", "slurm-drained", "slurm-setups.json"),
}


def stock(status):
    hierarchy = Hierarchy.find()
    rules = Fence(hierarchy).rules()
    files = {str(each.relative_to(paths.RUN)) for each in paths.RUN.rglob("*")} - _LASTING_FILES
    running = filter(None, map(processes.program, processes.everyone()))
    cgroups = list(hierarchy.descendants("/", 8))
    return {
        "leases": [each["name"] for each in status["leases"] + status["waiting"]],
        "states": [each["state"] for each in status["gpus"]],
        "entries in the maps": sorted([*rules.grants]) + sorted(rules.leased | rules.watched),
        "cgroups": sorted(each.path for each in cgroups),
        "frozen cgroups": [each.path for each in cgroups if hierarchy.is_frozen(each)],
        "files": sorted(files),
        "pins": sorted(os.listdir(paths.PINS)),
        "processes": sorted(each.name for each in running),
    }


def differences(before, after):
    counts = ((key, Counter(before[key]), Counter(after[key])) for key in before)
    return [
        f"{key}: {[*(now - then)]} for {[*(then - now)]}"
        for key, then, now in counts
        if now != then
    ]
