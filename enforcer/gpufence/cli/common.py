"""What several commands share."""

import contextlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import click

from .. import client, protocol, schedulers
from ..errors import GpufenceError, printable

JSON_FORMAT = 1

_COMPLETION_SECONDS = 1

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
details_option = click.option("--details", is_flag=True, help="Fold nothing away.")


def print_json(document: dict[str, Any], indent: int | None = 2) -> None:
    click.echo(json.dumps({"format": JSON_FORMAT, **document}, indent=indent))


def answer(as_json: bool, document: dict[str, Any], lines: Iterable[str]) -> None:
    if as_json:
        print_json(document)
    else:
        click.echo("".join(f"{printable(line)}\n" for line in lines), nl=False)


def tell_schedulers() -> None:
    """Call it after a change of the mode or of a quarantine."""
    for admin in schedulers.all_admins():
        admin.after_change()


def _completing(
    choices: Callable[[protocol.Reply], Iterable[object]],
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(_context: click.Context, _parameter: click.Parameter, begun: str) -> list[str]:
        with contextlib.suppress(GpufenceError):
            found = choices(client.ask(protocol.Status(), _COMPLETION_SECONDS))
            names = dict.fromkeys(str(each) for each in found if each is not None)
            return [name for name in names if name.startswith(begun) and name.isprintable()]
        return []

    return complete


complete_lease = _completing(lambda status: (lease["name"] for lease in status["leases"]))
complete_gpu = _completing(
    lambda status: (gpu[key] for gpu in status["gpus"] for key in ("index", "id"))
)
