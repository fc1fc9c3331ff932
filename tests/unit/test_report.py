"""`report` and `log` over trails whose every figure can be worked out by hand."""

import csv
import gzip
import io
import json
import os
import subprocess

import pytest
from click.testing import CliRunner

from gpufence import paths, trail
from gpufence.cli import gpufence
from support.node import GPUFENCE

MIDNIGHT = 1772323200  # 2026-03-01T00:00Z


def at(hours):
    return trail.stamp(MIDNIGHT + 3600 * hours)


def gpus(*indices):
    return [{"id": f"GPU-{n}", "index": n, "device": None, "pci_address": "x"} for n in indices]


def record(hours, event, **fields):
    return {"format": 1, "time": at(hours), "event": event, **fields, "message": event}


def job(name, user, began, *indices, **more):
    return {"job": name, "user": user, "since": at(began), "gpus": gpus(*indices), **more}


ALICE = job("1.0", "alice", 1, 0, 1, submitter="alice@lab", group="physics", global_id="a#1.0#7")
BOB = job("1.0", "nobody", 2, 2, submitter="bob@lab", group='=cmd|"x"', global_id="b#1.0#8")
OLD = job("9", "alice", 0, 0)
N1 = [
    record(0, "start", quarantined=[]),
    record(1, "lease", **ALICE, seconds=30.0),
    record(2, "lease", **BOB, seconds=0.1),
    record(3, "use", **ALICE, sampled_seconds=7200.0, held_seconds=[7200.0, 0.0]),
    record(4, "quarantine", gpus=gpus(3), by_admin=True),
    record(5, "kill", **ALICE, count=3, enforced=True),
    record(5, "handover", **ALICE, sampled_seconds=7200.0, held_seconds=[7200.0, 7200.0]),
    record(6, "stop"),
    record(9, "start", quarantined=["GPU-3"]),  # a reboot, which bob's job did not outlive
    record(10, "resume", gpus=gpus(3)),
]
# As the first release writes it, with a restart that the job outlives.
N2 = [
    record(0, "lease", **OLD),
    record(1, "start", quarantined=[]),
    record(1, "kept", **OLD),
    record(3, "handover", **OLD),
]
DENIALS = [
    record(2, "denial", user="carol", gpus=gpus(0), count=5, in_job=False, cgroup="/user.slice/c"),
    record(2, "denial", user="alice", gpus=gpus(2), count=9, in_job=True, job="1.0"),
]


