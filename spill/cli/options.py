"""The options that commands share, and the little languages of their values."""

import collections
import datetime
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
_UNITS = {"ms": "milliseconds", "s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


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
        if colon and not has_direction and key not in columns and name in columns:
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


def types(specs: Sequence[str]) -> dict[str, str]:
    """From `zip=string`."""
    pairs = [spec.rpartition("=") for spec in specs]
    for name, _, type_name in pairs:
        if not name:
            raise click.BadParameter(f"{type_name!r} is not NAME=TYPE", param_hint="--schema")
    return {name: type_name for name, _, type_name in pairs}


def tolerance(text: str) -> float | datetime.timedelta:
    """A number, with a unit if it is of time."""
    if not (found := re.fullmatch(rf"(\d+(\.\d+)?) ?({'|'.join(_UNITS)})?", text.strip())):
        raise click.BadParameter(
            f"{text!r} is not a number, or one followed by {', '.join(_UNITS)}",
            param_hint="--tolerance",
        )
    number = float(found[1]) if found[2] else int(found[1])
    return datetime.timedelta(**{_UNITS[found[3]]: number}) if found[3] else number


class _Mark(click.ParamType):  # type: ignore[type-arg]
    """One character. A tab is hard to type, so it has names."""

    name = "char"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return "\t" if value in ("tab", "\\t") else str(value)


class SizeType(click.ParamType):  # type: ignore[type-arg]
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
_INPUT = [
    click.option(
        "--union-by-name", is_flag=True, help="Fill columns that some input files lack with nulls."
    ),
    click.option(
        "--input-format",
        type=click.Choice(["csv", "tsv", "jsonl"]),
        help="Of text.  [default: by its name or content]",
    ),
    repeatable("--schema", metavar="NAME=TYPE", help="The type of a column of CSV or JSON Lines."),
    click.option("--infer-all", is_flag=True, help="Infer types from every row, not a sample."),
    click.option("--encoding", metavar="NAME", help="Of text.  [default: utf-8]"),
    click.option(
        "--skip-lines", type=click.IntRange(min=0), metavar="N", help="Above the header or rows."
    ),
    click.option("--keep-empty-rows", is_flag=True, help="Read an empty line as a row of nulls."),
    click.option(
        "--day-first/--no-day-first", default=None, help="Whether 01/02/2024 is in February."
    ),
    click.option("--delimiter", type=_Mark(), help="Of CSV inputs.  [default: as each shows]"),
    click.option("--quote", type=_Mark(), help="Of CSV inputs; '' is none.  [default: \"]"),
    click.option("--escape", type=_Mark(), help="What comes before a quote in a quoted value."),
    click.option("--header/--no-header", default=None, help="Whether CSV starts with names."),
    click.option("--decimal-mark", type=click.Choice([".", ","]), help="Of CSV inputs."),
]
TEXT_SETTINGS = (
    *("infer_all", "encoding", "skip_lines", "keep_empty_rows"),
    *("day_first", "delimiter", "quote", "escape", "header", "decimal_mark"),
)
_STEPS = [
    repeatable("--explode", metavar="NAME", help="Give a row for each item of this list, first."),
    repeatable("--with", metavar="NAME=SQL", help="Add or replace a column, before --where."),
    repeatable("--where", metavar="SQL", help="Keep only the input rows that meet each condition."),
    click.option(
        "--sample",
        type=click.FloatRange(0, 1),
        metavar="FRACTION",
        help="Then keep each row with this chance.",
    ),
    repeatable("--sample-by", metavar="NAMES", help="Keep or drop equal keys together."),
    click.option("--sample-seed", type=int, metavar="N", help="[default: 0]"),
]
columns = repeatable("--columns", metavar="NAMES", help="Keep only these columns of the result.")

_COMMON = [
    click.option(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="A file such as a.parquet or a.jsonl.zst, a folder/, or - for standard output.",
    ),
    memory,
    columns,
    click.option(
        "--limit", type=click.IntRange(min=0), metavar="N", help="Keep only its first rows."
    ),
    *_STEPS,
    *_INPUT,
    click.option(
        "--late-materialization/--no-late-materialization",
        default=True,
        help="Read other columns only where --where matches.  [default: on]",
    ),
    click.option("--max-file-size", type=SIZE, help="Split the output into a folder of files."),
    repeatable("--partition-by", metavar="NAMES", help="Write a Hive folder for each value."),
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
    click.option("--output-delimiter", type=_Mark(), help="Of a CSV output.  [default: ,]"),
    click.option(
        "--guard-formulas", is_flag=True, help="Keep a spreadsheet from running text in CSV."
    ),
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


def _with_all(options: Sequence[Callable[[F], F]], command: F) -> F:
    for option in reversed(options):
        command = option(command)
    return command


def common(command: F) -> F:
    """Of the commands that write."""
    return _with_all(_COMMON, command)


def reading(command: F) -> F:
    """Of those that only look."""
    return _with_all([memory, *_STEPS, *_INPUT], command)


def scanning(command: F) -> F:
    return _with_all(_INPUT, command)
