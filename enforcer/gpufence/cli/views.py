"""Tables for people. Colour appears on a terminal only."""

from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..errors import printable
from ..protocol import Reply

if TYPE_CHECKING:
    from ..gpu import Gpu
    from ..verify.node import NodeReport
    from ..verify.process import Report
    from ..verify.slurm import Books

_STATE_STYLES = {
    "free": "green",
    "leased": "cyan",
    "waiting": "yellow",
    "clearing": "yellow",
    "quarantined": "red",
}
_LONG = ("", "UUID", "Leases", "Lease", "Cgroups", "Why")
_PIPE_WIDTH = 1000  # so that grep sees whole lines


def console() -> Console:
    screen = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not screen.is_terminal:
        screen.width = _PIPE_WIDTH
    return screen


def table(*headings: str) -> Table:
    """In a narrow window, only the long columns fold."""
    columns = (Column(each, overflow="fold", no_wrap=each not in _LONG) for each in headings)
    return Table(*columns, box=None, pad_edge=False)


def show_status(status: Reply) -> None:
    screen = console()
    screen.print(f"Mode: {status['mode']}. The guard is {'' if status['armed'] else 'NOT '}armed.")
    for warning in status["warnings"]:
        screen.print(_cell(f"Warning: {warning}", "bold yellow"))

    gpus = table("GPU", "Device", "UUID", "State", "Leases")
    for gpu in status["gpus"]:
        state = _cell(gpu["state"], _STATE_STYLES[gpu["state"]])
        own = [lease["name"] for lease in status["leases"] if gpu["id"] in lease["gpus"]]
        is_split = gpu["leases"] and not own and not gpu["mig"]
        names = _cell("(its instances)" if is_split else ", ".join(gpu["leases"]))
        gpus.add_row(_cell(_number(gpu)), _cell(gpu["device"]), _cell(gpu["uuid"]), state, names)
    screen.print()
    screen.print(gpus if status["gpus"] else "No GPU to fence, or its driver is not loaded.")
    for gpu in status["gpus"]:
        if gpu["problem"]:
            screen.print(
                _cell(f"GPU {gpu['pci_address']} cannot be leased: {gpu['problem']}", "red")
            )
        for quarantine in gpu["quarantines"]:
            by = " by an admin" if quarantine["by_admin"] else ""
            name = gpu["pci_address"] if gpu["index"] is None else _number(gpu)
            screen.print(_cell(f"GPU {name} is quarantined{by}: {quarantine['reason']}", "red"))

    index_of = {gpu["id"]: _number(gpu) for gpu in status["gpus"]}
    leases = table("Lease", "User", "GPUs", "State", "Cgroups")
    for lease in status["leases"] + status["waiting"]:
        indices = ",".join(str(index_of.get(gpu, gpu)) for gpu in lease["gpus"])
        state = _cell(_lease_state(lease), _STATE_STYLES[lease["state"]])
        cgroups = _cell(" ".join(lease["cgroups"]))
        leases.add_row(_cell(lease["name"]), _cell(lease["user"]), _cell(indices), state, cgroups)
    if leases.rows:
        screen.print()
        screen.print(leases)


def _number(gpu: Reply) -> object:
    return f"{gpu['index']}/{gpu['mig']['gi']}/{gpu['mig']['ci']}" if gpu["mig"] else gpu["index"]


def _label(gpu: "Gpu") -> object:
    return _number({"index": gpu.index, "mig": gpu.mig and gpu.mig._asdict()})


def _lease_state(lease: Reply) -> str:
    if lease["state"] != "leased":
        return str(lease["state"])
    if lease["evicted_for"]:
        return f"evicted for {lease['evicted_for']}"
    if lease["provisional"]:
        return "adopted, GPUs not yet known"
    return "leased" if lease["enforced"] else "watched"


def show_report(report: "Report | NodeReport") -> None:
    from ..verify.node import NodeReport

    screen = console()
    if isinstance(report, NodeReport):
        rows = _node_table(report)
    else:
        screen.print(_cell(f"{report.process} of {report.user}, in cgroup {report.cgroup}"))
        screen.print(_cell(f"Lease: {report.lease or 'none'}"))
        screen.print()
        rows = _process_table(report)
    screen.print(rows if rows.rows else "No GPU to fence, or its driver is not loaded.")
    screen.print()
    for note in report.notes if isinstance(report, NodeReport) else ():
        screen.print(_cell(f"note: {note.message}", "yellow"))
    for finding in report.findings:
        screen.print(_cell(f"{finding.kind}: {finding.message}", "bold red"))
    if not report.findings:
        also = ", and with Slurm" if isinstance(report, NodeReport) and report.books else ""
        screen.print(f"The kernel agrees with the leases{also}.", style="green")


def _process_table(report: "Report") -> Table:
    rows = table("GPU", "Device", "Kernel", "Why")
    for access in report.access:
        gpu = access.gpu
        file = _cell(access.file.path)
        rows.add_row(_cell(_label(gpu)), file, verdict(access.can_open), access.reason)
    return rows


def _node_table(report: "NodeReport") -> Table:
    of_slurm = ("Slurm IDX", "Slurm's jobs", "Slurm's node") if report.books else ()
    rows = table("GPU", "Device", *of_slurm, "Kernel grants")
    for gpu, granted in report.granted.items():
        found = (_in_books(each, each.gpus.index(gpu)) for each in report.books if gpu in each.gpus)
        cells = (_label(gpu), gpu.device, *next(found, [None] * len(of_slurm)), ", ".join(granted))
        rows.add_row(*map(_cell, cells))
    return rows


def _in_books(books: "Books", position: int) -> list[object]:
    if position in books.booked.positions:
        booked = "booked"
    elif books.booked.whole is None:
        booked = f"{books.booked.amount} of {len(books.gpus)} booked"
    else:
        booked = "free"
    return [position, ", ".join(job.id for job in books.jobs_at(position)), booked]


def verdict(can_open: bool) -> Text:
    return Text("opens", "green") if can_open else Text("denied", "dim")


def _cell(value: object, style: str = "") -> Text:
    return Text("-" if value in (None, "") else printable(str(value)), style)
