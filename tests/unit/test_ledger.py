import contextlib
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufence import paths, store
from gpufence.errors import RefusedError
from gpufence.ledger import Ledger
from gpufence.model import Cgroup, Lease, ProcessId, State

from .gpus import GPUS


def lease(name, *indices, share=False, path=None, **fields):
    gpus = tuple(GPUS[index] for index in indices)
    shared = tuple(gpu.address for gpu in gpus) if share else ()
    cgroup = Cgroup(ord(name), path or f"/{name}")
    return Lease(name, "grant", 1000, "alice", gpus, (cgroup,), shared, **fields)


def test_all_or_none():
    ledger = Ledger([lease("a", 1, slot="slot1_2")])
    with pytest.raises(RefusedError) as refusal:
        ledger.admit(lease("b", 0, 1))
    assert str(refusal.value) == (
        "cannot lease GPU 1 (GPU-b1223334) to job b: job a (alice, slot1_2) still owns it"
    )
    assert ledger.state_of(GPUS[0]) is State.FREE


def test_a_gpu_is_out_of_use_until_its_lease_is_forgotten():
    ledger = Ledger([lease("a", 0)])
    ledger.end("a")
    assert ledger.state_of(GPUS[0]) is State.CLEARING and ledger.conflicts(lease("b", 0))
    ledger.quarantine("a", "pid 7 will not die")
    assert ledger.end("a").state is ledger.state_of(GPUS[0]) is State.QUARANTINED
    ledger.forget("a")
    assert not ledger.conflicts(lease("b", 0))


def test_a_quarantine_stops_sharers_too():
    ledger = Ledger([lease("a", 0, share=True)])
    assert not ledger.conflicts(lease("b", 0, share=True))
    ledger.quarantine("a", "pid 7 will not die")
    assert "pid 7" in ledger.conflicts(lease("b", 0, share=True))[0].message


def test_nesting_goes_by_whole_path_components():
    ledger = Ledger([lease("a", path="/jobs/1"), lease("b")])
    assert not ledger.conflicts(lease("c", path="/jobs/10"))
    for path in ("/jobs", "/jobs/1", "/jobs/1/step"):
        assert ledger.conflicts(lease("c", path=path))
        with pytest.raises(RefusedError, match="do not nest"):
            ledger.add_cgroup("b", Cgroup(5, path))


STEPS = st.tuples(
    st.sampled_from(["admit", "admit", "end", "forget"]),
    st.sampled_from("abcd"),
    st.sets(st.integers(0, 3)),
    st.booleans(),
)


@given(st.lists(STEPS, max_size=30))
def test_no_unshared_gpu_ever_has_two_owners(steps):
    ledger = Ledger()
    for action, name, indices, share in steps:
        if action == "admit":
            with contextlib.suppress(RefusedError):
                ledger.admit(lease(name, *indices, share=share))
        elif ledger.get(name):
            getattr(ledger, action)(name)
        for one, other in itertools.combinations(ledger, 2):
            assert not set(one.gpus) & set(other.gpus) or (one.shared and other.shared)


def test_it_is_stored_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "LEDGER", tmp_path / "ledger.json")
    monkeypatch.setattr(paths, "LEASED_CGROUPS", tmp_path / "leased-cgroups")
    ledger = Ledger(
        [lease("a", 0, 2, share=True, owner=ProcessId(7, 99)), lease("b", enforced=False)]
    )
    ledger.record_kill("a", [ProcessId(8, 100)])
    ledger.quarantine("a", "pid 8 will not die")
    store.save_ledger(ledger)
    assert list(store.load_ledger()) == list(ledger)
