"""The command line. Each command imports what it needs when it runs, to keep start-up short."""

import click

from . import history, installation, leases, questions, report, setup, simulation
from .failures import Group

_COMMANDS = [
    *(questions.status, questions.verify, questions.doctor, history.log, questions.metrics),
    *(leases.run, leases.grant, leases.release, leases.quarantine, leases.resume),
    *(setup.daemon, setup.reload, setup.disarm, setup.integrate, setup.completion),
    *(report.report, questions.selftest, setup.refence),
    *(installation.service, installation.package, simulation.sim, simulation.demo),
]


@click.group(
    cls=Group, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="gpufence", message="%(prog)s %(version)s")
def gpufence() -> None:
    """Make the kernel enforce a batch scheduler's GPU assignments."""


def main() -> None:
    gpufence(prog_name="gpufence")
