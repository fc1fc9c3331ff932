"""The command that adds up."""

import time
from pathlib import Path

import click

from .common import json_option
from .failures import Command
from .trails import prepare_own_trail, progress, since_option, trails_argument, until_option


@click.command(cls=Command)
@click.option(
    "--by",
    type=click.Choice(["user", "group", "job", "gpu", "node"]),
    default="user",
    help="The first column.  [default: user]",
)
@since_option
@until_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@trails_argument
def report(
    by: str,
    since: str | None,
    until: str | None,
    as_csv: bool,
    as_json: bool,
    places: tuple[Path, ...],
) -> None:
    """Add up GPU-hours, the share that jobs held, waits, kills, denials and quarantines.

    It reads this node's audit trail, or the files and folders that you have copied from many.
    """
    from ..report import spans
    from ..report.totals import Totals
    from ..trail import moment, sources
    from .views import report as view

    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    if since and until and since > until:
        raise click.UsageError("--since is after --until")
    is_live = not places and prepare_own_trail(with_use=True)
    trails = sources.among(places) if places else sources.local()
    begins = min((each.begins for each in trails), default=None)
    start = moment(since).timestamp() if since else 0
    end = moment(until).timestamp() if until else float("inf")
    timelines = None
    if by == "gpu" and begins and not (as_csv or as_json):
        last = sources.last_time(trails) if places else time.time()
        timelines = view.timelines(max(start, moment(begins).timestamp()), min(end, last))

    totals = Totals(by, start, end, timelines)
    with progress(trails) as advance:
        for trail in trails:
            for amount in spans.amounts(sources.records(trail, advance), is_live):
                totals.add(amount)
    if as_csv:
        view.print_csv(by, totals)
    elif as_json:
        view.print_json(by, totals, {"since": since, "until": until, "log_begins": begins})
    else:
        view.show(by, totals, begins and max(begins, since or ""), until, timelines)
