"""The wrapper and the cron job, built with sanitizers, against a stand-in for the daemon."""

import contextlib
import os
import re
import select
import socket
import subprocess
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpufence import gpulist, protocol
from gpufence.errors import printable
from gpufence.gpu import Mig
from gpufence.model import Quarantine
from gpufence.schedulers.htcondor import advert
from gpufence.schedulers.htcondor.requests import FenceJob
from gpufence_hooks import modes
from support.node import TESTS

from .damage import damaged, raw, write
from .gpus import NODE

# The copy finds these in its working directory, so it needs no root and meets no real daemon.
MOVED = {
    '"/run/gpufence"': '"."',
    '"/etc/gpufence/': '"',
    '"/var/lib/gpufence/': '"last-',
    '"/proc/self/cgroup"': '"cgroup"',
}
# Without PIE, since older sanitizers crash at random under newer kernels' address layout.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-no-pie"]
ENVIRONMENT = {
    "ASAN_OPTIONS": "detect_leaks=0",
    "_CONDOR_AssignedGPUs": "CUDA0",
    "_CONDOR_JOB_PIDS": "7",
    gpulist.CUDA: "host",
}
WELL_FORMED = re.compile(rb"pass|(?i:fenced) ([A-Za-z0-9,:./-]*)(?: ([A-Za-z0-9,:./-]*))?")
SECONDS = 60

REQUEST = FenceJob()
UNNAMED = replace(NODE[4], uuid=None, mig=Mig(None, 1, 0))  # it goes by its PCI address
VARIABLES = st.builds(
    gpulist.variables,
    st.lists(st.sampled_from([*NODE, UNNAMED]), max_size=4, unique=True),
    st.sampled_from(["index", "uuid"]),
)
REPLIES = st.one_of(
    VARIABLES.map(lambda variables: {"variables": variables})
    .map(REQUEST.encode_reply)
    .map(bytes.decode),
    st.sampled_from(["  pass\n", " fenced 0,1 0,1\n", "refused job 7.0 (zoë) has it\n"]),
)
ADS = st.builds(
    advert.cron_output,
    st.just("enforce"),
    st.none() | st.text().map(printable),
    st.lists(st.just(Quarantine(NODE[0], "x" * 3000)), max_size=1),
    st.just(["CUDA0"]),
    st.just(["alice@lab"]),
).map(bytes.decode)