def write(path, records, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = b"".join(trail.encode(each | more) for each in records)
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


@pytest.fixture
def trails(tmp_path):
    write(tmp_path / "first/audit.jsonl.1.gz", N1[:4], node="n1")
    write(tmp_path / "first/audit.jsonl", N1[4:], node="n1")
    write(tmp_path / "first/denials.jsonl", DENIALS, node="n1")
    write(tmp_path / "n2/var/log/gpufence/audit.jsonl", N2)
    write(tmp_path / "n2/var/log/gpufence/denials.jsonl", DENIALS)
    return tmp_path


def run(*words, code=0):
    result = CliRunner().invoke(gpufence, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def column(trails, by, name, *options):
    report = json.loads(run("report", "--json", "--by", by, *options, trails).stdout)
    return {row[by]: row[name] for row in report["rows"] if row[name]}


def test_each_key_gets_its_hours(trails):
    assert column(trails, "user", "gpu_hours") == {"alice": 8 + 3, "bob": 4}
    assert column(trails, "node", "gpu_hours") == {"n1": 12, "n2": 3}
    assert column(trails, "job", "gpu_hours") == {"a#1.0#7": 8, "b#1.0#8": 4, "9": 3}
    assert column(trails, "gpu", "gpu_hours") == {"n1:0": 4, "n1:1": 4, "n1:2": 4, "n2:0": 3}
    assert column(trails, "group", "gpu_hours")["physics"] == 8


def test_the_other_columns(trails):
    assert column(trails, "gpu", "held_share") == {"n1:0": 1, "n1:1": 0.5}
    assert column(trails, "job", "unheld_hours") == {"a#1.0#7": 2}
    assert column(trails, "gpu", "quarantine_hours") == {"n1:3": 6}
    assert column(trails, "user", "denials") == {"carol": 10}
    total = json.loads(run("report", "--json", "--by=gpu", trails).stdout)["total"]
    names = ("jobs", "waits", "wait_seconds", "kills", "held_share")
    assert [total[each] for each in names] == [3, 1, 30, 3, 0.75]


def test_only_the_time_asked_about_counts(trails):
    window = ("--since", at(2.5), "--until", at(4.5))
    assert column(trails, "user", "gpu_hours", *window) == {"alice": 4 + 0.5, "bob": 2}
    assert column(trails, "user", "jobs", *window) == {"alice": 2, "bob": 1}
    assert column(trails, "node", "quarantine_hours", *window) == {"n1": 0.5}
    assert column(trails, "user", "kills", *window) == {}


def test_a_second_copy_adds_nothing_and_other_files_are_named_and_skipped(trails):
    before = run("report", "--csv", trails).stdout
    write(trails / "again/audit.jsonl", N1[4:6], node="n1")
    write(trails / "newer.jsonl", N2, format=2)
    (trails / "notes.txt").write_bytes(b"\xff\xfenot a trail\n")
    (trails / "cut.jsonl.gz").write_bytes(gzip.compress(b"x" * 99)[:15])
    os.mkfifo(trails / "pipe")
    result = run("report", "--csv", trails, trails / "first")
    assert result.stdout == before
    assert all(f"/{name}" in result.stderr for name in ("newer.jsonl", "notes.txt", "cut.", "pipe"))
    assert "no audit trail in" in run("report", trails / "notes.txt", code=1).stderr


def test_a_whole_copy_counts_although_it_is_compressed(tmp_path):
    write(tmp_path / "monday/audit.jsonl", N1[:3], node="n1")
    write(tmp_path / "friday/audit.jsonl.1.gz", N1, node="n1")
    assert column(tmp_path, "node", "gpu_hours") == {"n1": 12}


def test_a_denial_of_several_gpus_is_shared_among_them(tmp_path):
    write(tmp_path / "n1.jsonl", [DENIALS[0] | {"gpus": gpus(0, 1), "count": 6}])
    assert column(tmp_path, "gpu", "denials") == {"n1:0": 3, "n1:1": 3}


def test_downtime_is_not_counted_although_the_new_daemon_writes_before_its_start(tmp_path):
    early = record(9, "quarantine", gpus=gpus(3), by_admin=False)
    start = record(9.01, "start", quarantined=["GPU-3"], began=at(8.99))
    write(tmp_path / "n1.jsonl", [N2[0], record(1, "stop"), early, start])
    assert column(tmp_path, "node", "gpu_hours") == {"n1": 1}


def test_a_group_that_is_found_later_gets_the_whole_lease(tmp_path):
    named = OLD | {"group": "physics"}
    leased = record(0, "lease", **OLD, seconds=30.0)
    write(
        tmp_path / "n1.jsonl", [leased, record(1, "kept", **named), record(3, "handover", **named)]
    )
    assert column(tmp_path, "group", "wait_seconds") == {"physics": 30}
    assert column(tmp_path, "group", "gpu_hours") == {"physics": 3}
    assert column(tmp_path, "group", "jobs") == {"physics": 1}


def test_a_users_text_is_no_formula(trails):
    header, *rows = csv.reader(io.StringIO(run("report", "--csv", "--by=group", trails).stdout))
    assert header[:3] == ["group", "jobs", "gpu_hours"]
    assert [row[:3] for row in rows[:2]] == [["physics", "1", "8"], ['\'=cmd|"x"', "1", "4"]]


@pytest.mark.parametrize(
    ("by", "line"),
    [
        ("user", "█████████░░░"),
        ("gpu", "n1:1  4.0    50%   ····░░░░░░░░████████····················"),
        ("gpu", "n1:3  0      -     ················xxxxxxxxxxxxxxxxxxxxxxxx"),
    ],
)
def test_a_terminal_gets_bars_and_timelines_in_80_columns(trails, by, line):
    command = ["script", "-qec", f"{GPUFENCE} report --by {by} {trails}", "/dev/null"]
    environment = os.environ | {"COLUMNS": "80", "TERM": "dumb", "LC_ALL": "C.UTF-8"}
    shown = subprocess.check_output(command, env=environment, stdin=subprocess.DEVNULL).decode()
    assert line in shown and "not the same as busy" in " ".join(shown.split()), shown
    assert max(map(len, shown.splitlines())) <= 80


def test_a_summary_of_many_nodes(trails):
    summary = json.loads(run("log", "--summary", "--json", trails).stdout)["summary"]
    [carol] = (each for each in summary if each["what"] == "denial")
    assert (carol["user"], carol["count"], carol["nodes"]) == ("carol", 10, ["n1", "n2"])
    assert "n1, n2" in run("log", "--summary", trails).stdout


@pytest.fixture
def own_trail(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "SOCKET", tmp_path / "no-socket")
    monkeypatch.setattr("gpufence_hooks.link.RUN", tmp_path)
    monkeypatch.setattr(paths, "DENIAL_LOG", tmp_path / "denials.jsonl")
    monkeypatch.setattr(paths, "AUDIT_LOG", tmp_path / "audit.jsonl")
    return lambda records: write(paths.AUDIT_LOG, records)


def jobs_at(hours):
    found = json.loads(run("log", "--json", "--at", at(hours)).stdout)
    return {each["user"]: (each["until"], each["until_is_exact"]) for each in found["leases"]}


def test_who_had_the_gpus(own_trail):
    own_trail(N1)
    assert jobs_at(0.5) == jobs_at(9.5) == {}
    assert jobs_at(3) == {"alice": (at(5), True), "nobody": (at(9), False)}
    own_trail(N2[2:])
    assert jobs_at(0.5) == {"alice": (at(3), True)}


def test_the_first_releases_repeat_of_a_lease_that_has_just_ended(own_trail):
    own_trail([*N2, record(3, "kept", **OLD), record(9, "stop")])
    assert jobs_at(5) == {} and column(paths.AUDIT_LOG, "job", "gpu_hours") == {"9": 3}


def test_case_68_the_clock_steps_back_between_two_leases(own_trail):
    early, late = job("a", "alice", 10, 0), job("b", "bob", 8.5, 1)
    records = [record(10, "lease", **early), record(8.5, "lease", **late)]
    own_trail(records)
    assert set(jobs_at(9)) == {"alice", "bob"}
    own_trail([*records, record(9.5, "handover", **early), record(11, "handover", **late)])
    assert jobs_at(9) == {"alice": (at(9.5), True), "bob": (at(11), True)}
    assert set(jobs_at(8.4)) == {"alice"}
    assert column(paths.AUDIT_LOG, "user", "gpu_hours") == {"alice": 1, "bob": 2.5}


def test_cases_65_and_66_in_the_log(own_trail):
    def jobs(*options):
        lines = run("log", "--json", *options).stdout.splitlines()
        return {json.loads(line).get("global_id") for line in lines}

    own_trail(N1)
    for options in (["--user=bob"], ["--user=bob@lab"], ["--user=nobody"], ["--job=b#1.0"]):
        assert jobs(*options) == {"b#1.0#8"}
    assert jobs("--job=1.0", "--user=alice") == jobs("--job=a#1.0#7") == {"a#1.0#7"}
    assert "a#1.0#7 (alice), b#1.0#8 (bob)" in run("log", "--job=1.0", code=1).stderr
