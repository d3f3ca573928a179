"""What a person sees on standard error: notices, progress bars and the closing summary."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import click

from spill.runtime.stats import Progress, Stats
from spill.text import printable
from spill_memory import format_size

_PHASES = {"read": "Reading", "merge": "Merging", "write": "Writing"}


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _notice(record.getMessage())


def _notice(message: object, *details: object) -> None:
    print(f"spill: {printable(str(message))}", file=sys.stderr)


@contextlib.contextmanager
def notices(quiet: bool) -> Iterator[None]:
    logger = logging.getLogger("spill")
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore" if quiet else None))
        warnings.showwarning = _notice  # type: ignore[assignment]
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR if quiet else logging.INFO)
        logger.addHandler(handler := _Notices())
        stack.callback(logger.removeHandler, handler)
        yield


def progress_bars(quiet: bool) -> AbstractContextManager[Callable[[Progress], None] | None]:
    """Yields the callback that moves the bars, if there is a terminal to draw them on."""
    return _bars() if sys.stderr.isatty() and not quiet else contextlib.nullcontext()


@contextlib.contextmanager
def _bars() -> Iterator[Callable[[Progress], None]]:
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.completed:,} rows"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    terminal = console.Console(file=sys.stderr)
    with progress.Progress(
        *columns, console=terminal, transient=True, refresh_per_second=4
    ) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def update(state: Progress) -> None:
            if state.phase not in tasks:
                tasks[state.phase] = bars.add_task(_PHASES[state.phase], total=state.total_rows)
            bars.update(tasks[state.phase], completed=state.rows)

        yield update


def summary(stats: Stats) -> str:
    files = f" in {len(stats.files):,} files" if len(stats.files) > 1 else ""
    lines = {
        "Rows": f"{stats.rows:,} ({format_size(stats.output_bytes)}{files})",
        "Time": f"{stats.seconds:.1f} s",
        "Peak memory": " of ".join(
            map(format_size, (stats.peak_memory_bytes, stats.memory_limit_bytes))
        ),
        "Spilled": format_size(stats.spilled_bytes) if stats.spilled_bytes else "nothing",
    }
    if stats.exchanged_bytes:
        lines["Exchanged"] = format_size(stats.exchanged_bytes)
    return "\n".join(
        f"{click.style(f'{name:<12}', bold=True)} {value}" for name, value in lines.items()
    )
