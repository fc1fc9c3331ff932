"""The demo's cast: unprivileged shells that really open each GPU when they are asked."""

import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass

from .. import paths
from ..errors import NodeError
from ..model import Gpu
from ..node import inventory, python
from ..node.cgroups import Hierarchy
from .node import start_daemon

GPUS = 4
GRACE_SECONDS = 1

_GPUFENCE = python.command("gpufence.cli")
# A shell, because these users may have no right to run the Python that we run.
_OPENER = """
while read -r device; do
    if complaint=$( (: 3<>"$device") 2>&1 ); then echo opened; else echo "$complaint"; fi
done
"""
_VICTIM = """
trap 'echo SIGTERM' TERM; exec 3<>"$1"; echo holding
while :; do sleep 0.05; done 2>/dev/null
"""
_NEWCOMER = """
grep -qs '^State:.[^Z]' /proc/$1/status && echo alive; shift
for device; do (: 3<>"$device") 2>/dev/null && echo "$device"; done; true
"""


@dataclass(frozen=True)
class Actor:
    """One of the demo's jobs or logins."""

    label: str
    uid: int
    job: str | None
    gpus: tuple[int, ...]  # its job's, by index
    clears_variable: bool = False


CAST = (
    Actor("job a", 60101, "a", (0, 1)),
    Actor("job b", 60102, "b", (2,)),
    Actor("job c, variable cleared", 60103, "c", (3,), clears_variable=True),
    Actor("login, in no job", 60104, None, ()),
)

Grid = dict[Actor, set[int]]  # the indices of the GPUs that each could open


@dataclass(frozen=True)
class Refusal:
    """A command that the demo ran, and why it was refused."""

    command: str
    message: str | None  # None if it was granted


@dataclass(frozen=True)
class Preemption:
    """What the demo saw of a preemption."""

    command: str
    victim_got_sigterm: bool
    seconds: float  # until the newcomer had run
    victim_was_alive: bool  # as the newcomer saw it, in its first instruction
    newcomer_opened: set[int]


class Demo:
    """Make it on a simulated node. Its processes end with the node."""

    def __init__(self) -> None:
        self.gpus = inventory.read_gpus()
        self._hierarchy = Hierarchy.find()
        self._shells = {actor: self._start(actor, _OPENER) for actor in CAST}
        self._daemon: subprocess.Popen[bytes] | None = None

    def grid(self) -> Grid:
        return {
            actor: {index for index, gpu in enumerate(self.gpus) if self._opens(actor, gpu)}
            for actor in self._shells
        }

    def fence_jobs(self) -> list[str]:
        """Returns the commands that it ran."""
        paths.CONFIG.write_text(f"[handover]\ngrace_seconds = {GRACE_SECONDS}\n")
        self._daemon = start_daemon()
        commands = [
            f"grant --cgroup {_cgroup(actor)} --gpus {_listed(actor.gpus)} --name {actor.job}"
            for actor in CAST
            if actor.job
        ]
        for command in commands:
            _succeed(*command.split())
        return [f"gpufence {command}" for command in ("daemon &", *commands)]

    def allocate_twice(self, holder: Actor) -> Refusal:
        command = f"run --gpus {holder.gpus[0]} --name d -- true"
        done = _gpufence(*command.split())
        return Refusal(f"gpufence {command}", done.stderr.strip() if done.returncode else None)

    def preempt(self, victim: Actor) -> Preemption:
        """The victim's shell goes with its job, so it is in no later grid."""
        devices = [str(gpu.device) for gpu in self.gpus]
        holder = self._start(victim, _VICTIM, devices[victim.gpus[0]])
        assert holder.stdout
        holder.stdout.readline()
        command = f"run --gpus {_listed(victim.gpus)} --name e --user nobody --preempt --"
        script = ("/bin/sh", "-c", _NEWCOMER, "sh", str(holder.pid), *devices)
        began = time.monotonic()
        said = _succeed(*command.split(), *script).split()
        seconds = time.monotonic() - began
        holder.kill()  # in case the preemption did not
        del self._shells[victim]
        opened = {index for index, device in enumerate(devices) if device in said}
        got_sigterm = "SIGTERM" in holder.stdout.readline()
        return Preemption(f"gpufence {command} ...", got_sigterm, seconds, "alive" in said, opened)

    def kill_daemon(self) -> None:
        if self._daemon:
            self._daemon.kill()
            self._daemon.wait()

    def _start(self, actor: Actor, script: str, *arguments: str) -> "subprocess.Popen[str]":
        self._hierarchy.directory(_cgroup(actor)).mkdir(parents=True, exist_ok=True)
        cgroup = self._hierarchy.look_up(_cgroup(actor))

        def enter() -> None:
            self._hierarchy.join(cgroup)
            os.setgroups([])
            os.setgid(actor.uid)
            os.setuid(actor.uid)

        clear = "unset CUDA_VISIBLE_DEVICES" * actor.clears_variable
        return subprocess.Popen(
            ["/bin/sh", "-c", clear + script, "sh", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            cwd="/",
            env={"CUDA_VISIBLE_DEVICES": _listed(actor.gpus)} if actor.job else {},
            preexec_fn=enter,
        )

    def _opens(self, actor: Actor, gpu: Gpu) -> bool:
        shell = self._shells[actor]
        assert shell.stdin and shell.stdout
        shell.stdin.write(f"{gpu.device}\n")
        answer = shell.stdout.readline().strip()
        if answer != "opened" and not answer.endswith("Operation not permitted"):
            raise NodeError(f"{actor.label} got neither a descriptor nor a denial: {answer}")
        return answer == "opened"


def _gpufence(*arguments: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run([*_GPUFENCE, *arguments], capture_output=True, text=True, cwd="/")


def _succeed(*arguments: str) -> str:
    done = _gpufence(*arguments)
    if done.returncode != 0:
        raise NodeError(done.stderr.strip().removeprefix("gpufence: "))
    return done.stdout


def _cgroup(actor: Actor) -> str:
    return f"/jobs/{actor.job}" if actor.job else f"/user.slice/user-{actor.uid}.slice"


def _listed(indices: Sequence[int]) -> str:
    return ",".join(map(str, indices))
