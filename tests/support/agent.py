"""Runs on a simulated node, and calls functions there for a test that stays outside."""

import os
import pickle
import pwd
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
SLOWNESS = int(os.environ.get("SLOWNESS", "1"))  # under emulation
PATIENCE_SECONDS = 90 * SLOWNESS
COMPLAINTS = "/dev/shm/event-loop-stalls"

launchers = []  # each may start a command in its own way, or return None
_started = {}


def start(argv, user=None, cgroup=None, env=None, stdin=""):
    def enter():
        if cgroup:
            (CGROUPS / cgroup.lstrip("/") / "cgroup.procs").write_text("0")
        if user:
            account = pwd.getpwnam(user)
            os.setgroups([])
            os.setgid(account.pw_gid)
            os.setuid(account.pw_uid)

    streams = [tempfile.TemporaryFile("a+", dir="/dev/shm", errors="replace") for _ in range(3)]  # noqa: SIM115
    streams[0].write(stdin)
    streams[0].seek(0)
    launched = (launch(argv, streams, env or {}, enter) for launch in launchers)
    process = next(filter(None, launched), None) or subprocess.Popen(
        argv,
        stdin=streams[0],
        stdout=streams[1],
        stderr=streams[2],
        env={**os.environ, **(env or {})},
        cwd="/",
        preexec_fn=enter if user or cgroup else None,
    )
    _started[process.pid] = process, streams
    return process.pid


def result(pid, timeout):
    """Its returncode is None while it runs."""
    process, streams = _started[pid]
    if timeout:
        process.wait(timeout)
    code = process.poll()
    out, err = (
        os.pread(each.fileno(), 1 << 24, 0).decode(errors="replace") for each in streams[1:]
    )
    return subprocess.CompletedProcess(process.args, code, out, err)


def run(argv, **options):
    pid = start(argv, **options)
    outcome = result(pid, PATIENCE_SECONDS)
    for stream in _started.pop(pid)[1]:
        stream.close()
    return outcome


def serve():
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)  # a background test run hands them down ignored
    while True:
        try:
            function, arguments, options = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            answer = True, function(*arguments, **options)
        except Exception as error:
            answer = False, error
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
