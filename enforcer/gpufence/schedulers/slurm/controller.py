"""What slurmctld says of jobs and of a node."""

import contextlib
import re
import secrets
import socket
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpufence_hooks.slurm.slurmd import Installation

from ...errors import SchedulerError
from ...names import Names
from .. import tools
from . import hostlist
from .gres import SHARED_KINDS, Place

# A job's owner can put any text into its name, and so into `scontrol show job`. Not into these.
_FIELDS = (
    *("JobID", "JobArrayID", "State", "UserID", "UserName", "NodeList"),
    *("tres-per-job", "tres-per-node", "tres-per-socket", "tres-per-task"),
)
# In any other state a job has not begun, or has given its resources back.
_LIVE_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING")
_ASKS_FOR_A_SHARE = re.compile(rf"(?:^|,)(?:gres[/:])?(?:{'|'.join(SHARED_KINDS)})\b")
_CANNOT_BE_REQUEUED = re.compile("Only batch jobs|operation is presently disabled")
_DETAIL = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES=(.*)\n", re.M)
_DETAILS = re.compile(f"(?:{_DETAIL.pattern})+", re.M)
_NUMBER = re.compile(r"[0-9]{1,10}")
_GRES_ENTRY = re.compile(r"(?:[^,()]|\([^()]*\))+")
_GRES_TYPE = r":(?:[^:(]|\(\w*\))*"  # a model's name can have (r) or (tm) in it
_GRES = re.compile(rf"[^:(]+((?:{_GRES_TYPE})*?)(?::([0-9]{{1,18}})[KMG]?)?(?:\(([^()]*)\))?")


@dataclass(frozen=True)
class Record:
    """One job, as squeue lists it."""

    id: str
    own_name: str  # 7_2 or 7+0, where the plain id would stand for the whole array or pack
    state: str
    uid: int
    user: str
    nodes: str
    shares: bool

    @property
    def whole_name(self) -> str:
        """With the other components, if it is one of a heterogeneous job."""
        return self.own_name.partition("+")[0]

    @property
    def known_as(self) -> Names:
        return Names.of(alias=self.own_name if self.own_name != self.id else None)

    def runs_on(self, node: str) -> bool:
        return self.state in _LIVE_STATES and hostlist.includes(self.nodes, node)


class Use(NamedTuple):
    """Which of a node's GPUs are given out."""

    amount: int  # of whole ones
    whole: frozenset[int] | None  # positions; None where Slurm keeps only the count
    shared: frozenset[int]

    @property
    def positions(self) -> frozenset[int]:
        return (self.whole or frozenset()) | self.shared


class Controller:
    """Asks slurmctld, through squeue and scontrol."""

    def __init__(self, slurm: Installation) -> None:
        self._slurm = slurm

    async def job(self, job_id: str) -> Record | None:
        """None if it answers, and has no such job. Asking for several at once fetches all."""
        records = parse_queue(await self._list_job(job_id, _FIELDS))
        return next((each for each in records if each.id == job_id), None)

    async def jobs_on(self, node: str) -> list[Record]:
        states = f"--states={','.join(_LIVE_STATES)}"
        return parse_queue(await self._list(_FIELDS, states, f"--nodelist={node}"))

    async def account_of(self, job_id: str) -> str | None:
        """A query of its own, because a user can put any text into an account."""
        return parse_account(await self._list_job(job_id, ("JobID", "Account")), job_id)

    async def sluids_on(self, node: str) -> dict[str, str]:
        """Each job's SLUID, by its id. Only for a Slurm that has them."""
        output = await self._list(("JobID", "SLUID"), f"--nodelist={node}")
        return dict(re.findall(r"^([0-9]+)\|(s\w+)\|$", output, re.M))

    async def gres_of(self, job: Record, node: str) -> str | None:
        """What a job was given on one node, such as gpu:a100:2(IDX:0,2). None if nothing says."""
        mark = secrets.token_hex(8)
        text = await self._show("job", job.own_name, {"SLURM_TIME_FORMAT": f"{mark}%s"})
        return parse_job_gres(text, node, mark)

    async def node_gres(self, node: str) -> tuple[str, str]:
        """What the node offers, and what is booked."""
        text = await self._show("node", node, {})
        return _node_field(text, "Gres"), _node_field(text, "GresUsed")

    async def requeue(self, job: Record) -> bool:
        """False for a job that Slurm does not requeue, such as srun's."""
        try:
            await self._run("scontrol", "requeue", job.whole_name)
        except SchedulerError as error:
            if not _CANNOT_BE_REQUEUED.search(str(error)):
                raise
            return False
        return True

    async def send_back(self, job: Record, reason: str) -> None:
        """Requeues a job, or else tells it why and cancels it, as Slurm does if Prolog fails."""
        if not await self.requeue(job):
            with contextlib.suppress(SchedulerError):
                await self._run("scontrol", "notify", job.id, reason)
            await self._run("scancel", job.whole_name)

    async def local_node(self) -> str:
        """Finds this host's node as slurmd does without -N. A dynamic one has the host's name."""
        names = (await self._run("scontrol", "show", "aliases")).split()
        if len(names) > 1:
            raise SchedulerError(f"Slurm has {len(names)} nodes for this host, and not one")
        return names[0] if names else socket.gethostname().partition(".")[0]

    async def _list(self, fields: Sequence[str], *filters: str) -> str:
        layout = "--Format=" + ",".join(f"{field}:|" for field in fields)
        return await self._run("squeue", "--all", "--noheader", layout, *filters)

    async def _list_job(self, job_id: str, fields: Sequence[str]) -> str:
        """Lists one that has just ended too. Empty if the controller has no such job."""
        try:
            return await self._list(fields, "--states=all", f"--jobs={job_id}")
        except SchedulerError as error:
            if "Invalid job id" in str(error):
                return ""
            raise

    async def _show(self, kind: str, name: str, variables: Mapping[str, str]) -> str:
        return await self._run("scontrol", "--all", "--details", "show", kind, name, **variables)

    async def _run(self, tool: str, *arguments: str, **variables: str) -> str:
        return await tools.ask(
            self._slurm.run, tool, *arguments, variables=variables, seconds=tools.ANSWER_SECONDS
        )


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


