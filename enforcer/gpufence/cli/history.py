"""The command that looks back."""

import functools
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .common import complete_gpu, complete_lease, details_option, json_option, print_json
from .failures import Command
from .trails import (
    at_option,
    prepare_own_trail,
    progress,
    since_option,
    trails_argument,
    until_option,
)

if TYPE_CHECKING:
    from ..trail import Record

Filter = Callable[["Record"], bool]


@click.command(cls=Command)
@click.option("--job", metavar="NAME", shell_complete=complete_lease, help="Only this job's.")
@click.option("--gpu", metavar="GPU", shell_complete=complete_gpu, help="Only this GPU's.")
@click.option("--user", metavar="USER", help="Only those of this user, or submitter.")
@since_option
@until_option
@at_option
@click.option(
    "--summary", is_flag=True, help="Count who was denied, refused or killed, or would be."
)
@details_option
@json_option
@trails_argument
def log(
    job: str | None,
    gpu: str | None,
    user: str | None,
    since: str | None,
    until: str | None,
    at: str | None,
    summary: bool,
    details: bool,
    as_json: bool,
    places: tuple[Path, ...],
) -> None:
    """Show the audit trail.

    It has leases, waits, handovers, kills, refusals, quarantines and counted denials. With
    --summary, it can add up the trails that you have copied from many nodes.
    """
    from ..trail import reader
    from .views import log as view

    if at and (since or until or summary):
        raise click.UsageError("--at goes with neither --since, --until nor --summary")
    if since and until and since > until:
        raise click.UsageError("--since is after --until")
    if places and (gpu or not summary):
        raise click.UsageError("other trails go with --summary, and not with --gpu")
    if not places:
        prepare_own_trail()
    is_wanted = _filter(job, gpu, user, is_local=not places)

    def is_in_time(record: "Record") -> bool:
        return (since or "") <= str(record["time"]) <= (until or "9")

    if at:
        _show_moment(at, is_wanted, as_json)
    elif summary:
        _show_summary(places, since, lambda each: is_in_time(each) and is_wanted(each), as_json)
    else:
        records: Iterable[Record] = filter(is_wanted, filter(is_in_time, reader.read(since or "")))
        records = _of_one_job(job, list(records)) if job else records
        if not as_json:
            view.show_records(records, details)
        for record in records if as_json else ():
            print_json(record, indent=None)


def _filter(job: str | None, gpu: str | None, user: str | None, is_local: bool) -> Filter:
    from .. import names
    from ..node.exemptions import existing_users
    from ..trail import reader

    concerns_gpu = None
    if gpu is not None:
        from ..verify import read_gpus

        concerns_gpu = reader.concerning(gpu, read_gpus())
    uids_of = functools.cache(lambda name: existing_users([name]))

    # A job's first records can be from before its alias was known.
    hint = f'"alias": "{job}'.encode(errors="replace")
    named = (
        each.record()
        for each in (reader.lines(warns=False) if job and is_local else ())
        if hint in each.text
    )
    aliased = {e.get("job") for e in named if e and job and names.is_job_or_part(job, None, e)}

    def is_wanted(record: "Record") -> bool:
        is_job = job is None or names.is_job_or_part(job, record.get("job"), record)
        is_job |= record.get("job") in aliased
        is_user = user is None or names.is_of_user(user, record)
        if not is_user and user and record.get("user") == str(record.get("uid")):
            is_user = record["uid"] == uids_of(user).get(user)  # the directory was slow to name it
        return is_job and is_user and (not concerns_gpu or concerns_gpu(record))

    return is_wanted


def _of_one_job(typed: str, records: "list[Record]") -> "list[Record]":
    """Refuses an id that the jobs of several schedds have had."""
    from .. import names

    named = (each for each in records if names.is_job(typed, each.get("job"), each))
    jobs = {each["global_id"]: each for each in named if each.get("global_id")}
    if len(jobs) > 1:
        raise names.ambiguous(typed, ((each["job"], each) for each in jobs.values()))
    return records


def _show_moment(at: str, is_wanted: Filter, as_json: bool) -> None:
    from .. import trail
    from ..trail import moments, reader
    from .views import log as view

    now = trail.stamp(time.time())
    found = moments.at(reader.lines(), at, now)
    if at > max(now, found.latest):
        raise click.UsageError("that time is in the future")
    first = next(reader.read(), None)
    begins = first["time"] if first else None
    tenures = [each for each in found.tenures.values() if is_wanted(each.lease)]
    held = list(filter(is_wanted, found.quarantines.values()))
    if as_json:
        leases = [each.as_json() for each in tenures]
        print_json({"at": at, "log_begins": begins, "leases": leases, "quarantines": held})
    else:
        view.show_tenures(tenures, held, at, begins)


def _show_summary(
    places: tuple[Path, ...], since: str | None, is_wanted: Filter, as_json: bool
) -> None:
    from dataclasses import asdict

    from ..trail import history, reader, sources
    from .views import log as view

    if places:
        trails = sources.among(places)
        begins: str | None = min(each.begins for each in trails)
        with progress(trails) as advance:
            records = (record for each in trails for record in sources.records(each, advance))
            tallies = history.summarise(filter(is_wanted, records))
    else:
        begins = next((each["time"] for each in reader.read()), None)
        tallies = history.summarise(filter(is_wanted, reader.read(since or "")))
    fix = _exempting_line([each.container for each in tallies if each.container])
    if as_json:
        print_json({"log_begins": begins, "summary": list(map(asdict, tallies)), "fix": fix})
    else:
        view.show_summary(tallies, begins and max(begins, since or ""), fix, bool(places))


def _exempting_line(containers: list[str]) -> str | None:
    """Words the setting that would exempt these containers too, unless they all are exempt."""
    from ..config import as_line
    from ..verify import settings

    exempt = dict.fromkeys(settings().exempt_containers)
    wanted = exempt | dict.fromkeys(containers)
    return as_line("exempt_containers", list(wanted)) if wanted != exempt else None
