"""Commands that put gpufence onto a node, and take it off."""

import os

import click

from .. import paths
from ..errors import NodeError, warn
from .common import answer, json_option
from .failures import Command, Group


def _require_root() -> None:
    if os.geteuid() != 0:
        raise NodeError("only root may change the installation")


@click.group(cls=Group)
def service() -> None:
    """Install or remove the systemd units, after pip install."""


@service.command(cls=Command)
@json_option
def install(as_json: bool) -> None:
    """Write the units into /etc/systemd/system, and the udev rules.

    It enables and starts nothing.
    """
    from .. import config
    from ..install import units

    _require_root()
    mode, written = config.load(paths.CONFIG).mode, list(map(str, units.install()))
    lines = [*(f"Wrote {path}" for path in written), "Next: systemctl enable --now gpufence"]
    if mode == "enforce":
        lines.append(f'It enforces at once. To audit first, put mode = "audit" into {paths.CONFIG}')
    answer(as_json, {"units": written, "mode": mode}, lines)


@service.command(cls=Command)
@json_option
def remove(as_json: bool) -> None:
    """Disarm, stop the daemon, and delete the units."""
    from ..install import removal, units

    _require_root()
    units.refuse_if_packaged("is installed: remove that instead")
    removal.switch_off()
    removed = list(map(str, units.remove()))
    answer(as_json, {"units": removed}, [*(f"Deleted {p}" for p in removed), "Nothing is fenced."])
    if removal.hooks_in_use():
        warn("take gpufence's lines out of the scheduler before you uninstall it")


@click.command(cls=Command, hidden=True)
@click.argument("event", type=click.Choice(["installed", "removing"]))
def package(event: str) -> None:
    """For the scripts of the deb and the rpm."""
    from ..install import package

    _require_root()
    package.installed() if event == "installed" else package.removing()
