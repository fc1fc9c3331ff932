"""Turns each error into one line and an exit code."""

import signal
import sys
from typing import Any, NoReturn

import click

from ..errors import GpufenceError, describe, warn


def fail(message: str, code: int) -> NoReturn:
    warn(message)
    sys.exit(code)


def _fail_on_usage(error: click.UsageError, ctx: click.Context, code: int) -> NoReturn:
    words = " ".join(error.format_message().split())
    fail(f"{words} (see {ctx.command_path} --help)", code)


class Group(click.Group):
    """The top command, which reports an unknown subcommand in one line."""

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        try:
            return super().resolve_command(ctx, args)
        except click.UsageError as error:
            _fail_on_usage(error, ctx, Command.usage_code)


class Command(click.Command):
    """A command whose errors are one line and an exit code."""

    failure_code = 1
    usage_code = 2

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            _fail_on_usage(error, ctx, self.usage_code)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click keeps quiet about it
        except click.UsageError as error:
            _fail_on_usage(error, ctx, self.usage_code)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except (GpufenceError, OSError) as error:
            fail(describe(error), self.failure_code)


class Check(Command):
    """A command for which exit code 1 means a finding, and 3 a failure."""

    failure_code = 3


class Launcher(Command):
    """A command that runs another. It fails with 125, as env does, to leave lower codes free."""

    failure_code = usage_code = 125
    allow_interspersed_args = False