@pytest.fixture(scope="module")
def daemon(scratch):
    """It builds the program too."""
    hooks = TESTS.parent / "hooks"
    found = (*hooks.glob("htcondor/*.[ch]"), *hooks.glob("common/*.[ch]"))
    sources = {each.relative_to(hooks): each.read_text() for each in found}
    for old, new in MOVED.items():
        assert any(old in text for text in sources.values())
        sources = {name: text.replace(old, new) for name, text in sources.items()}
    files = [write(scratch / name, text) for name, text in sources.items()]
    command = [os.environ.get("CC", "cc"), "-std=c11", "-g", *SANITIZERS, "-o", scratch / "wrapper"]
    subprocess.run([*command, *(each for each in files if each.suffix == ".c")], check=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(scratch)  # a socket's path must be short
            listener.bind("socket")
        listener.listen()
        yield listener


@contextlib.contextmanager
def started(scratch, daemon, *arguments):
    with subprocess.Popen(
        [scratch / "wrapper", *arguments],
        cwd=scratch,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
    while select.select([daemon], [], [], 0)[0]:
        daemon.accept()[0].close()


def answer(daemon, process, reply):
    """False if it has gone on without asking."""
    ready = select.select([daemon, process.stdout], [], [], SECONDS)[0]
    assert ready, "it hangs"
    if daemon not in ready:
        return False
    with daemon.accept()[0] as connection, contextlib.suppress(ConnectionError):
        connection.recv(4096)
        connection.sendall(reply)
    return True


def run_job(scratch, daemon, reply, mode="enforce", is_ssh=False):
    """The job's lists of GPUs, or None if it did not run; and what the wrapper said."""
    write(scratch / "mode", f"{mode}\n")
    write(scratch / "cgroup", "0::/job/sshd\n" if is_ssh else "0::/job\n")
    write(scratch / "env.sh", "")
    with started(scratch, daemon, "/usr/bin/env", "-0", "-u", "./sshd_config") as process:
        answer(daemon, process, reply)
        while answer(daemon, process, b"refused it asked again\n"):
            pass
        output, said = process.communicate(timeout=SECONDS)
    assert process.returncode == (0 if output else 125), said
    variables = dict(each.split(b"=", 1) for each in output.split(b"\0")[:-1])
    lists = {name: variables.get(name.encode()) for name in (gpulist.CUDA, gpulist.ROCM)}
    return {k: os.fsdecode(v) for k, v in lists.items() if v is not None} or None, said


@given(VARIABLES, st.integers(0, 20000))
def test_a_job_gets_the_lists_that_the_daemon_sent(scratch, daemon, variables, heartbeats):
    reply = REQUEST.encode_reply({"variables": variables})
    assert run_job(scratch, daemon, protocol.HEARTBEAT * heartbeats + reply) == (variables, b"")


@given(damaged(REPLIES), st.sampled_from(["enforce", "enforce", "audit"]), st.booleans())
@example("fenced 0';reboot;'\n", "enforce", True)
@example("fenced 0 1 2\n", "enforce", False)
@example("fenced 0\0,1\n", "enforce", False)
@example("pass\0word\n", "enforce", False)
@example("refused \x1b[2J\r\n", "enforce", False)
@example("fenced " + "0" * 16376 + "\n", "enforce", True)
def test_only_a_well_formed_reply_lets_a_job_run_or_changes_it(scratch, daemon, text, mode, is_ssh):
    lists, said = run_job(scratch, daemon, raw(text), mode, is_ssh)
    line, is_whole, _ = raw(text).lstrip(b" ").partition(b"\n")
    reply = is_whole and len(line) < 16384 and WELL_FORMED.fullmatch(line)
    sent = zip((gpulist.CUDA, gpulist.ROCM), reply.groups(), strict=True) if reply else ()
    wanted = {name: value.decode() for name, value in sent if value is not None}
    may_run = reply or mode == "audit" or is_ssh
    assert lists == ((wanted or {gpulist.CUDA: "host"}) if may_run else None)
    assert re.fullmatch(b"" if reply or mode == "audit" else rb"gpufence: [^\0-\x1f\x7f]*\n", said)
    script = re.sub(r"(?m)^unset [A-Z_]+\n", "", (scratch / "env.sh").read_text())
    exports = [f"export {name}='{value}'" for name, value in wanted.items() if is_ssh]
    assert sorted(script.splitlines()) == exports


def run_cron(scratch, daemon, stream):
    """What it publishes, up to the end of its own ad for a daemon that is lost."""
    write(scratch / "mode", "enforce\n")
    with started(scratch, daemon, "--startd-cron") as process:
        # It hears of the end only after it has read the rest, which must fit in the pipe.
        assert answer(daemon, process, stream[:60000])
        lines = []
        while not b"".join(lines[-3:-2]).startswith(b'GpufenceProblem = "the daemon '):
            lines.append(process.stdout.readline())
            assert lines[-1], process.stderr.read()
    assert lines[-5] == b"GpufenceReady = false\n"
    return lines


@given(st.lists(ADS, min_size=1, max_size=3))
def test_the_cron_job_passes_each_ad_on(scratch, daemon, ads):
    assert b"".join(run_cron(scratch, daemon, raw("  ".join(ads)))[:-5]) == raw("".join(ads))


@given(damaged(ADS))
@example(protocol.encode_refusal("too many connections").decode())
@example('GpufenceProblem = "' + "x" * 5000 + '"\n')
@example('GpufenceProblem = "$$(x)"\n')
@example("Start = true\n")
def test_the_cron_job_publishes_only_plain_attributes_of_ours(scratch, daemon, stream):
    for line in run_cron(scratch, daemon, raw(stream)):
        assert re.fullmatch(rb'(Gpufence\w* = ([\w.-]+|"[ !#%-\[\]-~]*")|- update:true)\n', line)


@given(damaged(st.sampled_from(['mode = "audit"\n', "\ufeff# x\r\n'mode'='off' # y\r\n"])))
@example("mode = off")
def test_both_kinds_of_hook_read_the_same_mode_from_the_configuration(scratch, daemon, text):
    (scratch / "mode").unlink(missing_ok=True)
    file = write(scratch / "gpufence.toml", text)
    with started(scratch, daemon, "--startd-cron") as process:
        assert answer(daemon, process, b"refused no\n")
        _, line = process.stdout.readline(), process.stdout.readline()
    assert line.decode() == f'GpufenceMode = "{modes.named_in(file) or "enforce"}"\n'
