"""Commands that set a node up, and switch gpufence on and off."""

import os
import sys
from pathlib import Path

import click

from .. import client, paths, protocol, schedulers
from ..errors import DaemonDownError, warn
from .common import answer, json_option, print_json, tell_schedulers
from .failures import Command


@click.command(cls=Command)
@click.option(
    "--config",
    "file",
    type=click.Path(dir_okay=False, path_type=Path),
    help=f"Read this file instead of {paths.CONFIG}.",
)
@click.option("--check", is_flag=True, help="Print the settings as JSON, and start nothing.")
def daemon(file: Path | None, check: bool) -> None:
    """Arm the guard and serve leases, in the foreground.

    Stopping the daemon leaves the guard armed. SIGHUP is as `gpufence reload`.
    """
    import logging

    from .. import config, store

    if file and not file.exists() and (check or not store.load_settings(file.absolute())):
        raise click.BadParameter(f"File '{file}' does not exist.", param_hint="'--config'")
    if check:
        print_json(config.as_table(config.load(file or paths.CONFIG)))
        return
    from ..daemon.main import run
    from ..trail import journal

    handler = journal.Handler()
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    try:
        run(file.absolute() if file else paths.CONFIG)
    finally:
        handler.flush()  # so that the cause of a failure is the last line


@click.command(cls=Command)
@json_option
def reload(as_json: bool) -> None:
    """Have the daemon read its configuration again.

    It returns once the new settings are in force. A file with a fault changes nothing. A switch to
    mode "audit" or "off" needs no daemon.
    """
    try:
        reply = client.ask(protocol.Reload())
    except DaemonDownError as error:
        reply = _reload_without_daemon(error)
    lines = [f"Now: {each}" for each in reply["changes"]] or [f"{reply['file']} has no change."]
    answer(as_json, reply, lines)
    for warning in reply["warnings"]:
        warn(warning)
    tell_schedulers()


def _reload_without_daemon(silence: DaemonDownError) -> protocol.Reply:
    from .. import config
    from ..daemon import unattended

    if os.geteuid() != 0 or not (done := unattended.reload()):
        raise silence
    file, settings, is_armed = done
    for admin in schedulers.all_admins():
        admin.after_disarm()
    warnings = [str(silence)] if settings.mode == "audit" else []
    if is_armed and settings.mode == "off":
        warnings.append("the guard stays for the fenced jobs; reload again when they have ended")
    changes = [config.as_line("mode", settings.mode)]
    return {"file": str(file), "changes": changes, "warnings": warnings}


@click.command(cls=Command, hidden=True)
def refence() -> None:
    """For udev: fence the devices that have appeared."""
    from ..daemon import unattended

    unattended.refence()


@click.command(cls=Command)
@json_option
def disarm(as_json: bool) -> None:
    """Remove the guard until the daemon next starts. Signals no job."""
    from ..disarm import disarm

    was_armed, renumbered = disarm()
    lines = ["The guard is removed." if was_armed else "No guard was armed."]
    lines.append("Nothing is fenced until the daemon next starts.")
    if renumbered:
        lines.append(
            "These jobs number their GPUs from 0, so a new process may pick the wrong one:"
        )
    lines += (f"  {lease}: {', '.join(map(str, lease.gpus))}" for lease in renumbered)
    answer(
        as_json, {"was_armed": was_armed, "renumbered": [each.name for each in renumbered]}, lines
    )
    for admin in schedulers.all_admins():
        admin.after_disarm()


@click.command(cls=Command)
@click.argument("scheduler", type=click.Choice(schedulers.names()))
@click.option("--write", is_flag=True, help="Install or update the lines, each file in one step.")
@click.option("--check", is_flag=True, help="Change nothing, and exit 1 if --write would.")
@click.option(
    "--file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="With --write or --check: keep the lines at the end of this file.",
)
@json_option
def integrate(scheduler: str, write: bool, check: bool, file: Path | None, as_json: bool) -> None:
    """Print, install or check gpufence's lines in a scheduler's configuration.

    --write does not reconfigure the scheduler. It prints "changed" or "unchanged" first.
    """
    if write and check:
        raise click.UsageError("give --write or --check, not both")
    if file and not (write or check):
        raise click.UsageError("--file goes with --write or --check")
    admin = schedulers.admin(scheduler)
    found = admin.update_lines(file and file.absolute(), write) if write or check else admin.lines()
    document: dict[str, object] = {"configuration": found.configuration, "warnings": found.warnings}
    if write or check:
        document |= {"changed": bool(found.changed), "file": str(found.file)}
        names = ", ".join(map(str, found.changed))
        if not found.changed:
            line = f"unchanged: {found.file} has gpufence's lines"
        elif write:
            line = f"changed: {names}; now run: {admin.reconfigure_command}"
        else:
            line = f"differs: {names}; run: gpufence integrate {scheduler} --write"
        answer(
            as_json, document, [line + f" --file {file}" * bool(check and file and found.changed)]
        )
    elif as_json:
        print_json(document)
    else:
        click.echo(found.configuration, nl=False)
    for warning in found.warnings:
        warn(f"warning: {warning}")
    if check and found.changed:
        sys.exit(1)


@click.command(cls=Command)
@click.argument("shell", type=click.Choice(["bash", "fish", "zsh"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    In bash: eval "$(gpufence completion bash)"
    """
    click.echo(completion_script(context.find_root().command, shell), nl=False)


def completion_script(root: click.Command, shell: str) -> str:
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script
    return script(root, {}, "gpufence", "_GPUFENCE_COMPLETE").source().rstrip() + "\n"
