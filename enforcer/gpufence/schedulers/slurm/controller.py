"""What slurmctld says of jobs and of a node."""

import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpufence_hooks.slurm.slurmd import Installation

from ...errors import SchedulerError
from .. import tools
from . import hostlist
from .gres import SHARED_KINDS

# A job's owner can put any text into its name, and so into `scontrol show job`. Not into these.
_FIELDS = (
    *("JobID", "JobArrayID", "State", "UserID", "UserName", "NodeList"),
    *("tres-per-job", "tres-per-node", "tres-per-socket", "tres-per-task"),
)
# In any other state a job has not begun, or has given its resources back.
_LIVE_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING")
_ASKS_FOR_A_SHARE = re.compile(rf"(?:^|,)(?:gres[/:])?(?:{'|'.join(SHARED_KINDS)})\b")
_DETAIL = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES=(.*)$", re.M)
_NUMBER = re.compile(r"[0-9]{1,10}")
_GRES_ENTRY = re.compile(r"(?:[^,()]|\([^()]*\))+")
_GRES_TYPE = r":(?:[^:(]|\(\w*\))*"  # a model's name can have (r) or (tm) in it
_GRES = re.compile(rf"[^:(]+(?:{_GRES_TYPE})*?(?::([0-9]{{1,18}})[KMG]?)?(?:\(([^()]*)\))?")


@dataclass(frozen=True)
class Record:
    id: str
    own_name: str  # 7_2 or 7+0, where the plain id would stand for the whole array or pack
    state: str
    uid: int
    user: str
    nodes: str
    shares: bool

    def runs_on(self, node: str) -> bool:
        return self.state in _LIVE_STATES and hostlist.includes(self.nodes, node)


class Use(NamedTuple):
    """Of a node's GPUs."""

    amount: int  # of whole ones
    whole: frozenset[int] | None  # positions; None where Slurm keeps only the count
    shared: frozenset[int]

    @property
    def positions(self) -> frozenset[int]:
        return (self.whole or frozenset()) | self.shared


class Controller:
    def __init__(self, slurm: Installation) -> None:
        self._slurm = slurm

    async def job(self, job_id: str) -> Record | None:
        """None if it answers, and has no such job. Asking for several at once fetches all."""
        try:
            records = await self._queue("--states=all", f"--jobs={job_id}")
        except SchedulerError as error:
            if "Invalid job id" in str(error):
                return None
            raise
        return next((each for each in records if each.id == job_id), None)

    async def jobs_on(self, node: str) -> list[Record]:
        return await self._queue(f"--states={','.join(_LIVE_STATES)}", f"--nodelist={node}")

    async def use_by(self, job: Record, node: str) -> Use | None:
        return parse_job_use(await self._show("job", job.own_name), node)

    async def node_use(self, node: str) -> tuple[Use, Use]:
        """What the node offers, and what is booked."""
        text = await self._show("node", node)
        return _node_field(text, "Gres"), _node_field(text, "GresUsed")

    async def local_node(self) -> str:
        """As slurmd finds it without -N. slurm.conf does not list a dynamic node."""
        names = (await self._run("scontrol", "show", "aliases")).split()
        if len(names) > 1:
            raise SchedulerError(f"Slurm has {len(names)} nodes for this host, and not one")
        return names[0] if names else socket.gethostname().partition(".")[0]

    async def _queue(self, *filters: str) -> list[Record]:
        layout = "--Format=" + ",".join(f"{field}:|" for field in _FIELDS)
        return parse_queue(await self._run("squeue", "--all", "--noheader", layout, *filters))

    async def _show(self, kind: str, name: str) -> str:
        return await self._run("scontrol", "--all", "--details", "show", kind, name)

    async def _run(self, tool: str, *arguments: str) -> str:
        return await tools.run(self._slurm.tool(tool), arguments, self._slurm.environment)


def parse_queue(output: str) -> list[Record]:
    records = []
    for line in filter(None, output.split("\n")):
        fields = line.removesuffix("|").split("|")
        if len(fields) != len(_FIELDS) or not all(_NUMBER.fullmatch(fields[at]) for at in (0, 3)):
            raise SchedulerError(f"cannot read squeue's line {line[:200]!r}")
        job_id, own_name, state, uid, user, nodes, *requests = fields
        shares = any(map(_ASKS_FOR_A_SHARE.search, requests))
        records.append(Record(job_id, own_name, state, int(uid), user, nodes, shares))
    return records


def parse_job_use(text: str, node: str) -> Use | None:
    """None if it is in doubt: a job's name can add a line, though it can remove none."""
    try:
        found = [gres for nodes, gres in _DETAIL.findall(text) if hostlist.includes(nodes, node)]
        return parse_use(found[0].strip()) if len(found) == 1 else None
    except SchedulerError:
        return None


def parse_use(text: str) -> Use:
    """Such as gpu:a100:2(IDX:0,2),shard:3(0/4,3/4)."""
    count, whole, shared, has_positions = 0, set[int](), set[int](), True
    for kind, number, detail in _gpu_entries(text):
        positions = _positions(detail)
        if kind in SHARED_KINDS:
            shared |= positions
        else:
            amount = int(number) if number else len(positions)
            count, whole = count + amount, whole | positions
            has_positions = has_positions and len(positions) == amount
    return Use(count, frozenset(whole) if has_positions else None, frozenset(shared))


def _gpu_entries(text: str) -> Iterator[tuple[str, str, str]]:
    """Kind, count and detail. A site names its other kinds, and my-gpu is not gpu."""
    for entry in _GRES_ENTRY.findall(text.replace(":(null)", "")):
        kind = re.split("[:(]", entry.removeprefix("gres/"), maxsplit=1)[0].lower()
        if kind in ("gpu", *SHARED_KINDS):
            if not (found := _GRES.fullmatch(entry)):
                raise SchedulerError(f"cannot read Slurm's GRES {entry[:100]!r}")
            yield kind, found[1] or "", found[2] or ""


def _positions(detail: str) -> set[int]:
    if detail.startswith("IDX:"):
        ranges = detail.removeprefix("IDX:")
        return set() if ranges == "N/A" else set(map(int, hostlist.numbers(ranges)))
    shares = detail.split(",")
    return {at for at, share in enumerate(shares) if re.fullmatch(r"[1-9][0-9]*/[0-9]+", share)}


def _node_field(text: str, name: str) -> Use:
    found = re.search(rf"^ +{name}=(.*)", text, re.M)
    return parse_use(found[1].strip() if found else "")
