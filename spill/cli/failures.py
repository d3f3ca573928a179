"""However a command fails, the user gets one message and no traceback."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import click

from spill.cli.options import StrictCommand
from spill.text import printable


class _Stopped(BaseException):
    """Unwinds the job, as Ctrl-C does, so that nothing is left behind."""


def _stop(number: int, frame: FrameType | None) -> None:
    raise _Stopped(number)


@contextlib.contextmanager
def _escaping_usage_errors() -> Iterator[None]:
    """Click quotes some arguments as they were typed."""
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        raise click.UsageError(printable(error.format_message()), error.ctx) from None


class ReportingGroup(click.Group):
    command_class = StrictCommand

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _escaping_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, _stop)
        try:
            with _escaping_usage_errors():
                return super().invoke(ctx)
        except _Stopped as stopped:
            click.echo(f"{ctx.info_name}: stopped", err=True)
            sys.exit(128 + stopped.args[0])
        except BrokenPipeError:  # The reader has had enough, as `head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(128 + signal.SIGPIPE)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except Exception as error:
            if os.environ.get("SPILL_TRACEBACK"):
                raise
            is_expected = isinstance(
                error, MemoryError | OSError | ValueError | TypeError | ArithmeticError
            )
            message = str(error) if is_expected else f"{error!r} (SPILL_TRACEBACK=1 shows where)"
            click.echo(f"{ctx.info_name}: {printable(message)}", err=True)
            sys.exit(1)
