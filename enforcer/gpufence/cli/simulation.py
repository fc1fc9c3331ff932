"""Commands that need no GPU."""

import sys

import click

from .failures import Command, Launcher


@click.command(cls=Launcher)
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


@click.command(cls=Command)
def demo() -> None:
    """Show the guard at work on a simulated node. Needs root, and no GPU."""
    from ..sim import demo, machines, node
    from . import demo_output

    sys.exit(node.simulate(machines.plain(demo.GPUS), demo_output.present))
