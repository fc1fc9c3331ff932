"""What goes on record, and what `log` makes of it."""

import contextlib
import json
import os
import socket
import time

from gpufence import client, protocol
from gpufence.errors import RefusedError
from support.node import GPUFENCE, PROBE, UIDS, UUIDS, Node, one_line

AUDIT_LOG = "/var/log/gpufence/audit.jsonl"


def of_kind(node, event, *options):
    return [each for each in node.log(*options) if each["event"] == event]


def who_had(node, gpu, when):
    answer = json.loads(node.output(GPUFENCE, "log", "--json", "--gpu", gpu, "--at", f"@{when}"))
    return [(each["job"], each["until_is_exact"]) for each in answer["leases"]]


def test_the_story_of_a_preemption(node):
    node.reload("[handover]\ngrace_seconds = 0.5")
    stubborn = "trap '' TERM; echo $$ ready; exec sleep 600"
    run = (GPUFENCE, "run", "--gpus", "1", "--name")
    victim = node.start(*run, "a", "--user", "alice", "sh", "-c", stubborn)
    pid = int(victim.await_output("ready").stdout.split()[0])
    assert node.run(*run, "b", "--user", "bob", "true").returncode == 125
    node.output(*run, "c", "--preempt", "true")
    node.output(GPUFENCE, "quarantine", "1", "--reason", "ECC")
    node.output(GPUFENCE, "resume", "1")

    story = node.log("--gpu", "nvidia3")
    assert [(each["event"], each.get("job")) for each in story] == [
        *(("lease", "a"), ("refusal", "b"), ("evict", "a"), ("end", "a"), ("kill", "a")),
        *(("handover", "a"), ("lease", "c"), ("end", "c"), ("handover", "c")),
        *(("quarantine", None), ("resume", None)),
    ]
    lease, refusal, _, _, kill, handover, newcomer, *_ = story
    assert (lease["user"], lease["gpus"][0]["id"], refusal["user"]) == ("alice", UUIDS[1], "bob")
    assert kill["pids"] == [pid] and newcomer["seconds"] >= 0.5 + handover["seconds"] - 0.002
    assert node.log("--gpu", "0") == [] and len(node.log("--job", "b")) == 1
    assert node.log("--user", "bob") == [refusal] == node.log("--user", UIDS["bob"])
    assert node.log("--since", refusal["time"], "--until", refusal["time"]) == [refusal]
    assert "killed pid" in node.output(GPUFENCE, "log", "--since", "1h")


def test_who_had_a_gpu_when_even_over_a_reboot(node):
    times = [time.time()]
    for name in ("first", "second"):
        node.grant(name, "0")
        times.append(time.time())
        node.release(name)
    node.grant("cut-off", "0")
    times.append(time.time())
    node.stop_daemon()
    node.start_daemon()
    times.append(time.time())
    node.stop_daemon()
    node.sh("rm -r /run/gpufence /sys/fs/bpf/gpufence")
    node.start_daemon()
    assert [who_had(node, "0", when) for when in (*times, time.time())] == [
        *([], [("first", True)], [("second", True)]),
        *([("cut-off", False)], [("cut-off", False)], []),
    ]
    assert who_had(node, "1", times[1]) == []
    assert "The log begins at" in node.output(GPUFENCE, "log", "--at", "yesterday 03:00")


def test_instances_count_for_their_gpu():
    with Node("mig:2") as node:
        node.start_daemon()
        node.grant("a", "0/1/0")
        node.grant("b", "0/2/0")
        node.grant("c", "1")
        now, uuid = time.time(), node.leases()["b"]["gpus"][0]
        had = [[job for job, _ in who_had(node, gpu, now)] for gpu in ("0", "0/1/0", uuid, "1/1/0")]
        assert had == [["a", "b"], ["a"], ["b"], ["c"]]


def test_each_denial_is_reported_once_and_counted_exactly(node):
    node.opens(*["/dev/nvidia1"] * 20)
    node.daemon.await_output("asked for /dev/nvidia1")
    node.opens("/dev/nvidia1", "/dev/nvidia3")
    assert node.daemon.await_output("asked for /dev/nvidia3").stderr.count("/dev/nvidia1") == 1
    node.stop_daemon()
    node.opens(*["/dev/nvidia0"] * 5)
    node.start_daemon()
    denials = of_kind(node, "denial")
    assert sum(each["count"] for each in denials) == 27
    assert {(each["user"], each["cgroup"]) for each in denials} == {
        ("alice", "/user.slice/session.scope")
    }


def test_a_jobs_probing_is_one_record_even_after_it_has_gone(node):
    script = f"for _ in $(seq 50); do {PROBE}; done"
    node.output(
        GPUFENCE, "run", "--gpus", "0", "--name", "a", "--user", "alice", "sh", "-c", script
    )
    denials = of_kind(node, "denial", "--job", "a")
    assert 1 <= len(denials) <= 4 and all(each["in_job"] for each in denials)
    assert sum(each["count"] for each in denials) == 150


def test_a_flood_of_denials_makes_few_records_and_hides_nobody_else(node):
    node.sh("""
        for n in $(seq 300); do
            mkdir /sys/fs/cgroup/flood$n; echo $$ >/sys/fs/cgroup/flood$n/cgroup.procs
            setpriv --reuid alice head -c0 /dev/nvidia0 2>/dev/null || :
        done
    """)
    node.opens("/dev/nvidia1", user="bob")
    flood = of_kind(node, "denial", "--user", "alice")
    assert len(flood) < 25 and sum(each["count"] for each in flood) == 300
    assert [each["files"] for each in of_kind(node, "denial", "--user", "bob")] == [
        ["/dev/nvidia1"]
    ]
    assert "denial" not in node.read(AUDIT_LOG)


