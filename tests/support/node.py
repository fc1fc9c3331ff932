"""Drives a simulated node from outside, so that nothing on it can freeze or kill the test."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

from . import agent, callers

BIN = Path(sys.executable).parent
TESTS = Path(__file__).parent.parent
GPUFENCE = str(BIN / "gpufence")
RELEASED = str(TESTS.parent / "build/released/venv/bin/gpufence")  # the first release
HOOKS = "/run/hooks"  # copies: users may not reach the checkout
WRAPPER = f"{HOOKS}/gpufence-htcondor-wrapper"
DOCKER_WRAPPER = f"{HOOKS}/gpufence-htcondor-docker"
PROBE = f"{HOOKS}/probe"
UIDS = {"alice": 61001, "bob": 61002, "condor": 61003}

# What `gpufence sim --gpus 4` builds, by index.
MINORS = [2, 3, 0, 1]
UUIDS = [f"GPU-{start}223334-4445-5667-899a-abbccddeeff0" for start in ("a0", "b1", "c2", "d3")]
ALL = {0, 1, 2, 3}

# Any outcome but a descriptor or EPERM is an error, so that a broken node cannot pass for a fence.
_PROBE_SCRIPT = """#!/bin/sh
[ $# -gt 0 ] || set -- /dev/nvidia[0-9]*
line=opened:
for device; do
    if complaint=$( (: 3<>"$device") 2>&1 ); then
        line="$line ${device##*[!0-9]}"
    else
        case $complaint in *"Operation not permitted") ;; *) line="$line ERROR($complaint)" ;; esac
    fi
