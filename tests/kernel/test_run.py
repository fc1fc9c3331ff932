"""`gpufence run` has the manners of env(1) and timeout(1)."""

import signal

import pytest

from support import programs
from support.node import GPUFENCE, PROBE, UIDS, one_line, opened, until
from support.terminal import converse

RUN = (GPUFENCE, "run", "--gpus", "0", "--user", "alice", "--")
WITH_ORPHAN = 'setsid sleep 600 3<>/dev/nvidia2 & echo "$! $$ ready"'


def leftovers(node):
    return node.sh("find /sys/fs/cgroup -name 'gpufence-*'"), node.leases()


def test_the_command_opens_its_gpus_only(node):
    assert opened(node.output(*RUN, PROBE)) == [{2}]
    assert opened(node.output(GPUFENCE, "run", "--gpus", "1,2", PROBE)) == [{3, 0}]
    assert opened(node.output(GPUFENCE, "run", "--gpus", "none", PROBE)) == [set()]
    assert leftovers(node) == ("", {})


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", "exit 42"], 42),
        (["sh", "-c", "kill -USR1 $$"], -signal.SIGUSR1),
        (["sh", "-c", "kill -KILL $$"], -signal.SIGKILL),
        (["/etc/passwd"], 126),
        (["/no/such/command"], 127),
    ],
)
def test_exit_status(node, command, status):
    assert node.run(*RUN, *command).returncode == status
    assert leftovers(node) == ("", {})


def test_a_refusal_is_125_and_starts_nothing(node):
    node.grant("a", "1")
    for options in (["--gpus", "9"], ["--gpus", "1"], ["--gpus", "0", "--user", "no-one"], []):
        one_line(node.gpufence("run", *options, "--", "touch", "/run/started"), 125)
    assert "only root" in one_line(node.gpufence("run", "--gpus", "0", "true", user="bob"), 125)
    nested = node.gpufence("run", "--gpus", "0", GPUFENCE, "run", "--gpus", "2", "true")
    assert "do not nest" in one_line(nested, 125)
    assert not node.exists("/run/started") and leftovers(node)[0] == ""


def test_the_user(node):
    node.sh("echo extra:x:61100:alice >>/etc/group")
    uid = UIDS["alice"]
    assert (
        node.output(*RUN, "sh", "-c", "id -u; id -G; echo $USER") == f"{uid}\n{uid} 61100\nalice\n"
    )


def test_the_command_inherits_what_it_would_from_env(node):
    def inherited(*launcher):
        launch = 'trap "" HUP; umask 027; cd /etc; exec env -i A="b\nc" "$@" 7</etc/passwd'
        shell = "cat; pwd; umask; ls /proc/self/fd; env"
        return [
            node.output("sh", "-c", launch, "sh", *launcher, *command, stdin="typed\n")
            for command in (
                ["/bin/sh", "-c", shell],
                ["/bin/grep", "^Sig[BI]", "/proc/self/status"],
            )
        ]

    def lines(outputs):
        return sorted("".join(outputs).splitlines())

    fenced = inherited(GPUFENCE, "run", "--gpus", "0")
    assert lines(fenced) == lines(inherited("CUDA_VISIBLE_DEVICES=0"))


def test_the_callers_own_device_rules_still_apply(node):
    node.call(programs.attach_denial, node.cgroup("/service"), 3, programs.ALLOW_MULTI)
    assert opened(node.output(GPUFENCE, "run", "--gpus", "0,1", PROBE, cgroup="/service")) == [{2}]


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1", "QUIT"])
def test_signals_pass_through(node, name):
    run = node.start(*RUN, "sh", "-c", f"trap 'exit 9' {name}; echo ready; sleep 600 & wait")
    run.await_output("ready")
    run.signal(signal.Signals[f"SIG{name}"])
    assert run.wait().returncode == 9


def test_the_terminal_passes_through_and_ctrl_c_arrives_once(node):
    script = """
        trap 'echo interrupted; seen=1' INT
        stty size; printf 'name? '; read -r name </dev/tty; echo "hello $name"
        until [ "$seen" ]; do sleep 0.05; done  # dash can miss a signal just before a read
        while ! read -r line; do :; done; echo "then $line"
    """
    steps = [("name? ", "alice\n"), ("hello alice", "\x03"), ("interrupted", "bye\n")]
    screen, status = node.call(converse, [*RUN, "sh", "-c", script], steps)
    assert "33 111" in screen and "then bye" in screen
    assert (screen.count("interrupted"), status) == (1, 0)


