"""Who waits, who is refused and who is killed, and when."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from gpufence import store
from gpufence.daemon.audit.usage import UsageRecords
from gpufence.errors import JobEndedError, NodeError, RefusedError
from gpufence.node.gpu_memory import Usage
from gpufence.schedulers.api import Verdict
from gpufence.timeouts import Backoff, now

from . import fake_node


@pytest.fixture
def on_a_node(tmp_path):
    """As a decorator, it runs the coroutine function at once."""
    return lambda test, **settings: fake_node.run(test, tmp_path, **settings)


async def refusal_of(request, kind=RefusedError):
    with pytest.raises(kind) as caught:
        await request
    return str(caught.value), round(now())


def test_a_waiter_gives_up_at_its_deadline_and_the_holder_is_untouched(on_a_node):
    @on_a_node
    async def _(node):
        held = await node.ask("a", 0)
        node.kernel.spawn("/a", 0)
        message, when = await refusal_of(node.ask("b", 0, 1, wait=3600))
        assert "job a (alice) still owns it" in message and when == 3600
        assert node.opens(held) == {0} and node.kernel.signals == []


def test_a_stubborn_victim_is_killed_when_its_grace_is_over(on_a_node):
    @on_a_node
    async def _(node):
        old = await node.ask("a", 0)
        victim = node.kernel.spawn("/a", 0)
        newcomer = node.ask("b", 0, preempt=True)
        await asyncio.sleep(29.9)
        assert node.opens(old) == {0} and not newcomer.done()
        assert node.opens(await newcomer) == {0} and node.opens(old) == set()
        assert node.kernel.signals == [(0, "TERM", victim), (30, "KILL", victim)]
        events = [each["event"] for each in node.records]
        assert events == ["lease", "evict", "end", "kill", "handover", "lease"]


def test_a_victim_that_exits_cuts_its_grace_short(on_a_node):
    @on_a_node
    async def _(node):
        await node.ask("a", 0)
        node.kernel.dies_after["TERM", node.kernel.spawn("/a", 0)] = 4
        await node.ask("b", 0, preempt=True)
        assert round(now()) == 4 and [each[1] for each in node.kernel.signals] == ["TERM"]


@pytest.mark.parametrize(
    ("grace", "requeues", "signals"),
    [(0, True, [(4, "KILL")]), (2, True, [(5, "KILL")]), (2, False, [(3, "TERM"), (5, "KILL")])],
)
def test_a_victims_grace_begins_with_its_schedulers_answer(on_a_node, grace, requeues, signals):
    async def test(node):
        await node.submit("a", Verdict.RUNS, 0)
        node.kernel.spawn("/a", 0)
        node.kernel.send_back_seconds, node.kernel.requeues = 3, requeues
        await node.ask("b", 0, preempt=True)
        assert [each[:2] for each in node.kernel.signals] == signals

    on_a_node(test, grace_seconds=grace)


def test_nobody_is_killed_for_a_preemptor_that_has_gone(on_a_node):
    @on_a_node
    async def _(node):
        old, victim = await node.ask("a", 0), node.kernel.spawn("/a", 0)
        caller = node.kernel.spawn("/login")
        newcomer = node.ask("b", 0, preempt=True, callers=[caller])
        await asyncio.sleep(29)
        node.kernel.exit(caller)
        await refusal_of(newcomer, JobEndedError)
        await asyncio.sleep(600)
        assert node.opens(old) == {0} and node.kernel.is_alive(victim)


GIB = 1 << 30


@pytest.mark.parametrize(
    ("kill_seconds", "shrinks_until", "exits_at", "state", "decided_at"),
    [
        (None, 0, 30, "free", 30),
        (None, 0, 119, "free", 119),
        (None, 0, 121, "quarantined", 120),
        (None, 600, 600, "free", 600),
        (None, 300, 600, "quarantined", 330),
        (10, 600, 9, "free", 9),
        (10, 600, 11, "quarantined", 10),
    ],
)
def test_case_53_an_exit_has_two_minutes_or_more_unless_the_site_says_otherwise(
    on_a_node, kill_seconds, shrinks_until, exits_at, state, decided_at
):
    async def test(node):
        lease = await node.ask("a", 0, 1)
        node.kernel.dies_after["KILL", node.kernel.spawn("/a", 0)] = exits_at
        node.kernel.memory_at = lambda seconds: round(1000 - min(seconds, shrinks_until)) * GIB
        await node.teardowns.release(lease)
        assert node.states()[:2] == [state, "free"] and round(now()) == decided_at
        await asyncio.sleep(exits_at - decided_at + 2)
        assert node.states()[0] == "free"

    on_a_node(test, kill_seconds=kill_seconds)


def test_case_53_a_schedulers_next_job_waits_for_as_long_as_the_exit_goes_on(on_a_node):
    @on_a_node
    async def _(node):
        await node.submit("a", Verdict.HAS_ENDED, 0)
        node.kernel.dies_after["KILL", node.kernel.spawn("/a", 0)] = 900
        node.kernel.memory_at = lambda seconds: round(1000 - seconds) * GIB
        assert node.opens(await node.submit("b", Verdict.RUNS, 0)) == {0} and round(now()) == 900


def test_memory_that_only_wavers_is_no_progress(on_a_node):
    @on_a_node
    async def _(node):
        lease = await node.ask("a", 0)
        node.kernel.dies_after["KILL", node.kernel.spawn("/a", 0)] = None
        node.kernel.memory_at = lambda seconds: round(seconds) % 10 * GIB
        assert await node.teardowns.release(lease) and round(now()) == 120


def test_case_55_memory_that_is_being_freed_beside_a_monitor_is_waited_for(on_a_node):
    @on_a_node
    async def _(node):
        lease = await node.ask("a", 0)
        node.kernel.change(node.kernel.spawn("/login"), devices=(fake_node.CONTROL,))
        await node.scans.tick()
        assert node.kernel.driver_questions == 0
        release = asyncio.ensure_future(node.teardowns.release(lease))
        for left in range(200, -1, -1):
            assert node.states()[0] in ("leased", "clearing")
            node.kernel.usages[0] = Usage(unlisted_bytes=left * GIB)
            await asyncio.sleep(1)
        assert await release == []


@pytest.mark.parametrize(("is_read_after", "state"), [(60, "leased"), (600, "quarantined")])
def test_a_gpu_that_was_open_to_an_unreadable_process_is_not_taken_for_free(
    on_a_node, is_read_after, state
):
    @on_a_node
    async def _(node):
        unread = node.kernel.change(node.kernel.spawn("/login"), opaque=True)
        await node.scans.first_scan(is_unproven=True)
        request = node.ask("a", 0)
        while not (await asyncio.wait([request], timeout=5))[0]:
            node.kernel.change(unread, opaque=now() < is_read_after)
            await node.scans.tick()
        assert node.states()[0] == state and bool(request.exception()) == (state != "leased")
        assert 0 <= now() - min(is_read_after, 120) <= 5


def test_a_restart_beside_an_unreadable_process_or_a_monitor_leaves_free_gpus_free(on_a_node):
    async def test(node):
        node.kernel.change(node.kernel.spawn("/login"), opaque=True, devices=(fake_node.CONTROL,))
        await node.scans.first_scan(is_unproven=False)
        assert node.opens(await node.ask("a", 0)) == {0} and now() == 0
        assert node.kernel.driver_questions == 0

    on_a_node(test, kill_seconds=0)


def test_a_slow_driver_delays_only_the_gpu_that_it_is_asked_about(on_a_node):
    @on_a_node
    async def _(node):
        node.kernel.driver_seconds = 20
        lease = await node.ask("a", 0)
        node.kernel.change(node.kernel.spawn("/login"), devices=(fake_node.CONTROL,))
        release = asyncio.ensure_future(node.teardowns.release(lease))
        await asyncio.sleep(1)
        with node.state.paused():
            await node.scans.first_scan(is_unproven=False)
        assert node.opens(await node.ask("b", 1)) == {1} and now() == 1
        assert await release == [] and round(now()) == 20


def test_case_55_the_keeper_is_found_in_a_crowd_and_its_gpu_stays_out_of_use(on_a_node):
    @on_a_node
    async def _(node):
        lease, kernel = await node.ask("a", 0), node.kernel
        *_, keeper = (
            kernel.change(kernel.spawn("/login"), devices=(fake_node.CONTROL,)) for _ in range(40)
        )
        kernel.usages[0], kernel.driver_seconds = Usage(frozenset([keeper.pid])), 7
        [quarantine] = await node.teardowns.release(lease)
        assert quarantine.reason.startswith(f"pid {keeper.pid} ")
        for state in ("quarantined", "free"):
            for _ in range(4):
                await node.scans.tick()
                await asyncio.sleep(5)
                assert state == "free" or node.states()[0] == state
            assert node.states()[0] == state
            kernel.usages.clear()


def test_a_holder_that_closes_its_gpu_and_keeps_the_memory_frees_nothing(on_a_node):
    @on_a_node
    async def _(node):
        holder = node.kernel.spawn("/login", 0)
        node.kernel.usages[0], node.kernel.driver_seconds = Usage(frozenset([holder.pid])), 3
        await node.scans.tick()
        request = node.ask("a", 0, wait=4)
        node.kernel.change(holder, devices=(fake_node.CONTROL,))
        await node.scans.tick()
        assert "keeps memory on it" in (await refusal_of(request))[0]


def test_a_neighbour_that_is_exiting_is_no_suspect(on_a_node):
    @on_a_node
    async def _(node):
        lease, neighbour = await node.ask("a", 0), await node.ask("b", 1)
        slow = node.kernel.change(node.kernel.spawn("/b"), devices=(fake_node.CONTROL,))
        node.kernel.dies_after["KILL", slow] = 60
        node.state.end(neighbour, "released")
        assert await node.teardowns.release(lease) == [] and node.kernel.driver_questions == 0


@pytest.mark.parametrize(("cpu_seconds", "named_at"), [(0.09, 5), (2, 100)])
def test_at_rest_every_tick_scans_unless_that_is_costly(on_a_node, cpu_seconds, named_at):
    @on_a_node
    async def _(node):
        node.kernel.cpu_seconds = cpu_seconds
        await node.scans.tick()
        node.kernel.spawn("/login", 0)
        while node.states()[0] == "free":
            await asyncio.sleep(5)
            await node.scans.tick()
        assert round(now()) == named_at


def test_a_failed_scan_frees_no_gpu_until_one_succeeds(on_a_node):
    @on_a_node
    async def _(node):
        lease = await node.ask("a", 0)
        node.kernel.scan_fails = True
        [quarantine] = await node.teardowns.release(lease)
        assert "the scanner died" in quarantine.reason and node.opens(lease) == set()
        await asyncio.sleep(3600)
        assert node.states()[0] == "quarantined"
        node.kernel.scan_fails = False
        await asyncio.sleep(6)
        assert node.states()[0] == "free"


def test_a_slow_check_keeps_its_place_and_delays_only_its_rivals(on_a_node):
    @on_a_node
    async def _(node):
        node.kernel.check_seconds = 20
        slow, rival = node.ask("slow", 0), node.ask("rival", 0)
        assert node.opens(await node.ask("other", 1)) == {1} and now() == 0
        assert await refusal_of(rival) == (
            "cannot lease GPU 0 (GPU-a0223334) to job rival: job slow (alice) still owns it",
            20,
        )
        assert node.opens(await slow) == {0}


def test_a_grant_that_cannot_be_written_is_taken_back(on_a_node):
    @on_a_node
    async def _(node):
        kept = await node.ask("a", 0)
        node.kernel.is_full = True
        message, _ = await refusal_of(node.ask("b", 1), NodeError)
        assert message == "cannot fence job b: the map is full" and node.state.failure is None
        assert node.opens(kept) == {0} and node.states()[:2] == ["leased", "free"]


def test_a_request_outlasts_a_pause_that_is_longer_than_its_patience(on_a_node):
    @on_a_node
    async def _(node):
        with node.state.paused():
            request = node.ask("a", 0)
            await asyncio.sleep(600)
            assert not request.done()
        assert node.opens(await request) == {0}


@pytest.mark.parametrize("is_exempt", [True, False])
def test_a_holder_who_may_be_exempt_is_waited_for_and_then_judged(on_a_node, is_exempt):
    @on_a_node
    async def _(node):
        node.undecided_uids = {7}
        node.kernel.spawn("/service", 0, uid=7)
        await node.scans.first_scan(is_unproven=True)
        request = node.ask("a", 0)
        await asyncio.sleep(40)
        assert node.states()[0] == "free" and not request.done()
        node.undecided_uids = set()
        node.state.exempt(frozenset([7] * is_exempt))
        await node.scans.tick()
        if is_exempt:
            assert node.opens(await request) == {0}
        else:
            assert "it is quarantined" in (await refusal_of(request))[0]


@pytest.mark.parametrize(
    ("verdict", "killed_at"),
    [(Verdict.HAS_ENDED, 0), (Verdict.IS_KILLED, 1), (Verdict.IS_UNKNOWN, 30)],
)
def test_a_holder_that_its_scheduler_has_given_up_is_killed_in_time(on_a_node, verdict, killed_at):
    @on_a_node
    async def _(node):
        await node.submit("a", verdict, 0)
        victim = node.kernel.spawn("/a", 0)
        assert node.opens(await node.submit("b", Verdict.RUNS, 0)) == {0}
        assert node.kernel.signals == [(killed_at, "KILL", victim)]


@pytest.mark.parametrize(
    ("verdict", "words", "refused_at"),
    [
        (Verdict.RUNS, "the scheduler gave it to both", 0),
        (Verdict.YIELDS, "still owns it", 40),
        (Verdict.VACATES, "still owns it", 3600),
        (None, "still owns it", 40),
    ],
)
def test_any_other_holder_is_left_alone(on_a_node, verdict, words, refused_at):
    @on_a_node
    async def _(node):
        old = await node.submit("a", verdict, 0)
        node.kernel.spawn("/a", 0)
        node.scheduler.is_silent = verdict is None
        message, when = await refusal_of(node.submit("b", Verdict.RUNS, 0))
        assert words in message and when == refused_at
        assert node.opens(old) == {0} and node.kernel.signals == []


def test_a_job_that_its_scheduler_forgets_ends_after_the_grace_unless_it_is_known_again(on_a_node):
    @on_a_node
    async def _(node):
        async def tick_for(seconds):
            for _ in range(seconds // 5):
                await node.adoption.tick()
                await asyncio.sleep(5)

        await node.submit("a", Verdict.IS_UNKNOWN, 0)
        victim = node.kernel.spawn("/a", 0)
        await tick_for(25)
        node.scheduler.verdicts["a"] = Verdict.RUNS
        await tick_for(5)
        node.scheduler.verdicts["a"] = Verdict.IS_UNKNOWN
        await tick_for(120)
        assert node.kernel.signals == [(25 + 60 + 30, "KILL", victim)]


def test_in_audit_mode_nobody_waits_and_nobody_is_signalled(on_a_node):
    async def test(node):
        first = await node.ask("a", 0)
        node.kernel.spawn("/a", 0)
        assert not (await node.ask("b", 0, preempt=True)).enforced
        await node.teardowns.release(first)
        assert now() == 0 and node.kernel.signals == [] and node.state.ledger.quarantines == ()

    on_a_node(test, mode="audit")


def test_pauses_grow_to_a_limit_and_start_again():
    pauses = Backoff(60, 300)
    assert [pauses.next_seconds() for _ in range(5)] == [60, 120, 240, 300, 300]
    pauses.reset()
    assert pauses.next_seconds() == 60


def test_a_step_that_fails_early_does_not_stop_the_next(on_a_node):
    @on_a_node
    async def _(node):
        held = await node.ask("a", 0)
        request = node.ask("b", 0, wait=60)
        await asyncio.sleep(1)
        with mock.patch.object(
            store, "is_disarmed", side_effect=OSError(24, "Too many open files")
        ):
            node.state.repair()
        await node.teardowns.release(held)
        assert node.opens(await request) == {0}


def test_a_stop_just_after_a_jobs_first_sample_records_no_use(on_a_node):
    @on_a_node
    async def _(node):
        usage = UsageRecords(node.state, bool, SimpleNamespace())
        await node.ask("a", 0)
        usage.follow()
        await asyncio.sleep(0.0005)
        usage.note_scan([])
        await asyncio.sleep(1)
        await usage.stop()
        assert usage.take(node.state.ledger.get("a")) == {}