done
echo "$line"
"""


def opened(output):
    """The minors that each probe in some output could open."""
    lines = [line for line in output.splitlines() if line.startswith("opened:")]
    return [{int(minor) for minor in line.split()[1:]} for line in lines]


def until(condition, what, seconds=30, pause=0.02):
    deadline = time.monotonic() + seconds * agent.SLOWNESS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause)
        pause = max(pause, min(1.2 * pause, 0.2))
    return result


def one_line(result, code=1):
    """The message of a command that failed cleanly."""
    assert result.returncode == code, result
    assert result.stderr.startswith("gpufence: ") and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


class Process:
    def __init__(self, node, pid):
        self.node, self.pid = node, pid

    def wait(self, timeout=agent.PATIENCE_SECONDS):
        return self.node.call(agent.result, self.pid, timeout)

    def peek(self):
        return self.node.call(agent.result, self.pid, 0)

    @property
    def running(self):
        return self.peek().returncode is None

    def signal(self, number):
        self.node.call(os.kill, self.pid, number)

    def await_output(self, text):
        def seen():
            so_far = self.peek()
            assert text in so_far.stdout + so_far.stderr or so_far.returncode is None, so_far
            return so_far if text in so_far.stdout + so_far.stderr else None

        return self.node.until(seen, repr(text))


class Node:
    """It starts with no daemon and no guard. `gpus` is a number, or such as "mig" or "mig:2"."""

    until = staticmethod(until)

    is_warm = False  # see warm.py

    def __init__(self, gpus=4, private=("--net", "--uts", "--ipc")):
        kind, _, count = gpus.partition(":") if isinstance(gpus, str) else ("plain", "", gpus)
        count = None if count == "" else int(count)
        environment = {
            "PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin",
            "PYTHONPATH": str(TESTS),
            "SLOWNESS": str(agent.SLOWNESS),
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "") if kind == "host" else "",
        }
        if self.is_warm:
            from .warm import WarmNode

            self._agent = WarmNode(kind, count, private, environment)
        else:
            serve = [sys.executable, "-c", "from support.agent import serve; serve()"]
            hardware = ["--node", kind, *([] if count is None else ["--gpus", str(count)])]
            simulate = [GPUFENCE, "sim", "--no-daemon", *hardware, "--", *serve]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._agent = subprocess.Popen(
                ["unshare", *private, *simulate], env=environment, **pipes
            )
        self.daemon = None
        self.call(furnish)

    def __enter__(self):
        return self

    def __exit__(self, failure=None, *_):
        try:
            with self._agent.stdin:
                if self.is_warm and not failure and self.exists(agent.COMPLAINTS):
                    raise AssertionError(f"on the event loop:\n{self.read(agent.COMPLAINTS)}")
            self._agent.wait(30 * agent.SLOWNESS)
        finally:
            self._agent.kill()
            self._agent.stdout.close()

    def call(self, function, *arguments, **options):
        pickle.dump((function, arguments, options), self._agent.stdin)
        self._agent.stdin.flush()
        succeeded, value = pickle.load(self._agent.stdout)
        if not succeeded:
            raise value
        return value

    def start(self, *argv, **options):
        return Process(self, self.call(agent.start, [str(word) for word in argv], **options))

    def run(self, *argv, **options):
        return self.call(agent.run, [str(word) for word in argv], **options)

    def output(self, *argv, **options):
        result = self.run(*argv, **options)
        assert result.returncode == 0, result
        return result.stdout

    def sh(self, script, **options):
        return self.output("sh", "-ec", script, **options)

    def gpufence(self, *argv, user=None, **options):
        # The user may read anything, so that the tests pass wherever the checkout is.
        drop = ["setpriv", "--reuid", user, "--regid", user, "--clear-groups"] if user else []
        keep = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"] if user else []
        return self.run(*drop, *keep, GPUFENCE, *argv, **options)

    def write(self, path, content, mode=0o644):
        self.call(
            _write, Path(path), content if isinstance(content, bytes) else content.encode(), mode
        )

    def compile(self, source):
        """A C program from among the tests. Returns its path on the node."""
        program = f"/dev/shm/{Path(source).stem}"
        self.output("cc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", program, TESTS / source)
        return program

    def read(self, path):
        return self.call(Path(path).read_text, errors="replace")

    def exists(self, path):
        return self.call(os.path.exists, path)

    def cgroup(self, path):
        self.call(os.makedirs, f"/sys/fs/cgroup{path}", exist_ok=True)
        return path

    def delegate(self, cgroup):
        """The controllers that Slurm uses, if cgroup v1 has not taken them."""
        folder = f"/sys/fs/cgroup{cgroup}"
        present = {"cpu", "cpuset", "memory"} & set(
            self.read(f"{folder}/cgroup.controllers").split()
        )
        self.sh(f"echo {' '.join(f'+{each}' for each in present)} >{folder}/cgroup.subtree_control")

    def configure(self, text):
        self.write("/etc/gpufence/gpufence.toml", text)

    def start_daemon(self, *prefix, says="armed on", **options):
        options.setdefault("cgroup", "/system.slice/gpufence.service")
        self.daemon = self.start(*prefix, GPUFENCE, "daemon", **options)
        self.daemon.await_output(says)
        return self.daemon

    def overlay(self, *directories):
        """Changes to these then stay on the node."""
        for number, directory in enumerate(directories):
            upper, work = (f"/run/.{name}{number}" for name in ("upper", "work"))
            self.sh(f"mkdir {upper} {work}")
            options = f"lowerdir={directory},upperdir={upper},workdir={work}"
            self.output("mount", "-t", "overlay", "-o", options, "overlay", directory)

    def stop_daemon(self, number=signal.SIGKILL):
        self.daemon.signal(number)
        return self.daemon.wait()

    def ask(self, op, **fields):
        """Sends root's request straight to the daemon, which costs far less than a command."""
        line = json.dumps({"version": 1, "op": op, **fields}).encode() + b"\n"
        reply = json.loads(self.call(callers.exchange, line))
        assert reply.pop("ok"), reply
        return reply

    def status(self, **options):
        """With options, such as a user, it runs the command."""
        if not options:
            return self.ask("status")
        result = self.gpufence("status", "--json", **options)
        assert result.returncode == 0, result
        return json.loads(result.stdout)

    def check(self, *command, code=None, **options):
        """`verify` or `doctor`, as JSON. Its `found` has findings and notes by kind."""
        result = self.gpufence(*command, "--json", **options)
        assert result.stdout, result
        report = json.loads(result.stdout)
        expected = 1 if report["findings"] else 3 if report["unchecked"] else 0
        assert result.returncode == expected and code in (None, expected), result
        assert (report["format"], report["ok"]) == (1, expected == 0)
        report["kinds"] = [each["kind"] for each in report["findings"]]
        report["found"] = {each["kind"]: each for each in report["notes"] + report["findings"]}
        return report

    def log(self, *options):
        lines = self.output(GPUFENCE, "log", "--json", *options).splitlines()
        return [json.loads(line) for line in lines]

    def reload(self, text):
        """Returns the settings that changed."""
        self.configure(text)
        return self.ask("reload")["changes"]

    def states(self):
        return [gpu["state"] for gpu in self.status()["gpus"]]

    def leases(self):
        return {lease["name"]: lease for lease in self.status()["leases"]}

    def grant(self, name, gpus, *flags):
        """Leases a new cgroup, and returns its path. With flags, it runs the command."""
        cgroup = self.cgroup(f"/jobs/{name}")
        if flags:
            self.output(
                GPUFENCE, "grant", "--cgroup", cgroup, "--gpus", gpus, "--name", name, *flags
            )
        else:
            self.ask("grant", cgroup=cgroup, gpus=str(gpus), name=name)
        return cgroup

    def release(self, name):
        assert not self.ask("release", name=name)["quarantined"]

    def opens(self, *devices, user="alice", **options):
        """The minors that a new process can really open."""
        [minors] = opened(self.output(PROBE, *devices, user=user, **options))
        return minors

    def hold(self, device, user="alice", before="", **options):
        """A process that keeps a GPU open."""
        script = f"{before}\nexec 9<>{device}; exec sleep 600"
        process = self.start("sh", "-ec", script, user=user, **options)
        self.until(
            lambda: self.read(f"/proc/{process.pid}/comm") == "sleep\n", f"{device} to be opened"
        )
        return process

    def await_waiter(self, name):
        until(
            lambda: name in [each["name"] for each in self.status()["waiting"]], f"{name} to wait"
        )

    def parent_of(self, pid):
        return int(self.read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1])

    def is_alive(self, pid):
        try:
            return self.read(f"/proc/{pid}/stat").rpartition(")")[2].split()[0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False


def _write(path, content, mode):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)


def furnish():
    os.umask(0o022)
    for database, line in (("passwd", "{0}:*:{1}:{1}::/:/bin/sh"), ("group", "{0}:x:{1}:")):
        path = Path("/etc", database)
        kept = [each for each in path.read_text().splitlines() if each.split(":")[0] not in UIDS]
        path.write_text("\n".join([*kept, *(line.format(*each) for each in UIDS.items()), ""]))
    _write(Path(PROBE), _PROBE_SCRIPT.encode(), 0o755)
    for wrapper in map(Path, (WRAPPER, DOCKER_WRAPPER)):
        _write(wrapper, (BIN / wrapper.name).read_bytes(), 0o755)