def test_ctrl_z_and_fg(node):
    command = " ".join(RUN) + " sh -c 'echo $((6*7)); read -r line; echo got-$line; exit 5'\n"
    steps = [("prompt:", command), ("42", "\x1a"), ("Stopped", "fg\n"), ("read -r", "it\n")]
    steps.append(("got-it", "exit $?\n"))
    shell = ["env", "PS1=prompt:", "HISTFILE=", "bash", "--norc", "--noediting", "-i"]
    assert node.call(converse, shell, steps)[1] == 5


def test_it_returns_after_teardown(node):
    orphan = int(node.output(*RUN, "sh", "-c", WITH_ORPHAN).split()[0])
    assert not node.is_alive(orphan)


@pytest.mark.parametrize("restart", [False, True])
def test_the_job_ends_if_run_is_killed(node, restart):
    run = node.start(*RUN, "sh", "-c", f"{WITH_ORPHAN}; sleep 600")
    pids = run.await_output("ready").stdout.split()[:2]
    if restart:
        node.stop_daemon()
        node.start_daemon()
    assert all(map(node.is_alive, pids))
    run.signal(signal.SIGKILL)
    until(lambda: leftovers(node) == ("", {}), "teardown")
    assert not any(map(node.is_alive, pids))


def test_the_job_ends_with_run_while_the_daemon_is_down(node):
    run = node.start(*RUN, "sh", "-c", f"trap 'exit 3' TERM; {WITH_ORPHAN}; wait")
    orphan = run.await_output("ready").stdout.split()[0]
    node.stop_daemon()
    run.signal(signal.SIGTERM)
    assert "does not answer" in one_line(run.wait(), 3)
    until(lambda: not node.is_alive(orphan), "the orphan's end")
    node.start_daemon()
    until(lambda: leftovers(node) == ("", {}), "teardown")


def test_a_finished_run_does_not_release_the_next_lease_of_its_name(node):
    run = node.start(
        GPUFENCE, "run", "--gpus", "0", "--name", "a", "sh", "-c", "echo ready; sleep 600"
    )
    run.await_output("ready")
    run.signal(signal.SIGSTOP)
    node.gpufence("release", "a")
    successor = node.start("sleep", "600", cgroup=node.grant("a", "0"))
    run.signal(signal.SIGCONT)
    assert run.wait().returncode == -signal.SIGKILL
    assert successor.running and list(node.leases()) == ["a"]


def test_teardown_after_a_lost_ledger(node):
    run = node.start(*RUN, "sh", "-c", f"trap 'exit 0' TERM; {WITH_ORPHAN}; wait")
    orphan = run.await_output("ready").stdout.split()[0]
    node.stop_daemon()
    node.sh("rm /run/gpufence/ledger.json")
    node.start_daemon()
    run.signal(signal.SIGTERM)
    assert run.wait().returncode == 0
    assert not node.is_alive(orphan) and leftovers(node) == ("", {})


def test_a_hung_daemon_does_not_hang_run(bare):
    bare.configure("[handover]\nkill_seconds = 0")
    bare.start_daemon()
    hang = f"kill -STOP {bare.daemon.pid}; exit 3"
    assert "timed out" in one_line(bare.gpufence("run", "--gpus", "0", "sh", "-c", hang), 3)


@pytest.mark.parametrize("gpus", ["none", "0"])
def test_a_rebuilt_lease_goes_when_its_cgroup_empties(node, gpus):
    job = node.start(GPUFENCE, "run", "--gpus", gpus, "sh", "-c", "echo runs; exec sleep 600")
    job.await_output("runs")
    node.stop_daemon()
    node.output("rm", "/run/gpufence/ledger.json")
    node.start_daemon()
    [lease] = node.leases().values()
    assert lease["origin"] == "recovered"
    job.signal(signal.SIGKILL)
    until(lambda: not node.leases(), "the lease to go")
    assert not node.exists(f"/sys/fs/cgroup{lease['cgroups'][0]}")


def test_a_job_that_ended_before_the_ledger_was_lost_frees_its_gpu(node):
    job = node.start(*RUN, "sh", "-c", "echo runs; exec sleep 600")
    job.await_output("runs")
    node.stop_daemon()
    job.signal(signal.SIGTERM)
    job.await_output("ends when it is back")
    node.output("rm", "/run/gpufence/ledger.json")
    node.start_daemon()
    assert opened(node.output(*RUN, PROBE)) == [{2}]
    assert leftovers(node) == ("", {})
