"""From off to enforcing and back, under running jobs and with or without a daemon."""

from support.guest import eventually
from support.node import ALL


def test_case_57_and_off_need_no_daemon_and_no_switch_loses_a_job(cluster, n1):
    def running(user="alice"):
        return cluster.submit("$report; pause 1; $report", "--gres=gpu:1", user=user).paused()

    n1.stop_daemon()
    n1.sh("rm -r /run/gpufence /sys/fs/bpf/gpufence")  # as a reboot does
    n1.configure('mode = "off"')
    cluster.set_up().launch()
    first = running()
    n1.configure('mode = "audit"')
    second = running("bob")
    assert n1.check_health() is None

    n1.configure("")
    n1.start_daemon()
    fenced = running()
    n1.reload('mode = "off"')
    assert fenced.resume().finished().reports == [({2}, "0")] * 2
    eventually(lambda: not n1.status()["armed"], "the guard to go")
    last = running()
    assert last.id not in n1.leases() and n1.check_health() is None

    n1.reload("")
    for position, job in enumerate((first, second, last)):
        assert job.resume().finished().reports == [(ALL, str(position))] * 2
    assert not [each for each in n1.log() if each["event"] in ("refusal", "missed", "kill")]
    assert n1.drain_reason is None
