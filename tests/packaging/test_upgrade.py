"""What the first release stored is whole after an upgrade to the checkout, under running jobs."""

import json
import signal
import time

import pytest

from gpufence.names import Names
from support.node import ALL, GPUFENCE, PROBE, TESTS, UUIDS, WRAPPER, opened, until
from support.pool import OUR_LINES, Pool

RELEASED = TESTS.parent / "build/released/venv/bin"
OLD = str(RELEASED / "gpufence")
PROBE_UNTIL_TOLD = f"until [ -e /run/stop ]; do {PROBE}; sleep 0.05; done"

pytestmark = pytest.mark.slow


def records(node, command, *options):
    return [
        json.loads(line) for line in node.output(command, "log", "--json", *options).splitlines()
    ]


def start_the_release(pool):
    old_wrapper = RELEASED.resolve() / "gpufence-htcondor-wrapper"
    pool.write(WRAPPER, old_wrapper.read_bytes(), 0o755)
    pool.write(
        OUR_LINES, pool.tool(OLD, "integrate", "htcondor").replace(str(old_wrapper), WRAPPER)
    )
    pool.configure('exempt_users = ["root", "condor"]\n[handover]\nkill_seconds = 7\n')
    pool.daemon = pool.start(OLD, "daemon", cgroup="/system.slice/gpufence.service")
    pool.daemon.await_output("armed on")
    pool.start_condor()
    pool.await_ad("GpufenceReady", "true")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_leases_quarantines_and_the_audit_trail_survive(how):
    assert RELEASED.is_dir(), f"{RELEASED} is missing: run `make test-all`"
    with Pool("25") as pool:
        assert pool.opens() == ALL
        stranger = pool.hold("/dev/nvidia1", "bob")
        start_the_release(pool)
        pool.output(OLD, "run", "--gpus", "1", "--name", "over", "true")
        job = pool.submit("probe; pause 1; probe").paused()
        [free] = {0, 1} - {UUIDS.index(pool.leases()[job.id]["gpus"][0])}
        run = ("run", "--gpus", free, "--user", "alice", "--name", "by-hand")
        by_hand = pool.start(OLD, *run, "sh", "-c", PROBE_UNTIL_TOLD)
        outside = pool.start("sh", "-c", PROBE_UNTIL_TOLD, user="bob")
        by_hand.await_output("opened")
        container = pool.cgroup(f"/docker/{'a' * 64}")
        pool.hold("/dev/nvidia0", None, cgroup=container)
        monitor = pool.start("sh", "-c", PROBE_UNTIL_TOLD, cgroup=container)
        pool.output(OLD, "quarantine", "2", "--reason", "Xid 79, café")
        before, trail, then = pool.status(), records(pool, OLD), f"@{time.time()}"
        assert [gpu["state"] for gpu in before["gpus"]] == ["leased"] * 2 + ["quarantined"] * 2
        assert {"start", "lease", "handover", "quarantine", "denial"} <= {r["event"] for r in trail}
        had_them = pool.output(OLD, "log", "--json", "--at", then)

        pool.stop_daemon(how)
        pool.output("install", TESTS.parent / "build/venv/bin/gpufence-htcondor-wrapper", WRAPPER)
        pool.start_daemon()

        after = pool.status()
        kept = [{key: each[key] for key in before["leases"][0]} for each in after["leases"]]
        assert (kept, after["gpus"]) == (before["leases"], before["gpus"])
        assert after["warnings"] == [] and not pool.exists("/run/gpufence/ledger.damaged")
        kept = records(pool, GPUFENCE)
        assert [each for each in kept if each in trail] == trail
        has_them = json.loads(pool.output(GPUFENCE, "log", "--json", "--at", then))
        for lease in has_them["leases"]:
            assert [lease.pop(key) for key in Names._fields] == [None] * 4
        assert has_them == json.loads(had_them)
        assert pool.check("verify")["kinds"] == ["holder-without-lease", "exempt-holder"]
        assert pool.opens(user=None, cgroup=pool.cgroup(f"/docker/{'b' * 64}")) == set()

        pool.write("/run/stop", "")
        assert by_hand.wait().returncode == 0
        for prober, minors in ((by_hand, {(2, 3)[free]}), (outside, set()), (monitor, ALL)):
            seen = opened(prober.wait().stdout)
            assert len(seen) > 3 and all(each == minors for each in seen)
        assert job.resume().finished().opened == [job.minors] * 2 and job.starts == 1

        stranger.signal(signal.SIGKILL)
        pool.output(GPUFENCE, "resume", "2")
        until(lambda: pool.states() == ["free"] * 4, "every GPU to be free")
        pool.await_ad("GpufenceOfflineGPUs", "")
        job = pool.submit("probe; pause 1", gpus=4).paused()
        assert job.opened == [ALL] and pool.leases()[job.id]["submitter"] == "alice@test"

        pool.stop_daemon(how)  # and the way back
        pool.daemon = pool.start(OLD, "daemon", cgroup="/system.slice/gpufence.service")
        pool.daemon.await_output("armed on")
        assert list(pool.leases()) == [job.id] and not pool.exists("/run/gpufence/ledger.damaged")
