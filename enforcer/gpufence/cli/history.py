"""The command that looks back."""

import contextlib
import functools
import os
import time

import click

from .. import client, paths, protocol
from ..errors import GpufenceError
from .common import complete_gpu, complete_lease, json_option, print_json
from .failures import Command

_FLUSH_SECONDS = 3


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
    from ..node.exemptions import existing_users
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

    uids_of = functools.cache(lambda name: existing_users([name]))

    def is_wanted(record: Record) -> bool:
        is_job = job in (None, record.get("job")) or str(record.get("job")).startswith(
            (f"{job}@", f"{job}.")
        )
        is_user = user in (None, record.get("user"), str(record.get("uid")))
        if not is_user and user and record.get("user") == str(record.get("uid")):
            is_user = record["uid"] == uids_of(user).get(user)  # the directory was slow to name it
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
    if summary:
        tallies = history.summarise(records)
        fix = _exempting_line([each.container for each in tallies if each.container])
        if as_json:
            print_json({"log_begins": begins, "summary": list(map(asdict, tallies)), "fix": fix})
        else:
            view.show_summary(tallies, begins and max(begins, since or ""), fix)
    elif as_json:
        for record in records:
            print_json(record, indent=None)
    else:
        view.show_records(records)


def _exempting_line(containers: list[str]) -> str | None:
    """Words the setting that would exempt these containers too, unless they all are exempt."""
    from ..config import as_line
    from ..verify import settings

    exempt = dict.fromkeys(settings().exempt_containers)
    wanted = exempt | dict.fromkeys(containers)
    return as_line("exempt_containers", list(wanted)) if wanted != exempt else None
