"""The options that commands share, and the little languages of their values."""

import collections
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


class StrictCommand(click.Command):
    """Refuses a repeated option that cannot add up. Click would keep the last, in silence."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = collections.Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option, count in given.items():
            is_switch = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not (option.multiple or is_switch):
                spellings = " / ".join(option.opts[-1:] + option.secondary_opts)
                raise click.UsageError(f"{spellings} can be given only once", ctx)
        return super().parse_args(ctx, args)


def names(texts: Sequence[str]) -> list[str]:
    r"""Column names between commas. `\,` is a comma inside a name."""
    pieces = (piece for text in texts for piece in re.split(r"(?<!\\),", text))
    return [name.replace("\\,", ",").strip() for name in pieces]


def sort_keys(texts: Sequence[str], columns: Sequence[str]) -> list[tuple[str, str]]:
    keys = []
    for key in names(texts):
        name, colon, direction = key.rpartition(":")
        has_direction = colon and direction.lower() in ("asc", "ascending", "desc", "descending")
        if not has_direction and key not in columns and name in columns:
            raise click.UsageError(
                f"{key!r} has the direction {direction!r}, which is neither asc nor desc"
            )
        keys.append((name, direction.lower()) if has_direction else (key, "asc"))
    return keys


def aggregates(specs: Sequence[str]) -> dict[str, str | tuple[str, str]]:
    """From `total=sum:quantity`, or from `sum:quantity`, which is then named `sum_quantity`."""
    parsed: dict[str, str | tuple[str, str]] = {}
    for spec in specs:
        name, _, call = (
            spec.partition("=") if "=" in spec else (spec.replace(":", "_", 1), "", spec)
        )
        function, colon, column = call.partition(":")
        if name in parsed:
            raise click.BadParameter(f"two aggregates are named {name!r}", param_hint="--agg")
        parsed[name] = (function, column) if colon else function
    return parsed


class SizeType(click.ParamType[int]):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        from spill_memory import parse_size

        try:
            return parse_size(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _FormatName(click.Choice[str]):
    """The formats are imported only when one is named, so that help is instant."""

    case_sensitive = True

    def __init__(self) -> None:
        pass

    @property
    def choices(self) -> Sequence[str]:  # type: ignore[override]
        from spill.formats.registry import FORMATS

        return list(FORMATS)


SIZE = SizeType()
repeatable = functools.partial(click.option, multiple=True)
inputs = click.argument("inputs", nargs=-1, required=True, metavar="IN...")

memory = click.option(
    "--memory",
    type=SIZE,
    help="Peak resident size of the process, such as 512MB.  [default: half of what is free]",
)
where = repeatable(
    "--where", metavar="SQL", help="Keep only the input rows that meet each condition."
)
union_by_name = click.option(
    "--union-by-name", is_flag=True, help="Fill columns that some input files lack with nulls."
)

_COMMON = [
    click.option(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="A .parquet, .arrow or .spill file, or a folder/.",
    ),
    memory,
    repeatable("--columns", metavar="NAMES", help="Keep only these columns of the result."),
    click.option(
        "--limit", type=click.IntRange(min=0), metavar="N", help="Keep only its first rows."
    ),
    repeatable("--with", metavar="NAME=SQL", help="Add or replace a column, before --where."),
    where,
    union_by_name,
    click.option(
        "--late-materialization/--no-late-materialization",
        default=True,
        help="Read other columns only where --where matches.  [default: on]",
    ),
    click.option("--max-file-size", type=SIZE, help="Split the output into a folder of files."),
    click.option(
        "--format",
        type=_FormatName(),
        metavar="NAME",
        help="Of the output, such as parquet or arrow.  [default: by its extension]",
    ),
    click.option(
        "--compression",
        metavar="NAME",
        help="Of the output: snappy, zstd, lz4, gzip, brotli or none.",
    ),
    click.option("--compression-level", type=int, metavar="N", help="[default: the codec's own]"),
    click.option(
        "--row-group-size",
        type=click.IntRange(min=1),
        metavar="ROWS",
        help="Of a Parquet output.  [default: as memory allows]",
    ),
    click.option(
        "--spill-codec",
        type=click.Choice(["auto", "none", "lz4", "zstd", "snappy"]),
        default="auto",
        help="Compression of spill files.",
    ),
    click.option(
        "--spill-dir", metavar="DIR", help="Where spill files go.  [default: the temporary folder]"
    ),
    click.option("--max-disk", type=SIZE, help="The most that spill files may take at once."),
    click.option(
        "--lazy",
        type=click.Choice(["auto", "always", "never"]),
        default="auto",
        help="Whether carried columns travel as lazy rows.",
    ),
    click.option(
        "--unordered",
        is_flag=True,
        help="Give up the order of rows, but for sort keys, to save time.",
    ),
    click.option(
        "--threads", type=click.IntRange(min=1), metavar="N", help="[default: one for each core]"
    ),
    click.option(
        "--scheduler",
        metavar="ADDRESS",
        help="Run on this Dask cluster; --memory is each worker's.",
    ),
    click.option(
        "--explain", is_flag=True, help="Show the plan and each column's fate, and do not run it."
    ),
    click.option(
        "--stats", metavar="FILE", help="Write the summary as JSON; - is standard output."
    ),
    click.option(
        "--timeline", metavar="FILE", help="Record memory over time, for spill-stress to draw."
    ),
    click.option("--overwrite", is_flag=True, help="Replace the output if it exists."),
    click.option(
        "--sync/--no-sync",
        default=True,
        help="Have the output on the disk before it appears.  [default: on]",
    ),
    click.option("-q", "--quiet", is_flag=True, help="Print only errors."),
]


def common(command: F) -> F:
    for option in reversed(_COMMON):
        command = option(command)
    return command
