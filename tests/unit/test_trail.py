import json
import time
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufence import paths, trail
from gpufence.daemon.rate_limit import RecordLimit
from gpufence.errors import GpufenceError
from gpufence.trail import history, reader, times


@pytest.fixture
def in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield datetime(2026, 3, 29, 12, 0).timestamp()  # the clocks went forward this morning
    time.tzset()


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("03:00", "03-29T01:00:00"),
        ("1:30:15", "03-29T00:30:15"),
        ("13:00", "03-28T12:00:00"),
        ("Yesterday  3:00", "03-28T02:00:00"),
        ("today", "03-28T23:00:00"),
        ("2026-03-01", "02-28T23:00:00"),
        ("2026-03-01 03:00", "03-01T02:00:00"),
        ("2026-03-01T03:00Z", "03-01T03:00:00"),
        ("2026-03-01T03:00:00-05:00", "03-01T08:00:00"),
        ("90m", "03-29T08:30:00"),
        ("-45s", "03-29T09:59:15"),
        ("2 days ago", "03-27T10:00:00"),
        ("now", "03-29T10:00:00"),
    ],
)
def test_times(in_berlin, text, utc):
    assert trail.stamp(times.parse(text, in_berlin)) == f"2026-{utc}.000000Z"


@pytest.mark.parametrize(
    "text", ["", "25:00", "3", "5ms", "@nan", "@1e99", "2026-13-01", "9999999w"]
)
def test_what_is_no_time(text):
    with pytest.raises(GpufenceError, match="write it like"):
        times.parse(text, time.time())


@given(st.text(min_size=1, max_size=3), st.integers(0, 9000), st.integers(0, 300))
def test_a_line_is_bounded_and_plain(piece, length, count):
    text = piece * length
    gpus = [{"id": "GPU-" + "0" * 36, "device": "/dev/nvidia0", "more": "x" * 200}] * count
    line = trail.encode(
        trail.new("lease", text, {"cgroup": text, "gpus": gpus, "files": [text] * 9})
    )
    assert len(line) <= trail.MOST_LINE_BYTES and line[:-1].isascii() and line.count(b"\n") == 1
    record = json.loads(line)
    assert (record["message"], record["gpus"]) == (text, gpus) or record["truncated"]
    assert text.startswith(record["message"]) and trail.moment(record["time"])


def test_damaged_lines_are_counted_and_passed_over(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(paths, "AUDIT_LOG", tmp_path / "audit.jsonl")
    good = trail.new("denial", "good", {})
    bad = [
        good | {"time": "soon"},
        good | {"gpus": [1]},
        good | {"count": "x"},
        {"format": 1},
        [],
        7,
    ]
    lines = [*map(json.dumps, bad), "\0\0\0", json.dumps(good), json.dumps(good)[:30]]
    paths.AUDIT_LOG.write_text("\n".join(lines))
    records = list(reader.read(with_denials=False))
    assert records == [good] and history.summarise(records)[0].count == 1
    assert "8 damaged lines" in capsys.readouterr().err


def test_a_ration_refills_and_many_uids_do_not_multiply_it(monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    limit = RecordLimit()
    assert sum(limit.allows("alice") for _ in range(100)) == 20 and limit.allows("bob")
    clock[0] += 120
    assert sum(limit.allows("alice") for _ in range(100)) == 2
    assert sum(map(limit.allows, range(10_000))) < 200
