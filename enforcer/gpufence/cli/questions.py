"""Commands that look at the node as it is now."""

import atexit
import gc
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from gpufence_hooks import modes

from .. import client, protocol
from ..errors import DaemonDownError, GpufenceError
from .common import complete_gpu, complete_lease, details_option, json_option, print_json
from .failures import Check, Command, fail

if TYPE_CHECKING:
    from ..findings import Outcome


def _ask_status() -> protocol.Reply:
    try:
        return client.ask(protocol.Status())
    except DaemonDownError as error:
        from ..verify import guard_state

        if modes.current() == modes.OFF:
            raise DaemonDownError("the mode is off, and the daemon is not running") from error
        state = guard_state()
        raise DaemonDownError(f"the guard is {state}; {error}" if state else str(error)) from error


@click.command(cls=Command)
@click.option("--watch", is_flag=True, help="Keep it current until Ctrl-C. In a pipe: each change.")
@details_option
@json_option
def status(watch: bool, details: bool, as_json: bool) -> None:
    """Show GPUs and leases."""
    if as_json and not watch:
        try:
            print_json(_ask_status())
        except DaemonDownError as error:
            print_json({"error": str(error)})
            raise
        return
    from .views import status as view

    if watch:
        view.watch(_ask_status, details, as_json)
    else:
        view.show(_ask_status(), details)


def _exit_with(outcome: "Outcome") -> NoReturn:
    if outcome.unchecked and not outcome.findings:
        fail(f"could not check all: {'; '.join(outcome.unchecked)}", Check.failure_code)
    sys.exit(1 if outcome.findings else 0)


@click.command(cls=Check)
@click.option("--pid", type=click.IntRange(min=1), metavar="PID", help="Check this process.")
@click.option("--job", metavar="NAME", shell_complete=complete_lease, help="Check this job.")
@details_option
@json_option
def verify(pid: int | None, job: str | None, details: bool, as_json: bool) -> None:
    """Ask the kernel which GPUs each job can open.

    It sets that beside the scheduler's word, the leases and the holders, and needs no daemon and
    no guard. A user can check their own job. Exits 0 if all holds, 1 on a finding, and 3 if it
    could not check.
    """
    if pid and job is not None:
        raise click.UsageError("give --pid or --job, not both")
    if job == "":
        raise click.UsageError("--job needs a name")
    gc.disable()  # it makes many objects and few cycles, and is soon over
    atexit.register(gc.freeze)
    if os.geteuid() == 0:
        from ..verify.node import verify_job, verify_node, verify_process

        report = verify_process(pid) if pid else verify_job(job) if job else verify_node()
    else:
        from ..verify.own import verify_own

        report = verify_own(pid, job)
    if as_json:
        print_json(report.as_json())
    else:
        from .views import verify as view

        view.show(report, details)
    _exit_with(report)


@click.command(cls=Check)
@json_option
def doctor(as_json: bool) -> None:
    """Check the kernel, the driver and the schedulers' set-up.

    Each finding comes with its fix. Exits 0 if all holds, 1 on a finding, 3 if it could not check.
    """
    from ..doctor import diagnose

    diagnosis = diagnose()
    if as_json:
        print_json(diagnosis.as_json())
    else:
        from .views import checks

        checks.show_diagnosis(diagnosis)
    _exit_with(diagnosis)


@click.command(cls=Check)
@click.option("--gpu", shell_complete=complete_gpu, help="Try this GPU or MIG instance.")
@json_option
def selftest(gpu: str | None, as_json: bool) -> None:
    """Try what gpufence assumes of the driver, on a free GPU.

    It runs real CUDA and NVML, or HIP, and fences only its own processes. It changes no setting.
    Exits 0 if all is confirmed, 1 if something is refuted, and 3 if it could not check all.
    """
    from ..selftest import run

    report = run(gpu)
    if as_json:
        print_json(report.as_json())
    else:
        from .views import selftest as view

        view.show(report)
    sys.exit(1 if report.refuted else Check.failure_code if report.unchecked else 0)


@click.command(cls=Command)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Replace this file in one step, as node_exporter's textfile collector needs.",
)
@click.option(
    "--doctor",
    "of_doctor",
    is_flag=True,
    help="Count doctor's findings instead. That asks the schedulers, so do it rarely.",
)
@json_option
def metrics(output: Path | None, of_doctor: bool, as_json: bool) -> None:
    """Print the node's state in Prometheus's text format."""
    from .. import files, metrics

    if output and as_json:
        raise click.UsageError("give --output or --json, not both")
    if output and not output.parent.is_dir():
        raise GpufenceError(f"there is no directory {output.parent}")
    if output and output.exists() and not output.is_file():
        raise GpufenceError(f"{output} is no regular file, so it is not replaced")
    if of_doctor:
        from ..doctor import diagnose

        found = metrics.of_doctor(diagnose())
    else:
        found = metrics.collect()
    if as_json:
        print_json(metrics.as_json(found))
    elif output:
        files.replace(output, metrics.as_text(found), 0o644)
    else:
        click.echo(metrics.as_text(found), nl=False)
