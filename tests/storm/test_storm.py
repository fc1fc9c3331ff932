"""A short storm, and proof that each of its checks can fail."""

import pytest

from .launch import storm
from .sabotage import BUGS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SEED, LEASES = 1, 800
MUST_HAPPEN = {
    *(f"started by {each}" for each in ("grant", "run", "htcondor", "slurm", "hookless")),
    *(f"started by {each}" for each in ("docker", "rootcontainer")),
    *(f"fault: {each}" for each in ("slow directory", "stalled log disk", "stalled driver")),
    *(f"fault: {each}" for each in ("large bystander", "lost hook configuration")),
    *("fault: reboot", "fault: upgrade", "manner: slow", "quarantines", "drains"),
    *(f"a job {each}" for each in ("preempts", "doubles", "waits", "shares", "follows")),
    *(f"manner: {each}" for each in ("deaf", "orphan", "lazy", "brood", "forks")),
    *(f"fault: {each}" for each in ("hook killed", "daemon killed", "damaged ledger")),
    *(f"fault: {each}" for each in ("daemon killed at a chosen step", "daemon stopped")),
    *(f"fault: {each}" for each in ("daemon restarted", "scanner killed")),
    *(f"fault: {each}" for each in ("hanging scheduler", "full /run", "full log disk")),
    "a map was full",
    "a holder left its lease",
}


def test_no_promise_is_broken():
    report = storm(SEED, LEASES)
    assert not report["violation"], f"{report['violation']}\n{report['log'][-20_000:]}"
    assert not [each for each in MUST_HAPPEN if not report["counts"].get(each)]


@pytest.mark.parametrize("violation", BUGS)
def test_a_planted_bug_is_caught(violation):
    assert violation in (storm(SEED, LEASES // 4, bug=violation)["violation"] or "none")
