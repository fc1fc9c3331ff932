"""Commands that give GPUs out, and take them away."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from .. import client, protocol
from ..errors import warn
from .common import answer, complete_gpu, complete_lease, json_option, print_json, tell_schedulers
from .failures import Command, Launcher, fail

F = TypeVar("F", bound=Callable[..., Any])


def _lease_options(command: F) -> F:
    gpus = click.option(
        "--gpus",
        required=True,
        metavar="LIST",
        shell_complete=complete_gpu,
        help="With commas: nvidia-smi index, device node, UUID, MIG id, PCI address. Or 'none'.",
    )
    share = click.option("--share", is_flag=True, help="Share with other --share leases.")
    wait = click.option(
        "--wait", type=float, default=0, metavar="SECONDS", help="Wait this long for leased GPUs."
    )
    preempt = click.option(
        "--preempt", is_flag=True, help="Evict the holders after their grace. Schedulers requeue."
    )
    return gpus(share(wait(preempt(command))))


@click.command(cls=Launcher)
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


@click.command(cls=Command)
@click.option("--cgroup", required=True, metavar="PATH", help="As in /proc/PID/cgroup.")
@click.option("--name", required=True, metavar="NAME", help="The lease's name.")
@_lease_options
@json_option
def grant(
    cgroup: str, name: str, gpus: str, share: bool, wait: float, preempt: bool, as_json: bool
) -> None:
    """Lease GPUs to an existing cgroup.

    Prints the CUDA_VISIBLE_DEVICES that is right inside the fence, and for AMD's GPUs also
    ROCR_VISIBLE_DEVICES.
    """
    reply = client.ask(
        protocol.Grant(name=name, gpus=gpus, share=share, wait=wait, preempt=preempt, cgroup=cgroup)
    )
    if reply["not_fenced_because"]:
        warn(f"job {name} is not fenced: {reply['not_fenced_because']}")
    if as_json:
        print_json(reply)
    else:
        for variable, value in reply["variables"].items():
            click.echo(f"{variable}={value}")


@click.command(cls=Command)
@click.argument("name", shell_complete=complete_lease)
@json_option
def release(name: str, as_json: bool) -> None:
    """End a lease, and kill the processes in its cgroups.

    Returns after teardown. Exits 1 if a GPU was quarantined.
    """
    reply = client.ask(protocol.Release(name))
    if as_json:
        print_json(reply)
    if reply["not_killed_because"]:
        warn(f"the processes of job {name} are left running: {reply['not_killed_because']}")
    if reply["quarantined"]:
        fail(f"quarantined {'; '.join(reply['quarantined'])}", 1)


@click.command(cls=Command)
@click.argument("gpu", shell_complete=complete_gpu)
@click.option("--reason", required=True, metavar="TEXT", help="Shown wherever the GPU is refused.")
@json_option
def quarantine(gpu: str, reason: str, as_json: bool) -> None:
    """Give a GPU to no new job.

    That lasts until `gpufence resume`, even after a reboot. A job that has it keeps it.
    """
    reply = client.ask(protocol.QuarantineGpu(gpu, reason))
    lines = [f"{reply['gpu']} is quarantined."]
    if reply["earlier_reason"]:
        lines.append(f"This replaces the earlier reason: {reply['earlier_reason']}")
    lines += (f"It stays with {lease} until that ends." for lease in reply["kept_by"])
    answer(as_json, reply, lines)
    if reply["no_effect_because"]:
        warn(f"the quarantine has no effect while {reply['no_effect_because']}")
    tell_schedulers()


@click.command(cls=Command)
@click.argument("gpu", shell_complete=complete_gpu)
@json_option
def resume(gpu: str, as_json: bool) -> None:
    """Lift `gpufence quarantine`.

    Exits 1 if a holder keeps the GPU in quarantine. It then returns when that holder is gone.
    """
    reply = client.ask(protocol.ResumeGpu(gpu))
    outcome = "is back in use" if reply["was_quarantined"] else "was not quarantined"
    answer(as_json, reply, [] if reply["stays_because"] else [f"{reply['gpu']} {outcome}."])
    if reply["stays_because"]:
        fail(f"{reply['gpu']} stays quarantined: {reply['stays_because']}", 1)
    tell_schedulers()
