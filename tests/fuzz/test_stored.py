"""The ledger, admins' quarantines and the audit trail, and the times that pick from that."""

import contextlib
import io
import json
import math
from dataclasses import asdict
from datetime import datetime, timedelta, timezone
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpufence import paths, store, trail
from gpufence.cli.views import log as view
from gpufence.errors import GpufenceError
from gpufence.ledger import Ledger
from gpufence.model import Cgroup, Holder, Lease, ProcessId, Quarantine, State
from gpufence.report import spans, totals
from gpufence.report.timelines import Timelines
from gpufence.trail import history, moments, reader, sources, times

from .damage import DEEP, HUGE_NUMBER, damaged, damaged_json, promptly, write
from .gpus import NODE

NOW = 1_780_000_000
TEXT = st.sampled_from(["a", "7.0", 'é "\\\n\udcff'])
GPUS = st.sampled_from([*NODE, NODE[0].lost()])
PROCESSES = st.builds(ProcessId, st.integers(1, 2**22), st.integers(0, 2**40))
LEASES = st.builds(
    Lease,
    name=TEXT,
    origin=st.just("run"),
    uid=st.integers(0, 2**32 - 2),
    user=TEXT,
    gpus=st.lists(GPUS, max_size=2).map(tuple),
    cgroups=st.tuples(st.builds(Cgroup, st.integers(1, 2**64 - 1), TEXT)),
    shared=st.sampled_from([(), (NODE[0].key,)]),
    enforced=st.booleans(),
    owner=st.none() | PROCESSES,
    state=st.sampled_from([State.LEASED, State.CLEARING]),
    killed=st.none() | st.just(()) | st.tuples(PROCESSES),
    began=st.floats(0, NOW),
)
HOLDERS = st.builds(Holder, PROCESSES, TEXT, st.just((1, 2)), TEXT, st.just(((195, 0),)))
LEDGERS = st.builds(
    Ledger,
    st.lists(LEASES, max_size=2),
    st.lists(st.builds(Quarantine, GPUS, TEXT, st.tuples(HOLDERS)), max_size=1),
)
QUARANTINES = st.lists(
    st.builds(Quarantine, GPUS, TEXT, by_admin=st.just(True)), min_size=1, max_size=2
)


@pytest.fixture(scope="module", autouse=True)
def files(scratch):
    names = ("LEDGER", "LEASED_CGROUPS", "QUARANTINES", "AUDIT_LOG", "DENIAL_LOG")
    with mock.patch.multiple(paths, STATE=scratch, **{name: scratch / name for name in names}):
        yield


def spoiled(text):
    return damaged(st.just(text)) | damaged_json(st.just(json.loads(text))).map(json.dumps)


def contents(ledger):
    return list(ledger), ledger.quarantines


@given(LEDGERS, st.data())
def test_a_ledger_is_read_as_it_was_saved_or_not_at_all(ledger, data):
    store.save_ledger(ledger)
    assert contents(store.load_ledger(to_act_on=True)) == contents(ledger)
    write(paths.LEDGER, data.draw(spoiled(paths.LEDGER.read_text())))
    with promptly(GpufenceError):
        assert contents(store.load_ledger(to_act_on=True)) == contents(ledger)


@given(QUARANTINES)
def test_quarantines_are_read_as_they_were_saved(quarantines):
    with mock.patch("os.fsync"):
        store.save_admin_quarantines(quarantines)
    assert store.load_admin_quarantines() == quarantines


def quarantine_text(gpu, **changes):
    return json.dumps({"format": 1, "quarantines": [{"gpu": asdict(gpu) | changes, "reason": "x"}]})


@given(GPUS.map(quarantine_text).flatmap(spoiled))
@example(DEEP)
@example(quarantine_text(NODE[0], uuid=7))
@example(quarantine_text(NODE[0], minor=[]))
@example(quarantine_text(NODE[0], drm=None))
@example(quarantine_text(NODE[0], drm=[[1, 2, 3]]))
def test_quarantines_that_were_mended_badly_are_refused_or_work(text):
    write(paths.QUARANTINES, text)
    with promptly(GpufenceError):
        for each in store.load_admin_quarantines():
            assert {each} and str(each.gpu) and trail.of_gpus([each.gpu])
            assert isinstance(each.gpu.followed(NODE).id, str)
            assert {each.covers(gpu) for gpu in NODE} <= {True, False}


def record(event="denial", lease=None, **fields):
    about = trail.of_lease(lease) if lease else {}
    return trail.new(event, "a message", about | fields) | {"time": trail.stamp(NOW)}


