"""The command line. Each command imports what it needs when it runs, to keep start-up short."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from .. import client, paths, protocol
from ..errors import DaemonDownError, printable, warn
from .failures import Check, Command, Group, Launcher, fail

JSON_FORMAT = 1
_STATUS_SECONDS = 30

F = TypeVar("F", bound=Callable[..., Any])


def _print_json(document: dict[str, Any]) -> None:
    click.echo(json.dumps({"format": JSON_FORMAT, **document}, indent=2))


def _tell_slurm() -> None:
    from ..schedulers.slurm.prompt import drain_or_resume

    drain_or_resume()


_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _lease_options(command: F) -> F:
    gpus = click.option(
        "--gpus",
        required=True,
        metavar="LIST",
        help="'none', or with commas: nvidia-smi index, device node, UUID, MIG id, PCI address.",
    )
    share = click.option("--share", is_flag=True, help="Share with other --share leases.")
    wait = click.option(
        "--wait", type=float, default=0, metavar="SECONDS", help="Wait this long for leased GPUs."
    )
    preempt = click.option(
        "--preempt", is_flag=True, help="Evict the holders: SIGTERM, their grace, then SIGKILL."
    )
    return gpus(share(wait(preempt(command))))


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpufence", message="%(prog)s %(version)s")
def gpufence() -> None:
    """Make the kernel enforce a batch scheduler's GPU assignments."""


def main() -> None:
    gpufence(prog_name="gpufence")


@gpufence.command(cls=Command)
@click.option(
    "--config",
    "file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help=f"Read this file instead of {paths.CONFIG}.",
)
@click.option("--check", is_flag=True, help="Print the settings as JSON, and start nothing.")
def daemon(file: Path | None, check: bool) -> None:
    """Arm the guard and serve leases, in the foreground.

    Stopping the daemon leaves the guard armed.
    """
    import logging

    from .. import config

    if check:
        _print_json(config.as_table(config.load(file or paths.CONFIG)))
        return
    from ..daemon import run

    logging.basicConfig(level=logging.INFO, format="gpufence: %(message)s")
    run(file or paths.CONFIG)


@gpufence.command(cls=Launcher)
@_lease_options
@click.option("--user", metavar="USER", help="Run as this user.  [default: root]")
@click.option("--name", metavar="NAME", help="The lease's name.  [default: run-PID]")
@click.argument("command", nargs=-1, required=True)
def run(
    gpus: str,
    share: bool,
    wait: float,
    preempt: bool,
    user: str | None,
    name: str | None,
    command: tuple[str, ...],
) -> None:
    """Run a command in a new cgroup, under a lease.

    Returns after teardown, with the command's status, or 125 if it was refused.
    """
    from .. import runner
    from ..node.children import exit_like

    exit_like(runner.run(command, gpus, user, name, share, wait, preempt))


@gpufence.command(cls=Command)
@click.option("--cgroup", required=True, metavar="PATH", help="As in /proc/PID/cgroup.")
@click.option("--name", required=True, metavar="NAME", help="The lease's name.")
@_lease_options
def grant(cgroup: str, name: str, gpus: str, share: bool, wait: float, preempt: bool) -> None:
    """Lease GPUs to an existing cgroup.

    Prints the CUDA_VISIBLE_DEVICES that is right inside the fence, and for AMD's GPUs also
    ROCR_VISIBLE_DEVICES.
    """
    reply = client.ask(
        protocol.Grant(name=name, gpus=gpus, share=share, wait=wait, preempt=preempt, cgroup=cgroup)
    )
    if reply["not_fenced_because"]:
        warn(f"job {name} is not fenced: {reply['not_fenced_because']}")
    for variable, value in reply["variables"].items():
        click.echo(f"{variable}={value}")


@gpufence.command(cls=Command)
@click.argument("name")
def release(name: str) -> None:
    """End a lease, and kill the processes in its cgroups.

    Returns after teardown. Exits 1 if a GPU was quarantined.
    """
    reply = client.ask(protocol.Release(name))
    if reply["not_killed_because"]:
        warn(f"the processes of job {name} are left running: {reply['not_killed_because']}")
    if reply["quarantined"]:
        fail(f"quarantined {'; '.join(reply['quarantined'])}", 1)


