"""A change of mode or exemptions, under a daemon that keeps running."""

import signal

from gpufence import client, protocol
from support.node import ALL, GPUFENCE, PROBE, one_line, opened, until

PROBE_UNTIL_TOLD = f"until [ -e /run/stop ]; do {PROBE}; done"
BY_USER = 'exempt_users = ["root", "bob"]'
BY_CGROUP = 'exempt_cgroups = ["/monitor"]'


def test_from_audit_to_enforce_a_stranger_is_found_before_any_grant(bare):
    bare.configure('mode = "audit"')
    daemon = bare.start_daemon()
    watched, stranger = bare.grant("old", "0"), bare.hold("/dev/nvidia3")
    assert bare.opens() == ALL
    bare.configure("")
    assert bare.output(GPUFENCE, "reload") == 'Now: mode = "enforce"\n'
    assert (bare.opens(), bare.opens(cgroup=watched)) == (set(), ALL)
    assert f"pid {stranger.pid}" in one_line(bare.gpufence("run", "--gpus", "1", "true"), 125)
    assert bare.opens(cgroup=bare.grant("new", "2")) == {0}
    assert bare.read("/run/gpufence/mode") == "enforce\n" and daemon.running and stranger.running


def test_a_request_during_the_switch_waits_for_the_scan(bare):
    bare.configure('mode = "audit"')
    bare.start_daemon()
    bare.hold("/dev/nvidia3")
    bare.reload("")
    bare.reload('mode = "audit"')
    scanner = bare.output("pgrep", "-f", "gpufence.scan.worker").strip()
    bare.output("kill", "-STOP", scanner)
    bare.configure("")
    reload = bare.start(GPUFENCE, "reload")
    until(lambda: bare.status()["mode"] == "enforce", "the switch")
    run = bare.start(GPUFENCE, "run", "--gpus", "1", "--name", "early", "true")
    bare.await_waiter("early")
    bare.output("kill", "-CONT", scanner)
    assert "quarantined" in one_line(run.wait(), 125) and reload.wait().returncode == 0


def test_no_change_opens_a_gap(node):
    job, monitor = node.grant("a", "0"), node.cgroup("/monitor")

    def cycle(settings, expectations):
        node.sh("rm -f /run/stop")
        node.reload(settings[-1])
        probers = [
            (node.start("sh", "-c", PROBE_UNTIL_TOLD, user=user, cgroup=cgroup), minors)
            for user, cgroup, minors in expectations
        ]
        for text in settings * 10:
            node.configure(text)
            assert node.call(client.ask, protocol.Reload())["changes"]
        node.write("/run/stop", "")
        for prober, minors in probers:
            seen = opened(prober.wait().stdout)
            assert len(seen) > 3 and all(each == minors for each in seen)

    always = [("alice", job, {2}), ("bob", monitor, ALL)]
    cycle([BY_USER, BY_CGROUP], [*always, ("alice", None, set())])
    cycle([BY_USER, 'mode = "audit"'], always)


def test_a_switch_that_cannot_be_saved_still_scans(bare):
    bare.configure('mode = "audit"')
    bare.start_daemon()
    bare.hold("/dev/nvidia3")
    bare.sh("cd /run/gpufence; rm ledger.json; mkdir -p ledger.json/in-the-way")
    bare.configure("")
    assert "the new settings stand" in one_line(bare.gpufence("reload"))
    bare.sh("rm -r /run/gpufence/ledger.json")
    assert "quarantined" in one_line(bare.gpufence("run", "--gpus", "1", "true"), 125)


def test_a_bad_file_changes_nothing(node):
    node.configure('mode = "audit"\nexempt_users = "bob"')
    assert "nothing has changed" in one_line(node.gpufence("reload"))
    assert "last good settings" in node.status()["warnings"][0]
    node.configure("amd_gpus = []")
    assert "drain the node" in one_line(node.gpufence("reload"))
    node.configure(BY_USER)
    assert "only root" in one_line(node.gpufence("reload", user="alice"))
    assert node.opens() == set() and node.daemon.running


def test_sighup_reloads_and_no_reload_rearms(node):
    assert node.opens(user="bob") == set()
    node.configure(BY_USER)
    assert "waits for: gpufence reload" in node.status()["warnings"][0]
    node.daemon.signal(signal.SIGHUP)
    until(lambda: node.opens(user="bob") == ALL, "the reload")
    node.output(GPUFENCE, "disarm")
    for text in ('mode = "audit"', ""):
        node.reload(text)
        assert node.opens() == ALL and node.read("/run/gpufence/mode") == "disarmed\n"
