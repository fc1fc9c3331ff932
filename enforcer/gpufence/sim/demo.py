"""The demo's cast: unprivileged shells that really open each GPU when they are asked."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import NodeError
from ..model import Gpu
from ..node import inventory
from ..node.cgroups import Hierarchy
from .node import start_daemon

GPUS = 4

# A shell, because these users may have no right to run the Python that we run.
_OPENER = """
while read -r device; do
    if complaint=$( (: 3<>"$device") 2>&1 ); then echo opened; else echo "$complaint"; fi
done
"""


@dataclass(frozen=True)
class Actor:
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


class Demo:
    """Make it on a simulated node. Its processes end with the node."""

    def __init__(self) -> None:
        self.gpus = inventory.read_gpus()
        self._hierarchy = Hierarchy.find()
        self._shells = {actor: self._start(actor) for actor in CAST}
        self._daemon: subprocess.Popen[bytes] | None = None

    def grid(self) -> Grid:
        return {
            actor: {index for index, gpu in enumerate(self.gpus) if self._opens(actor, gpu)}
            for actor in CAST
        }

    def fence_jobs(self) -> list[str]:
        """Returns the commands that it ran."""
        self._daemon = start_daemon()
        commands = [
            [
                "grant",
                "--cgroup",
                _cgroup(actor),
                "--gpus",
                _listed(actor.gpus),
                "--name",
                actor.job,
            ]
            for actor in CAST
            if actor.job
        ]
        for command in commands:
            done = subprocess.run([sys.executable, "-m", "gpufence", *command], capture_output=True)
            if done.returncode != 0:
                raise NodeError(done.stderr.decode().strip().removeprefix("gpufence: "))
        return [" ".join(["gpufence", *command]) for command in (["daemon", "&"], *commands)]

    def kill_daemon(self) -> None:
        if self._daemon:
            self._daemon.kill()
            self._daemon.wait()

    def _start(self, actor: Actor) -> "subprocess.Popen[str]":
        self._hierarchy.directory(_cgroup(actor)).mkdir(parents=True)
        environment = {"CUDA_VISIBLE_DEVICES": _listed(actor.gpus)} if actor.job else {}
        shell = subprocess.Popen(
            ["/bin/sh", "-c", "unset CUDA_VISIBLE_DEVICES" * actor.clears_variable + _OPENER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            cwd="/",
            env=environment,
            user=actor.uid,
            group=actor.uid,
            extra_groups=[],
        )
        cgroup = self._hierarchy.look_up(_cgroup(actor))
        self._hierarchy.write(cgroup, "cgroup.procs", str(shell.pid))
        return shell

    def _opens(self, actor: Actor, gpu: Gpu) -> bool:
        shell = self._shells[actor]
        assert shell.stdin and shell.stdout
        shell.stdin.write(f"{gpu.device}\n")
        answer = shell.stdout.readline().strip()
        if answer != "opened" and not answer.endswith("Operation not permitted"):
            raise NodeError(f"{actor.label} got neither a descriptor nor a denial: {answer}")
        return answer == "opened"


def _cgroup(actor: Actor) -> str:
    return f"/jobs/{actor.job}" if actor.job else f"/user.slice/user-{actor.uid}.slice"


def _listed(indices: Sequence[int]) -> str:
    return ",".join(map(str, indices))