def parse_account(output: str, job_id: str) -> str | None:
    """The plain id of an array's last task also lists the other tasks."""
    account = f"\n{output}".partition(f"\n{job_id}|")[2].partition("|\n")[0]
    return None if account in ("", "(null)") else account


def parse_job_gres(text: str, node: str, mark: str) -> str | None:
    """One node's GRES in `scontrol -d show job`, which was told to print `mark` in each time.

    A job's name or comment can hold lines that look the same. Its owner cannot know the mark, and
    writes nothing between the job's first time and the real lines.
    """
    lines = _DETAILS.search(text.partition(mark)[2])
    details = _DETAIL.findall(lines[0]) if lines else []
    return next((gres.strip() for nodes, gres in details if hostlist.includes(nodes, node)), None)


def parse_use(text: str, types: Sequence[str] = ()) -> Use:
    """Such as gpu:a100:2(IDX:0,2),shard:3(0/4,3/4). `types` has each position's."""
    count, whole, shared, has_positions = 0, set[int](), set[int](), True
    for kind, model, number, detail in _entries(text, ("gpu", *SHARED_KINDS)):
        positions = _positions(detail)
        # A node lists the shares of each type apart, and a job those of all GPUs together.
        of_type = [at for at, each in enumerate(types) if each == model]
        if "/" in detail and detail.count(",") + 1 == len(of_type):
            positions = {of_type[at] for at in positions}
        if kind in SHARED_KINDS or number == "0":  # the second is for no_consume
            shared |= positions
        else:
            amount = int(number) if number else len(positions)
            count, whole = count + amount, whole | positions
            has_positions = has_positions and len(positions) == amount
    return Use(count, frozenset(whole) if has_positions else None, frozenset(shared))


def parse_places(text: str, other_kinds: Collection[str]) -> set[Place]:
    """Every position in a job's GRES: of its GPUs, whole or shared, and of these other kinds."""
    use = parse_use(text)
    if use.whole is None:
        raise SchedulerError(f"Slurm's GRES {text[:100]!r} does not say which GPUs it means")
    names = {kind.lower(): kind for kind in other_kinds}
    others = ((names[kind], _positions(detail)) for kind, _, _, detail in _entries(text, names))
    return {(kind, at) for kind, found in (("gpu", use.positions), *others) for at in found}


def parse_types(text: str) -> Counter[str]:
    """How many GPUs of each type a node offers, in the order of its list."""
    counts: Counter[str] = Counter()
    for _, model, number, _ in _entries(text.replace(":no_consume", ""), ("gpu",)):
        counts[model or "(null)"] += int(number or 1)
    return counts


def _entries(text: str, kinds: Collection[str]) -> Iterator[tuple[str, str, str, str]]:
    """Kind, type, count and detail. A site names its other kinds, and my-gpu is not gpu."""
    for entry in _GRES_ENTRY.findall(text.replace(":(null)", "")):
        kind = re.split("[:(]", entry.removeprefix("gres/"), maxsplit=1)[0].lower()
        if kind in kinds:
            if not (found := _GRES.fullmatch(entry)):
                raise SchedulerError(f"cannot read Slurm's GRES {entry[:100]!r}")
            yield kind, found[1].removeprefix(":"), found[2] or "", found[3] or ""


def _positions(detail: str) -> set[int]:
    if detail.startswith("IDX:"):
        ranges = detail.removeprefix("IDX:")
        return set() if ranges in ("", "N/A") else set(map(int, hostlist.numbers(ranges)))
    shares = detail.split(",")
    return {at for at, share in enumerate(shares) if re.fullmatch(r"[1-9][0-9]*/[0-9]+", share)}


def _node_field(text: str, name: str) -> str:
    found = re.search(rf"^ +{name}=(.*)", text, re.M)
    return found[1].strip() if found else ""