def test_subordinate_uids_share_their_owners_ration(node):
    node.write("/etc/subuid", "alice:100000:65536\n")
    node.sh(
        "for n in $(seq 300); do setpriv --reuid $((100000 + n)) head -c0 /dev/nvidia0 || :; done"
    )
    node.opens("/dev/nvidia1", user="bob")
    flood = of_kind(node, "denial", "--user", "alice")
    assert len(flood) < 25 and sum(each["count"] for each in flood) == 300
    assert of_kind(node, "denial", "--user", "bob")[0]["cgroup"]


def test_a_holder_without_a_lease_is_among_those_who_had_a_gpu(bare):
    assert "no audit trail" in bare.output(GPUFENCE, "log", "--summary")
    stranger = bare.hold("/dev/nvidia2")
    bare.start_daemon()
    assert f"pid {stranger.pid} " in bare.output(GPUFENCE, "log", "--at", "now", "--gpu", "0,1")
    stranger.signal(9)
    bare.daemon.await_output("back from quarantine")
    assert "pid" not in bare.output(GPUFENCE, "log", "--at", "now")


def refuse_many(count):
    for number in range(count):
        with contextlib.suppress(RefusedError):
            client.ask(protocol.Grant(name=f"n{number}", gpus="0", cgroup="/" + "x" * 5000))


def test_the_log_keeps_to_its_size_and_never_forgets_a_running_lease(node):
    node.reload("log_megabytes = 1")
    node.grant("old", "1")
    began = time.time()
    node.call(refuse_many, 600)
    node.ask("flush-log")
    sizes = node.sh("stat -c %s /var/log/gpufence/*").split()
    assert len(sizes) == 8 and 2**19 < sum(map(int, sizes)) < 2**20
    records = node.log()
    assert "lease" not in {each["event"] for each in records} and records[-1]["job"] == "n599"
    assert who_had(node, "1", began) == [("old", True)]


def test_a_part_that_a_site_has_rotated_is_still_read(node):
    node.grant("a", "0")
    node.ask("flush-log")
    node.output("mv", AUDIT_LOG, f"{AUDIT_LOG}.1")
    node.release("a")
    assert [each["event"] for each in node.log("--job", "a")] == [
        "lease",
        "end",
        "kept",
        "handover",
    ]


def test_a_full_log_disk_stops_no_job_and_spoils_no_later_record(node):
    node.sh("mount -t tmpfs -o size=4k,mode=700 none /var/log/gpufence")
    for number in range(6):
        node.output(GPUFENCE, "run", "--gpus", "0", "--name", f"j{number}", "true")
    assert "audit trail cannot be written" in node.status()["warnings"][0]
    node.sh("mount -o remount,size=1m /var/log/gpufence")
    node.grant("later", "0")
    result = node.gpufence("log", "--job", "later")
    assert "leased GPU 0" in result.stdout and "1 damaged line" in result.stderr
    assert node.status()["warnings"] == []


def test_the_summary_shows_who_would_have_been_denied_refused_killed_or_renumbered(bare):
    bare.configure('mode = "audit"')
    bare.start_daemon()
    bare.opens("/dev/nvidia0", user="bob", cgroup=bare.cgroup("/system.slice/x.service/worker"))
    orphan = bare.hold("/dev/nvidia2", cgroup=bare.grant("a", "1"))
    bare.grant("b", "1")
    bare.release("a")
    summary = json.loads(bare.output(GPUFENCE, "log", "--summary", "--json"))["summary"]
    assert orphan.running and not any(each["enforced"] for each in summary)
    assert {each["what"]: each["where"] or each["jobs"] for each in summary} == {
        "denial": "/system.slice/x.service",
        "denial-in-job": ["a"],
        "refusal": ["b"],
        "kill": ["a"],
        "renumbering": ["a", "b"],
    }
    assert bare.output(GPUFENCE, "log", "--summary").count("Would have") == 5


_journal = []


def listen_as_the_journal():
    os.makedirs("/run/systemd/journal")
    _journal.append(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    _journal[0].bind("/run/systemd/journal/socket")


def next_entry():
    return _journal[0].recv(1 << 16).decode().splitlines()


def test_the_journal_gets_fields_and_holds_nobody_up_when_it_lags(node):
    node.call(listen_as_the_journal)
    node.grant("a", "0,1")
    fields = {"SYSLOG_IDENTIFIER=gpufence", "GPUFENCE_EVENT=lease", "GPUFENCE_JOB=a"}
    assert fields | {f"GPUFENCE_GPU={uuid}" for uuid in UUIDS[:2]} < set(node.call(next_entry))
    node.call(refuse_many, 600)
    node.ask("flush-log")
    assert "n599" in node.read(AUDIT_LOG)


def test_bad_questions(node):
    assert "unknown GPU '9'" in one_line(node.gpufence("log", "--gpu", "9"))
    assert "cannot read the time" in one_line(node.gpufence("log", "--since", "soon"), 2)
    one_line(node.gpufence("log", "--at", "now", "--summary"), 2)
    assert "only root" in one_line(node.gpufence("log", user="alice"))
    node.sh(f"""echo '{{"format": 2}}' >>{AUDIT_LOG}""")
    assert "newer gpufence" in node.gpufence("log").stderr
