"""Commands that only look."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from .. import client, paths, protocol
from ..errors import DaemonDownError, GpufenceError
from .common import complete_gpu, complete_lease, json_option, print_json
from .failures import Check, Command, fail

if TYPE_CHECKING:
    from ..verify import Outcome

_STATUS_SECONDS = 30
_FLUSH_SECONDS = 3


def _ask_status() -> protocol.Reply:
    try:
        return client.ask(protocol.Status(), _STATUS_SECONDS)
    except DaemonDownError as error:
        from ..verify import guard_state

        state = guard_state()
        raise DaemonDownError(f"the guard is {state}; {error}" if state else str(error)) from error


@click.command(cls=Command)
@click.option("--watch", is_flag=True, help="Keep it current until Ctrl-C. In a pipe: each change.")
@json_option
def status(watch: bool, as_json: bool) -> None:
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
        view.watch(_ask_status, as_json)
    else:
        view.show(_ask_status())


def _exit_with(outcome: "Outcome") -> NoReturn:
    if outcome.unchecked and not outcome.findings:
        fail(f"could not check all: {'; '.join(outcome.unchecked)}", Check.failure_code)
    sys.exit(1 if outcome.findings else 0)


@click.command(cls=Check)
@click.option("--pid", type=click.IntRange(min=1), metavar="PID", help="Check this process.")
@click.option("--job", metavar="NAME", shell_complete=complete_lease, help="Check this job.")
@json_option
def verify(pid: int | None, job: str | None, as_json: bool) -> None:
    """Ask the kernel which GPUs each job can open.

    It sets that beside the scheduler's word, the leases and the holders, and needs no daemon and
    no guard. A user can check their own job. Exits 0 if all holds, 1 on a finding, and 3 if it
    could not check.
    """
    if pid and job is not None:
        raise click.UsageError("give --pid or --job, not both")
    if job == "":
        raise click.UsageError("--job needs a name")
    if os.geteuid() == 0:
        from ..verify.node import verify_job, verify_node, verify_process

        report = verify_process(pid) if pid else verify_job(job) if job else verify_node()
    else:
        from ..verify.own import verify_own

        report = verify_own(pid, job)
    if as_json:
        print_json(report.as_json())
    else:
        from .views import checks

        checks.show_report(report)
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


def _time(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    from .. import trail
    from ..trail import times

    try:
        return trail.stamp(times.parse(text, time.time()))
    except GpufenceError as error:
        raise click.BadParameter(str(error)) from error


@click.command(cls=Command)
@click.option("--job", metavar="NAME", shell_complete=complete_lease, help="Only this job's.")
@click.option("--gpu", metavar="GPU", shell_complete=complete_gpu, help="Only this GPU's.")
@click.option("--user", metavar="USER", help="Only this user's.")
@click.option("--since", metavar="TIME", callback=_time, help="As 03:00, 2026-03-01 or 90m.")
@click.option("--until", metavar="TIME", callback=_time, help="The same.")
@click.option("--at", metavar="TIME", callback=_time, help="Show who had the GPUs then.")
@click.option(
    "--summary", is_flag=True, help="Count who was denied, refused or killed, or would be."
)
@json_option
def log(
    job: str | None,
    gpu: str | None,
    user: str | None,
    since: str | None,
    until: str | None,
    at: str | None,
    summary: bool,
    as_json: bool,
) -> None:
    """Show the audit trail.

    It has leases, handovers, kills, refusals, quarantines and counted denials.
    """
    from dataclasses import asdict

    from .. import trail
    from ..trail import Record, history, reader
    from ..verify import read_gpus
    from .views import log as view

    if at and (since or until or summary):
        raise click.UsageError("--at goes with neither --since, --until nor --summary")
    if (since and until and since > until) or (at and at > trail.stamp(time.time())):
        raise click.UsageError("that time is in the future" if at else "--since is after --until")
    if paths.LOGS.exists() and not os.access(paths.LOGS, os.R_OK | os.X_OK):
        raise GpufenceError(f"only root can read the audit trail in {paths.LOGS}")
    with contextlib.suppress(GpufenceError):
        client.ask(protocol.FlushLog(), _FLUSH_SECONDS)
    concerns_gpu = None if gpu is None else reader.concerning(gpu, read_gpus())

    def is_wanted(record: Record) -> bool:
        is_job = job in (None, record.get("job")) or str(record.get("job")).startswith(
            (f"{job}@", f"{job}.")
        )
        is_user = user in (None, record.get("user"), str(record.get("uid")))
        return is_job and is_user and (not concerns_gpu or concerns_gpu(record))

    first = next(reader.read(), None)
    begins = first["time"] if first else None
    if at:
        tenures = history.tenures_at(reader.read(with_denials=False), at)
        tenures = [each for each in tenures if is_wanted(each.lease)]
        held = list(filter(is_wanted, history.quarantines_at(reader.read(with_denials=False), at)))
        if as_json:
            leases = [each.as_json() for each in tenures]
            print_json({"at": at, "log_begins": begins, "leases": leases, "quarantines": held})
        else:
            view.show_tenures(tenures, held, at, begins)
        return
    records = filter(is_wanted, reader.read(since or ""))
    records = filter(lambda record: not until or record["time"] <= until, records)
    if summary and as_json:
        tallies = [asdict(each) for each in history.summarise(records)]
        print_json({"log_begins": begins, "summary": tallies})
    elif summary:
        view.show_summary(history.summarise(records), begins and max(begins, since or ""))
    elif as_json:
        for record in records:
            print_json(record, indent=None)
    else:
        view.show_records(records)


@click.command(cls=Command)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Replace this file in one step, as node_exporter's textfile collector needs.",
)
@json_option
def metrics(output: Path | None, as_json: bool) -> None:
    """Print the node's state in Prometheus's text format."""
    from .. import files, metrics

    if output and as_json:
        raise click.UsageError("give --output or --json, not both")
    if output and not output.parent.is_dir():
        raise GpufenceError(f"there is no directory {output.parent}")
    if output and output.exists() and not output.is_file():
        raise GpufenceError(f"{output} is no regular file, so it is not replaced")
    found = metrics.collect()
    if as_json:
        print_json(metrics.as_json(found))
    elif output:
        files.replace(output, metrics.as_text(found), 0o644)
    else:
        click.echo(metrics.as_text(found), nl=False)