@gpufence.command(cls=Command)
@click.argument("gpu")
@click.option("--reason", required=True, metavar="TEXT", help="Shown wherever the GPU is refused.")
def quarantine(gpu: str, reason: str) -> None:
    """Give a GPU to no new job until `gpufence resume`, even after a reboot.

    A job that has it keeps it.
    """
    reply = client.ask(protocol.QuarantineGpu(gpu, reason))
    click.echo(f"{reply['gpu']} is quarantined.")
    if reply["earlier_reason"]:
        click.echo(f"This replaces the earlier reason: {reply['earlier_reason']}")
    for lease in reply["kept_by"]:
        click.echo(printable(f"It stays with {lease} until that ends."))
    if reply["no_effect_because"]:
        warn(f"the quarantine has no effect while {reply['no_effect_because']}")
    _tell_slurm()


@gpufence.command(cls=Command)
@click.argument("gpu")
def resume(gpu: str) -> None:
    """Lift `gpufence quarantine`.

    Exits 1 if a holder keeps the GPU in quarantine. It then returns when that holder is gone.
    """
    reply = client.ask(protocol.ResumeGpu(gpu))
    if reply["stays_because"]:
        fail(f"{reply['gpu']} stays quarantined: {reply['stays_because']}", 1)
    outcome = "is back in use" if reply["was_quarantined"] else "was not quarantined"
    click.echo(f"{reply['gpu']} {outcome}.")
    _tell_slurm()


@gpufence.command(cls=Command)
@_json_option
def status(as_json: bool) -> None:
    """Show GPUs and leases."""
    try:
        reply = client.ask(protocol.Status(), _STATUS_SECONDS)
    except DaemonDownError as error:
        from ..verify import guard_state

        state = guard_state()
        fail(f"the guard is {state}; {error}" if state else str(error), 1)
    if as_json:
        _print_json(reply)
    else:
        from . import views

        views.show_status(reply)


@gpufence.command(cls=Check)
@click.option("--pid", type=click.IntRange(min=1), metavar="PID", help="Check this process.")
@_json_option
def verify(pid: int | None, as_json: bool) -> None:
    """Check the kernel against the leases, and against Slurm.

    With --pid, ask the kernel which GPUs a process can open, and why. Works without the daemon.
    Exits 0 if all holds, 1 on a finding, and 3 if it could not check.
    """
    from ..verify.node import verify_node
    from ..verify.process import verify_process

    report = verify_process(pid) if pid else verify_node()
    if as_json:
        _print_json(report.as_json())
    else:
        from . import views

        views.show_report(report)
    sys.exit(1 if report.findings else 0)


@gpufence.command(cls=Command)
def disarm() -> None:
    """Remove the guard until the daemon next starts. Signals no job."""
    from ..disarm import disarm, put_gpus_back_online

    was_armed, renumbered = disarm()
    click.echo("The guard is removed." if was_armed else "No guard was armed.")
    click.echo("Nothing is fenced until the daemon next starts.")
    if renumbered:
        click.echo("These jobs number their GPUs from 0, so a new process may pick the wrong one:")
    for lease in renumbered:
        click.echo(printable(f"  {lease}: {', '.join(map(str, lease.gpus))}"))
    put_gpus_back_online()
    _tell_slurm()


@gpufence.command(cls=Command)
@click.argument("scheduler", type=click.Choice(["htcondor", "slurm"]))
def integrate(scheduler: str) -> None:
    """Print the lines to add to a scheduler's configuration."""
    if scheduler == "htcondor":
        from ..schedulers.htcondor.integrate import integrate
    else:
        from ..schedulers.slurm.integrate import integrate

    configuration, warnings = integrate()
    click.echo(configuration, nl=False)
    for warning in warnings:
        warn(f"warning: {warning}")


@gpufence.command(cls=Launcher)
@click.option(
    "--gpus",
    type=click.IntRange(0, 64),
    metavar="N",
    help="[default: 4, or 8 for shuffled and mig]",
)
@click.option(
    "--node",
    "kind",
    type=click.Choice(["plain", "shuffled", "mig", "lost", "amd", "host"]),
    default="plain",
    help="The hardware. 'host' is this machine's own.  [default: plain]",
)
@click.option("--no-daemon", is_flag=True, help="Start no daemon, so the node has no guard.")
@click.argument("command", nargs=-1, required=True)
def sim(gpus: int | None, kind: str, no_daemon: bool, command: tuple[str, ...]) -> None:
    """Run a command on a simulated GPU node, beside a real daemon."""
    from ..sim import machines, node

    sys.exit(node.run_command(machines.ready_made(kind, gpus), command, with_daemon=not no_daemon))


@gpufence.command(cls=Command)
def demo() -> None:
    """Show the guard at work on a simulated node. Needs root, and no GPU."""
    from ..sim import demo, machines, node
    from . import narration

    sys.exit(node.simulate(machines.plain(demo.GPUS), narration.present))
