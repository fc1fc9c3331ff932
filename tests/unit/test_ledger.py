import pytest

from gpufence import paths, store
from gpufence.errors import RefusedError
from gpufence.ledger.waiters import Admitted, Ended, Evicting, Refused, Waiter
from gpufence.ledger.writable import WritableLedger
from gpufence.model import Cgroup, Holder, Lease, ProcessId, State

from .gpus import GPUS
from .queues import advance


def lease(name, *indices, share=False, path=None, **fields):
    gpus = tuple(GPUS[index] for index in indices)
    shared = tuple(gpu.address for gpu in gpus) if share else ()
    cgroup = Cgroup(ord(name), path or f"/{name}")
    return Lease(name, "grant", 1000, "alice", gpus, (cgroup,), shared, **fields)


def holder(cgroup, *indices, **fields):
    devices = tuple((GPUS[index].major, GPUS[index].minor) for index in indices)
    return Holder(ProcessId(8, 100), "train", (1000, 1000), cgroup, devices, **fields)


def never(holder):
    return False


def ask(ledger, wanted, wait=0, **fields):
    ledger.enqueue(Waiter(wanted, deadline=wait, overtime=10, **fields))
    return advance(ledger, 0)


def kinds(decisions):
    return [type(each) for each in decisions]


def test_all_or_none():
    ledger = WritableLedger([lease("a", 1, slot="slot1_2")])
    [refusal] = ask(ledger, lease("b", 0, 1))
    assert refusal.obstacles[0].message == (
        "cannot lease GPU 1 (GPU-b1223334) to job b: job a (alice, slot1_2) still owns it"
    )
    assert ledger.state_of(GPUS[0]) is State.FREE


def test_a_teardown_is_waited_for_but_not_for_ever():
    ledger = WritableLedger([lease("a", 0)])
    ledger.end("a")
    assert ask(ledger, lease("b", 0)) == [] and ledger.next_deadline() == 10
    assert kinds(advance(ledger, 10)) == [Refused]


def test_a_preemption_from_the_signal_to_the_grant():
    ledger = WritableLedger([lease("a", 0), lease("b", 1)])
    assert kinds(ask(ledger, lease("c", 0, 1), grace=5)) == [Evicting] * 2
    assert advance(ledger, 4) == [] and ledger.next_deadline() == 5
    assert kinds(advance(ledger, 5)) == [Ended] * 2
    ledger.clear("a", [], never)
    assert advance(ledger, 6) == []
    ledger.clear("b", [], never)
    assert kinds(advance(ledger, 6)) == [Admitted]


def test_an_eviction_does_not_pass_to_the_next_lease_of_that_name():
    ledger = WritableLedger([lease("a", 0), lease("b", 1)])
    ask(ledger, lease("c", 0, 1), grace=5)
    ledger.forget("a")
    assert list(ledger.waiters[0].evictions) == ["b"]


def test_a_watched_job_is_not_preempted_and_nor_is_its_neighbour_in_vain():
    ledger = WritableLedger([lease("a", 0), lease("b", 1, enforced=False)])
    assert kinds(ask(ledger, lease("c", 0, 1), grace=0)) == [Refused]


def test_a_job_takes_its_alias_only_if_its_name_is_still_taken():
    ledger = WritableLedger([lease("a", 0, path="/old")])
    assert ask(ledger, lease("a", 1), alias="a@1")[0].lease.name == "a@1"
    ledger.end("a")
    ask(ledger, lease("a", 0, path="/new"), alias="a@2")
    ledger.clear("a", [], never)
    assert advance(ledger, 0)[0].lease.name == "a"


def test_a_quarantine_stops_new_sharers_and_spares_those_that_run():
    ledger = WritableLedger([lease("a", 0, share=True), lease("b", 0, share=True)])
    ledger.end("a")
    ledger.clear("a", [holder("/a", 0, dying=True)], never)
    [refusal] = ask(ledger, lease("c", 0, share=True))
    assert "pid 8 (train) of job a (alice) will not die" in refusal.obstacles[0].message
    assert [each.name for each in ledger.live()] == ["b"]


def test_a_holder_stays_named_while_it_is_stuck_in_its_exit():
    ledger = WritableLedger()
    ledger.judge([holder("/login", opaque=True, dying=True)], GPUS, never)
    assert ledger.quarantines == ()
    ledger.judge([holder("/login", 1)], GPUS, never)
    ledger.judge([holder("/login", opaque=True, dying=True)], GPUS, never)
    assert [each.gpu for each in ledger.quarantines] == [GPUS[1]]
    ledger.judge([], [], never)
    assert ledger.quarantines == ()


def test_nesting_goes_by_whole_path_components():
    ledger = WritableLedger([lease("a", path="/jobs/1"), lease("b")])
    assert kinds(ask(ledger, lease("c", path="/jobs/10"))) == [Admitted]
    for path in ("/jobs", "/jobs/1", "/jobs/1/step"):
        with pytest.raises(RefusedError, match="do not nest"):
            ask(ledger, lease("d", path=path), wait=60, grace=0)
        with pytest.raises(RefusedError, match="do not nest"):
            ledger.add_cgroup("b", Cgroup(5, path))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "LEDGER", tmp_path / "ledger.json")
    monkeypatch.setattr(paths, "LEASED_CGROUPS", tmp_path / "leased-cgroups")
    first = lease("a", 0, 2, share=True, owner=ProcessId(7, 99), leftovers=(ProcessId(5, 9),))
    ledger = WritableLedger([first, lease("b", enforced=False, provisional=True)])
    ledger.end("a")
    ledger.record_kill("a", [ProcessId(8, 100)])
    ledger.judge([holder("/login", 1, user="bob")], GPUS, never)
    store.save_ledger(ledger)
    return ledger


def test_it_is_stored_whole(stored):
    loaded = store.load_ledger()
    assert list(loaded) == list(stored) and loaded.quarantines == stored.quarantines != ()


def test_any_one_changed_digit_or_letter_shows(stored):
    good = paths.LEDGER.read_bytes()
    for at in range(len(good)):
        if good[at : at + 1].isalnum() and not good[:at].endswith(b'"format": '):
            paths.LEDGER.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
            with pytest.raises(store.DamagedLedgerError):
                store.load_ledger()
