"""The wrapper by itself. tests/schedulers has it under HTCondor."""

import signal
import socket
import subprocess
import threading

import pytest

from support.node import BIN, GPUFENCE, PROBE, WRAPPER, one_line, opened, until

GPU_JOB = {"_CONDOR_AssignedGPUs": "GPU-a0223334", "CUDA_VISIBLE_DEVICES": "host"}
SHOW = ("/bin/sh", "-c", "echo $CUDA_VISIBLE_DEVICES")


def reply_with(*replies):
    """Stands in for the daemon, to give replies that the real one never would."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("/run/gpufence/socket")
    listener.listen()

    def serve():
        for reply in replies:
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(reply)
        listener.close()

    threading.Thread(target=serve, daemon=True).start()


def stand_in(node, *replies):
    node.sh("mkdir /run/gpufence")
    node.call(reply_with, *replies)


def test_it_is_static():
    headers = subprocess.check_output(
        ["readelf", "-lW", BIN / "gpufence-htcondor-wrapper"], text=True
    )
    assert "LOAD" in headers and "INTERP" not in headers


def test_only_the_variable_changes(bare):
    stand_in(bare, b"fenced 0,1\n", b"fenced 0,1\n")
    launch = 'trap "" HUP; umask 027; exec "$@" 7</etc/passwd'
    shell = ["/bin/sh", "-c", 'cat; umask; ls /proc/self/fd; env; echo "[$0|$1]"', "", "a b"]
    for job in (shell, ["/bin/grep", "^Sig[BI]", "/proc/self/status"]):
        wrapped = bare.output("sh", "-c", launch, "sh", WRAPPER, *job, env=GPU_JOB, stdin="in")
        renumbered = {**GPU_JOB, "CUDA_VISIBLE_DEVICES": "0,1"}
        assert wrapped == bare.output("sh", "-c", launch, "sh", *job, env=renumbered, stdin="in")


@pytest.mark.parametrize(
    ("assigned", "ad", "asks"),
    [
        (None, None, False),
        ("10000", "GPUs = 0\nTotalGPUs = 4\n", False),
        ("a site's word for none", "GPUs = 0\n", False),
        ("CUDA1", None, True),
        ("3", "Cpus = 1\nGPUS = 1\n", True),
        ("10000", "GPUs = 2\n", True),
    ],
)
def test_only_a_job_with_gpus_asks(bare, assigned, ad, asks):
    stand_in(bare, b"fenced 0\n")
    bare.write("/run/machine.ad", ad or "")
    environment = {"CUDA_VISIBLE_DEVICES": "host", "_CONDOR_MACHINE_AD": "/run/machine.ad"}
    if assigned:
        environment["_CONDOR_AssignedGPUS"] = assigned
    assert bare.output(WRAPPER, *SHOW, env=environment) == ("0\n" if asks else "host\n")


def test_it_asks_again_when_the_daemon_restarts_under_it(bare):
    stand_in(bare, b"", b"fenc", b"fenced 0\n")
    assert bare.output(WRAPPER, *SHOW, env=GPU_JOB) == "0\n"


@pytest.mark.parametrize("reply", [b"\n", b"fenced\n", b'{"ok": false}\n', b"x" * 20000])
def test_a_reply_that_it_cannot_read_is_a_refusal(bare, reply):
    stand_in(bare, reply)
    refused = bare.run(WRAPPER, *SHOW, env=GPU_JOB)
    assert "cannot fence" in one_line(refused, 125) and refused.stdout == ""


def test_a_refusal_is_left_where_the_starter_can_read_it(node):
    node.sh("install -d -o alice -m 700 /run/scratch")
    environment = {**GPU_JOB, "_CONDOR_WRAPPER_ERROR_FILE": "/run/scratch/failure"}
    refused = node.run("sh", "-c", f"umask 077; {WRAPPER} {PROBE}", user="alice", env=environment)
    assert "not part of an HTCondor job" in one_line(refused, 125)
    assert node.output("cat", "/run/scratch/failure", user="condor") == refused.stderr
    assert node.run("ls", "/run/scratch", user="bob").returncode != 0


@pytest.mark.parametrize("cgroup", ["/job/sshd", "/job/sshd.slice/sshd.scope"])
def test_a_session_that_joins_a_running_job_never_evicts_it(node, cgroup):
    environment = {**GPU_JOB, "_CONDOR_JOB_PIDS": "42", "_CONDOR_WRAPPER_ERROR_FILE": "/dev/shm/f"}
    session = node.run(WRAPPER, PROBE, user="alice", env=environment, cgroup=node.cgroup(cgroup))
    assert opened(session.stdout) == [set()] and "no GPU" in session.stderr
    assert not node.exists("/dev/shm/f")


def test_disarm_frees_a_job_that_a_hung_daemon_holds_up(node):
    node.daemon.signal(signal.SIGSTOP)
    job = node.start(WRAPPER, *SHOW, user="alice", env=GPU_JOB)
    until(lambda: "socket:" in node.sh(f"ls -l /proc/{job.pid}/fd"), "the request")
    node.output(GPUFENCE, "disarm")
    assert job.wait().stdout == "host\n"


@pytest.mark.parametrize("off", ["disarm", "audit"])
def test_when_not_enforcing_jobs_pass_unchanged_even_with_no_daemon(bare, off):
    bare.configure('mode = "audit"' if off == "audit" else "")
    bare.start_daemon()
    if off == "disarm":
        bare.output(GPUFENCE, "disarm")
    assert bare.output(WRAPPER, *SHOW, user="alice", env=GPU_JOB) == "host\n"
    bare.stop_daemon()
    assert bare.output(WRAPPER, *SHOW, user="alice", env=GPU_JOB) == "host\n"


def test_a_missing_job_ends_but_a_missing_site_wrapper_requeues(bare):
    environment = {"_CONDOR_WRAPPER_ERROR_FILE": "/run/failure"}
    assert "/no/job" in one_line(bare.run(WRAPPER, "/no/job", env=environment), 127)
    assert not bare.exists("/run/failure")
    environment["GPUFENCE_SITE_WRAPPER"] = "/no/site"
    one_line(bare.run(WRAPPER, "/bin/true", env=environment), 125)
    assert "/no/site" in bare.read("/run/failure")
