"""Runs a command's plan under a limit on the whole process, and reports on it."""

import dataclasses
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spill.cli.options import TEXT_SETTINGS, names, types

if TYPE_CHECKING:
    from spill import Plan, Stats

_PIPE = re.compile(r"-|/dev/stdin|/dev/fd/\d+")


def begin(memory: int | None, quiet: bool = False) -> click.Context:
    """Until the command ends, notices are shown, and any compiling keeps to the limit."""
    from spill_kernels import LOADER_LIBRARY, compiling_within
    from spill_memory import system

    system.release_libraries(LOADER_LIBRARY)  # Before pyarrow's are added to it.
    from spill.cli.display import notices
    from spill.runtime.compiling import room_within
    from spill.runtime.options import ProcessLimit

    context = click.get_current_context()
    context.with_resource(notices(quiet))
    context.with_resource(compiling_within(lambda: room_within(ProcessLimit(memory))))
    return context


def scan(inputs: Sequence[str], options: dict[str, Any]) -> "Plan":
    """Takes the options that concern the input out of `options`."""
    (plan,) = scan_each([inputs], options)
    return prepared(plan, options)


def scan_each(sides: Sequence[Sequence[str]], options: dict[str, Any]) -> list["Plan"]:
    """Of several sides, each has the options for text that suit it."""
    context = begin(options.get("memory"), options.get("quiet", False))
    from spill.api.inputs import scan_with
    from spill.formats.text.options import TextOptions

    text = TextOptions.of(
        format=options.pop("input_format"),
        schema=types(options.pop("schema")),
        is_shared=len(sides) > 1,
        **{name: options.pop(name) for name in TEXT_SETTINGS},
    )
    settings = options.pop("union_by_name"), options.pop("late_materialization", True)
    if sum(path == "-" for inputs in sides for path in inputs) > 1:
        raise click.UsageError("standard input can be read only once")
    plans = [scan_with(_opened(inputs, context), text, None, *settings) for inputs in sides]
    for name in text.schema.keys() - {name for plan in plans for name in plan.schema.names}:
        raise click.BadParameter(f"no input has a column {name!r}", param_hint="--schema")
    return plans


def _opened(inputs: Sequence[str], context: click.Context) -> Any:
    """A pipe is - or what a shell makes of <(command)."""
    if not any(pipes := [_PIPE.fullmatch(path) for path in inputs]):
        return inputs
    if len(pipes) > 1:
        raise click.UsageError("a pipe cannot be read together with other inputs")
    return (
        context.with_resource(click.open_file(inputs[0], "rb"))
        if inputs[0] != "-"
        else sys.stdin.buffer
    )


def prepared(plan: "Plan", options: dict[str, Any]) -> "Plan":
    """Takes the steps that come before a command's own out of `options`."""
    for column in options.pop("explode"):
        plan = plan.explode(column)
    for column in options.pop("with"):
        name, equals, formula = column.partition("=")
        if not (name.strip() and equals) or name[-1] in "<>!":
            raise click.BadParameter(f"{column!r} is not NAME=SQL", param_hint="--with")
        plan = plan.with_columns({name.strip(): formula})
    for condition in options.pop("where"):
        plan = plan.filter(condition)
    fraction, by, seed = (options.pop(name) for name in ("sample", "sample_by", "sample_seed"))
    if fraction is None and (by or seed is not None):
        raise click.UsageError(f"--sample-{'by' if by else 'seed'} needs --sample")
    return plan if fraction is None else plan.sample(fraction, seed=seed or 0, by=names(by) or None)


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
    partition_by: Sequence[str] = (),
    output_delimiter: str | None = None,
    **options: Any,
) -> None:
    from spill.api.outputs import partitioned
    from spill.api.plan import Plan, node_of
    from spill.cli.display import progress_bars, summary
    from spill.formats.registry import format_for_output
    from spill.runtime.options import ProcessLimit
    from spill_memory import system
    from spill_memory.timeline import check_json_output

    output = "-" if output == "/dev/stdout" else output
    if scheduler is not None:
        _prepare_for_dask()
    if columns:
        plan = plan.select(names(columns))
    if limit is not None:
        plan = plan.limit(limit)
    if explain:
        if partition_by:
            keys, count = names(partition_by), options.get("partitions")
            plan = Plan(partitioned(node_of(plan), keys, count))
        name = options["format"] or format_for_output(Path(output), is_folder=True).name
        process: Any = None if memory is None else ProcessLimit(memory)
        settings = {"lazy": options["lazy"], "ordered": not unordered, "client": scheduler}
        click.echo(plan.explain(format=name, memory=process, **settings))
        return
    if stats == output == "-":
        raise click.UsageError("--stats and the rows cannot both go to standard output")
    if stats is not None and stats != "-":
        check_json_output(stats, "stats")
        if os.path.realpath(stats) == os.path.realpath(output):
            raise OSError("the stats and the output cannot be the same file")
    system.keep_free_heap()
    target = sys.stdout.buffer if output == "-" else output
    quiet = quiet or (output == "-" and sys.stdout.isatty())  # Bars would be drawn over the rows.
    options |= {"partition_by": names(partition_by) or None, "delimiter": output_delimiter}
    with progress_bars(quiet) as progress:
        options |= {"memory": ProcessLimit(memory), "ordered": not unordered, "progress": progress}
        result = plan.write(target, client=scheduler, **options)
    if stats is not None:
        _write_stats(result, stats)
    if not quiet:
        click.echo(summary(result), err=True)


def _prepare_for_dask() -> None:
    try:
        import distributed
    except ImportError:
        raise click.UsageError(
            "--scheduler needs Dask: install spill with the extra 'dask'"
        ) from None
    # This process does without pandas, which Dask would report as a mismatch with its workers.
    warnings.simplefilter("ignore", distributed.versions.VersionMismatchWarning)


def _write_stats(result: "Stats", path: str) -> None:
    with click.open_file(path, "w") as file:
        click.echo(json.dumps(dataclasses.asdict(result), indent=2), file)
