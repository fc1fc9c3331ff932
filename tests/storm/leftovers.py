"""What a node has, to compare before a storm and after it."""

import os
import re
from collections import Counter

import psutil

from gpufence import paths
from gpufence.fence import Fence
from gpufence.node.cgroups import Hierarchy

# The daemon makes each of these once, and keeps it.
_LASTING_FILES = {
    *("denials.json", "ledger.damaged", "run-cgroups", "htcondor-offline"),
    *("htcondor-awaited.json", "htcondor-docker"),
    *("slurm", "slurm-drained", "slurm-setups.json"),
}
_WORKERS = Counter(nvml_worker=2, worker=1, pauser=2)  # a pauser for each scheduler


def stock(status):
    hierarchy = Hierarchy.find()
    rules = Fence(hierarchy).rules()
    files = {str(each.relative_to(paths.RUN)) for each in paths.RUN.rglob("*")} - _LASTING_FILES
    cgroups = list(hierarchy.descendants("/", 8))
    return {
        "leases": [each["name"] for each in status["leases"] + status["waiting"]],
        "states": [each["state"] for each in status["gpus"]],
        "entries in the maps": sorted([*rules.grants]) + sorted(rules.leased | rules.watched),
        "cgroups": sorted(each.path for each in cgroups),
        "frozen cgroups": [each.path for each in cgroups if hierarchy.is_frozen(each)],
        "files": sorted(files),
        "pins": sorted(os.listdir(paths.PINS)),
        "processes": _programs(),
    }


def _programs():
    """The daemon starts its workers when it needs them, so one for each task does not count."""
    names = Counter()
    for each in psutil.process_iter(["name", "cmdline"]):
        worker = re.search(
            r"from gpufence\.\w+\.(\w+) import", " ".join(each.info["cmdline"] or ())
        )
        if each.info["cmdline"]:
            names[worker[1] if worker else each.info["name"]] += 1
    return sorted((names - _WORKERS).elements())


def differences(before, after):
    counts = ((key, Counter(before[key]), Counter(after[key])) for key in before)
    return [
        f"{key}: {[*(now - then)]} for {[*(then - now)]}"
        for key, then, now in counts
        if now != then
    ]
