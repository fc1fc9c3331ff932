"""Drives the ledger as the daemon does, in any order, with crashes that keep only its file."""

import itertools
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gpufence import paths, store
from gpufence.errors import RefusedError
from gpufence.ledger.waiters import Admitted, Ended, Evicting, Refused, Waiter
from gpufence.ledger.writable import WritableLedger
from gpufence.model import Cgroup, Holder, Lease, ProcessId, Quarantine, State

from .gpus import GPUS
from .queues import advance

OVERTIME, LONGEST_WAIT, GRACE = 3, 20, 5
ANY_GPU = st.sampled_from(GPUS)


def nobody_is_exempt(holder):
    return False


def clash(one, other):
    contested = {gpu.address for gpu in one.gpus} & {gpu.address for gpu in other.gpus}
    return bool(contested - (set(one.shared) & set(other.shared)))


class Node(RuleBasedStateMachine):
    """Its own fields are the world outside the daemon, which a crash leaves as it is."""

    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory(dir="/dev/shm")
        files = {name: Path(self.directory.name, name) for name in ("LEDGER", "LEASED_CGROUPS")}
        self.patch = mock.patch.multiple(paths, **files)
        self.patch.start()
        self.ledger = WritableLedger()
        store.save_ledger(self.ledger)
        self.now = 0
        self.numbers = itertools.count(1)
        self.unanswered = []  # in order of arrival
        self.answered = {}  # the leases that a caller was told it has, by cgroup id
        self.holders = []  # live processes with a GPU open
        self.told_to_go = {}
        self.by_admin = set()

    def teardown(self):
        self.patch.stop()
        self.directory.cleanup()

    def serve(self):
        """The daemon saves before it answers."""
        before = list(self.unanswered)
        decisions = advance(self.ledger, self.now)
        store.save_ledger(self.ledger)
        for decision in decisions:
            match decision:
                case Admitted(waiter, lease):
                    self.unanswered.remove(waiter)
                    self.check_admission(waiter, lease, before)
                    self.answered[lease.cgroups[0].id] = lease
                    self.holders += [self.holder(lease.cgroups[0].path, g) for g in lease.gpus]
                case Refused(waiter, obstacles):
                    self.unanswered.remove(waiter)
                    assert obstacles and self.now >= waiter.deadline
                case Evicting(waiter, victim):
                    assert waiter.grace is not None and clash(waiter.lease, victim)
                    self.told_to_go[waiter, victim.cgroups] = self.now
                case Ended(waiter, victim):
                    assert self.now >= self.told_to_go[waiter, victim.cgroups] + waiter.grace

    def check_admission(self, waiter, lease, arrivals):
        assert lease.gpus == waiter.lease.gpus and not self.by_admin & set(lease.gpus)
        sharers = [each for each in self.ledger if not clash(each, lease)]
        for holder in self.holders:
            if any(map(holder.holds, lease.gpus)):
                assert any(each.covers(holder.cgroup) for each in sharers), holder
        for earlier in arrivals[: arrivals.index(waiter)]:
            may_overtake = waiter.grace is not None and earlier.grace is None
            assert earlier not in self.unanswered or may_overtake or not clash(earlier.lease, lease)

    def holder(self, cgroup, gpu):
        process = ProcessId(next(self.numbers), 0)
        return Holder(process, "train", (1000, 1000), cgroup, ((gpu.major, gpu.minor),))

    def clearing(self):
        return [lease for lease in self.ledger if lease.state is State.CLEARING]

    @rule(
        name=st.sampled_from("abcdef"),
        gpus=st.lists(ANY_GPU, unique=True, max_size=3),
        share=st.booleans(),
        wait=st.sampled_from([0, 2, LONGEST_WAIT]),
        grace=st.sampled_from([None, None, 0, GRACE]),
    )
    def request(self, name, gpus, share, wait, grace):
        number = next(self.numbers)
        shared = tuple(gpu.address for gpu in gpus) if share else ()
        cgroups = (Cgroup(number, f"/{number}"),)
        lease = Lease(name, "grant", 1000, "alice", tuple(gpus), cgroups, shared)
        waiter = Waiter(lease, self.now + wait, OVERTIME, grace)
        try:
            self.ledger.enqueue(waiter)
        except RefusedError as refusal:
            assert f"the name {name} is taken" in str(refusal)
        else:
            self.unanswered.append(waiter)
            self.serve()

    @precondition(lambda self: self.unanswered)
    @rule(data=st.data())
    def hang_up(self, data):
        waiter = data.draw(st.sampled_from(self.unanswered))
        self.unanswered.remove(waiter)
        self.ledger.withdraw(waiter)
        self.serve()

    @precondition(lambda self: self.ledger.live())
    @rule(data=st.data())
    def release(self, data):
        self.ledger.end(data.draw(st.sampled_from(self.ledger.live())).name)
        self.serve()

    @precondition(lambda self: self.clearing())
    @rule(data=st.data(), will_die=st.booleans(), crash=st.booleans())
    def tear_down(self, data, will_die, crash):
        lease = data.draw(st.sampled_from(self.clearing()))
        own = [holder for holder in self.holders if lease.covers(holder.cgroup)]
        self.holders = [holder for holder in self.holders if holder not in own]
        if own and not will_die:
            self.holders.append(Holder(**vars(own[0]) | {"dying": True}))
        self.ledger.record_kill(lease.name, [holder.process for holder in own])
        self.ledger.clear(lease.name, self.holders, nobody_is_exempt)
        if crash:
            self.crash()
        else:
            self.answered.pop(lease.cgroups[0].id, None)
            self.serve()

    @precondition(lambda self: self.ledger.live())
    @rule(data=st.data())
    def pass_a_descriptor_out(self, data):
        for gpu in data.draw(st.sampled_from(self.ledger.live())).gpus[:1]:
            self.holders.append(self.holder("/login", gpu))
        self.scan()

    @precondition(lambda self: self.holders)
    @rule(data=st.data())
    def a_holder_exits(self, data):
        self.holders.remove(data.draw(st.sampled_from(self.holders)))

    @rule()
    def scan(self):
        self.ledger.judge(self.holders, GPUS, nobody_is_exempt)
        for quarantine in self.ledger.quarantines:
            assert quarantine.by_admin or any(each.holds(quarantine.gpu) for each in self.holders)
        self.serve()

    @rule(gpu=ANY_GPU)
    def quarantine_or_resume(self, gpu):
        self.by_admin ^= {gpu}
        if gpu in self.by_admin:
            self.ledger.quarantine(Quarantine(gpu, "test", by_admin=True))
        else:
            self.ledger.lift(gpu, by_admin=True)
        self.serve()

    @rule(seconds=st.integers(1, 10))
    def time_passes(self, seconds):
        """The daemon wakes only when the ledger asks it to."""
        until = self.now + seconds
        while (due := self.ledger.next_deadline()) is not None and due <= until:
            self.now = max(self.now, due)
            self.serve()
        self.now = until

    @rule(unsaved_decisions=st.booleans())
    def crash(self, unsaved_decisions=False):
        if unsaved_decisions:
            advance(self.ledger, self.now + LONGEST_WAIT)
        self.unanswered = []  # each sees its connection close
        stored = store.load_ledger()
        self.ledger = WritableLedger(stored, stored.quarantines)
        for gpu in self.by_admin:
            self.ledger.quarantine(Quarantine(gpu, "test", by_admin=True))

    @invariant()
    def no_unshared_gpu_has_two_owners(self):
        for one, other in itertools.combinations(self.ledger, 2):
            assert not clash(one, other)

    @invariant()
    def no_gpu_is_free_while_it_is_held(self):
        for gpu in GPUS:
            is_held = any(holder.holds(gpu) for holder in self.holders)
            assert not is_held or self.ledger.state_of(gpu) is not State.FREE

    @invariant()
    def no_lease_is_lost_or_made_up(self):
        assert {lease.cgroups[0].id for lease in self.ledger} == self.answered.keys()

    @invariant()
    def no_waiter_is_forgotten(self):
        assert set(self.ledger.waiters) == set(self.unanswered)
        for waiter in self.unanswered:
            assert self.ledger.obstacles_to(waiter), "it could be served"
            assert self.now < max((waiter.deadline, *waiter.evictions.values())) + OVERTIME
            assert self.ledger.next_deadline() is not None

    @invariant()
    def waiters_do_not_deadlock(self):
        for first in self.ledger.waiters[:1]:
            assert not any(each.waiter for each in self.ledger.obstacles_to(first))


TestLedger = Node.TestCase
TestLedger.settings = settings(max_examples=300, stateful_step_count=60)
