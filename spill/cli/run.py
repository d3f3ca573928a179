"""Runs a command's plan under a limit on the whole process, and reports on it."""

import contextlib
import dataclasses
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spill.cli.options import names

if TYPE_CHECKING:
    from spill import Plan, Stats


def scan(inputs: Sequence[str], options: dict[str, Any]) -> "Plan":
    """Takes the options that concern the input out of `options`."""
    (plan,) = scan_each([inputs], options)
    return prepared(plan, options)


def scan_each(sides: Sequence[Sequence[str]], options: dict[str, Any]) -> list["Plan"]:
    import spill
    from spill.cli.display import notices

    click.get_current_context().with_resource(notices(options["quiet"]))  # Until the command ends.
    settings = {name: options.pop(name) for name in ("late_materialization", "union_by_name")}
    return [spill.scan(inputs, **settings) for inputs in sides]


def prepared(plan: "Plan", options: dict[str, Any]) -> "Plan":
    """Takes --with and --where out of `options`."""
    for column in options.pop("with", ()):
        name, equals, formula = column.partition("=")
        if not (name.strip() and equals) or name[-1] in "<>!":
            raise click.BadParameter(f"{column!r} is not NAME=SQL", param_hint="--with")
        plan = plan.with_columns({name.strip(): formula})
    for condition in options.pop("where"):
        plan = plan.filter(condition)
    return plan


def run(
    plan: "Plan",
    *,
    output: str,
    memory: int | None,
    columns: Sequence[str] = (),
    limit: int | None = None,
    unordered: bool = False,
    explain: bool = False,
    stats: str | None = None,
    quiet: bool = False,
    scheduler: str | None = None,
    **options: Any,
) -> None:
    from spill.cli.display import progress_bars, summary
    from spill.formats.registry import format_for_output
    from spill.runtime.options import ProcessLimit
    from spill_memory import system
    from spill_memory.timeline import check_json_output

    if columns:
        plan = plan.select(names(columns))
    if limit is not None:
        plan = plan.limit(limit)
    if explain:
        name = options["format"] or format_for_output(Path(output), is_folder=True).name
        process: Any = None if memory is None else ProcessLimit(memory)
        with _connected(scheduler) as client:
            settings = {"lazy": options["lazy"], "ordered": not unordered, "client": client}
            click.echo(plan.explain(format=name, memory=process, **settings))
        return
    if stats is not None and stats != "-":
        check_json_output(stats, "stats")
        if os.path.realpath(stats) == os.path.realpath(output):
            raise OSError("the stats and the output cannot be the same file")
    system.keep_free_heap()
    with progress_bars(quiet) as progress, _connected(scheduler) as client:
        options |= {"memory": ProcessLimit(memory), "ordered": not unordered, "progress": progress}
        result = plan.write(output, client=client, **options)
    if stats is not None:
        _write_stats(result, stats)
    if not quiet:
        click.echo(summary(result), err=True)


def _connected(scheduler: str | None) -> contextlib.AbstractContextManager[Any]:
    if scheduler is None:
        return contextlib.nullcontext()
    try:
        import distributed
    except ImportError:
        raise click.UsageError("--scheduler needs Dask: pip install 'lazyspill[dask]'") from None
    # This process does without pandas, which Dask would report as a mismatch with its workers.
    warnings.simplefilter("ignore", distributed.versions.VersionMismatchWarning)
    client: contextlib.AbstractContextManager[Any] = distributed.Client(scheduler)
    return client


def _write_stats(result: "Stats", path: str) -> None:
    with click.open_file(path, "w") as file:
        click.echo(json.dumps(dataclasses.asdict(result), indent=2), file)