RECORDS = st.builds(
    record,
    st.sampled_from(["lease", "handover", "denial", "quarantine", "resume", "start", "use"]),
    st.none() | LEASES,
    count=st.integers(1, 9),
    by_admin=st.booleans(),
    sampled_seconds=st.just(5.0),
    held_seconds=st.just([2.0]),
    submitter=st.just("bob@lab"),
)
GOOD = record(gpus=trail.of_gpus(NODE[:1]))
LINES = RECORDS.map(json.dumps)


@given(st.lists(RECORDS, max_size=3))
def test_records_are_read_as_they_were_written(records):
    paths.AUDIT_LOG.write_bytes(b"".join(map(trail.encode, records)))
    assert list(reader.read()) == records


@given(damaged(LINES) | damaged_json(RECORDS).map(json.dumps))
@example(json.dumps(record(user=[])))
@example(json.dumps(record(job=True)))
@example(json.dumps(record(gpus=[{"id": "x", "mig": 1}])))
@example(json.dumps(record(gpus=[{"id": "x", "mig": {}}])))
@example(json.dumps(record("lease", since="0", gpus=[{"id": "x"}])))
@example(json.dumps(record("quarantine", by_admin=[], gpus=[{"id": "x"}])))
@example(json.dumps(record() | {"time": "0001-01-01T00:00:00.000000+05:00"}))
@example(json.dumps(record(seconds=float("nan"))))
@example(json.dumps(record(count=int(HUGE_NUMBER[:4300]))))
def test_a_damaged_line_hides_no_other_and_breaks_no_view(line):
    write(paths.AUDIT_LOG, f"{line}\n{json.dumps(GOOD)}\n")
    at = trail.stamp(NOW)
    with promptly(GpufenceError), contextlib.redirect_stdout(io.StringIO()):
        with contextlib.redirect_stderr(io.StringIO()):
            records = list(reader.read())
        assert records[-1] == GOOD and json.dumps(records, allow_nan=False)
        for name in ("0", NODE[4].uuid, "renderD131"):
            assert set(map(reader.concerning(name, NODE), records)) <= {True, False}
        view.show_records(records, details=False)
        view.show_summary(history.summarise(records), records[0]["time"], None)
        with contextlib.redirect_stderr(io.StringIO()):
            found = moments.at(reader.lines(), at, at)
            trails = sources.among([paths.AUDIT_LOG])
            amounts = list(spans.amounts(sources.records(trails[0], int), False))
        tenures, held = list(found.tenures.values()), list(found.quarantines.values())
        view.show_tenures(tenures, held, at, records[0]["time"])
        for by in totals.KEYS:
            sums = totals.Totals(by, 0, math.inf, Timelines(NOW - 9, NOW, 4))
            for amount in amounts:
                sums.add(amount)
            assert json.dumps([*sums.rows(), sums.total()], allow_nan=False)


UNITS = {"s": 1, " secs": 1, "m": 60, " Minutes": 60, "h": 3600, " day": 86400, "w": 604800}


@given(st.integers(0, 2000), st.sampled_from(list(UNITS)), st.sampled_from(["{}", "-{}", "{} ago"]))
def test_a_time_ago(count, unit, form):
    assert times.parse(form.format(f"{count}{unit}"), NOW) == NOW - count * UNITS[unit]


@pytest.mark.parametrize("text", ["5ms", "5ms ago", "5 ms ago"])
def test_milliseconds_are_not_taken_for_minutes(text):
    with pytest.raises(GpufenceError, match="write it like"):
        times.parse(text, NOW)


@given(st.integers(0, 2**33), st.integers(-48, 56), st.sampled_from("T "))
def test_a_time_in_any_zone(seconds, quarters, joint):
    text = datetime.fromtimestamp(seconds, timezone(timedelta(minutes=15 * quarters)))
    spellings = (text.isoformat(joint), trail.stamp(seconds), f"@{seconds}")
    assert {times.parse(each, NOW) for each in spellings} == {seconds}


TIMES = ["03:00", "yesterday 3:00:15", "2026-03-01T02:00Z", "2026-03-01 03:00", "1.5h ago", "@1e9"]


@given(damaged(st.sampled_from(TIMES)))
def test_a_damaged_time_is_refused_or_sorts_among_the_records(text):
    with promptly(GpufenceError):
        assert len(trail.stamp(times.parse(text, NOW))) == len(trail.stamp(NOW))
