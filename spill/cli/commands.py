"""The commands. Each builds a plan and hands it to `run`."""

from typing import Any

import click

import spill as library
from spill.cli import options
from spill.cli.failures import ReportingGroup
from spill.cli.run import prepared, run, scan, scan_each


@click.group(cls=ReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(library.__version__, prog_name="spill")
def spill() -> None:
    """Process Parquet and Arrow data larger than memory, under a limit that holds."""


@spill.command()
@options.inputs
@options.repeatable(
    "--by", required=True, metavar="KEYS", help="Columns, each with an optional :desc."
)
@options.common
def sort(inputs: tuple[str, ...], by: tuple[str, ...], **common: Any) -> None:
    """Sort rows. Ties keep their order, and nulls come last.

    \b
    Example:
      spill sort docs/ -o sorted.parquet --by lang,score:desc --memory 512MB
    """
    plan = scan(inputs, common)
    run(plan.sort(*options.sort_keys(by, plan.schema.names)), **common)


@spill.command()
@click.argument("left")
@click.argument("right")
@options.repeatable("--on", metavar="NAMES", help="Keys that both sides have.")
@options.repeatable("--left-on", metavar="NAMES", help="Keys, if the sides name them differently.")
@options.repeatable("--right-on", metavar="NAMES")
@click.option(
    "--how", type=click.Choice(["inner", "left", "right", "full", "semi", "anti"]), default="inner"
)
@click.option("--suffix", help="For right columns whose names the left has too.")
@options.common
def join(left: str, right: str, how: Any, suffix: str | None, **common: Any) -> None:
    """Join two inputs, keeping the left's order. --where applies to the joined rows.

    \b
    Example:
      spill join docs/ vectors.parquet -o joined.parquet --on id --how left
    """
    given = {name: common.pop(name) for name in ("on", "left_on", "right_on")}
    keys = {name: options.names(texts) for name, texts in given.items() if texts}
    left_plan, right_plan = scan_each([[left], [right]], common)
    joined = left_plan.join(right_plan, how=how, suffix=suffix, **keys)
    run(prepared(joined, common), **common)


@spill.command()
@options.inputs
@options.repeatable("--by", required=True, metavar="NAMES", help="The keys.")
@options.repeatable(
    "--agg",
    metavar="NAME=FUNCTION[:COLUMN]",
    help="count, count_distinct, sum, mean, min, max, first, last or list. Repeat it for more.",
)
@options.common
def group(
    inputs: tuple[str, ...], by: tuple[str, ...], agg: tuple[str, ...], **common: Any
) -> None:
    """Give one row for each group, in order of first appearance.

    \b
    Example:
      spill group orders/ -o users.parquet --by user --agg n=count --agg total=sum:quantity
    """
    groups = scan(inputs, common).group_by(options.names(by))
    run(groups.aggregate(**options.aggregates(agg)), **common)


@spill.command()
@options.inputs
@options.repeatable("--on", metavar="NAMES", help="The keys.  [default: all columns]")
@click.option("--keep", type=click.Choice(["first", "last"]), default="first", show_default=True)
@options.repeatable(
    "--order-by", metavar="KEYS", help="What first and last mean.  [default: input order]"
)
@options.common
def distinct(
    inputs: tuple[str, ...],
    on: tuple[str, ...],
    keep: Any,
    order_by: tuple[str, ...],
    **common: Any,
) -> None:
    """Keep one row for each key, in input order.

    \b
    Example:
      spill distinct crawl/ -o newest.parquet --on url --order-by fetched:desc
    """
    plan = scan(inputs, common)
    keys, order = options.names(on) or None, options.sort_keys(order_by, plan.schema.names) or None
    run(plan.distinct(keys, keep=keep, order_by=order), **common)


@spill.command()
@options.inputs
@click.option("--seed", type=int, help="Fixes the permutation.  [default: a new one each time]")
@options.common
def shuffle(inputs: tuple[str, ...], seed: int | None, **common: Any) -> None:
    """Put all rows in a uniformly random order.

    \b
    Example:
      spill shuffle samples/ -o shards/ --seed 42 --max-file-size 256MB
    """
    run(scan(inputs, common).shuffle(seed=seed), **common)


@spill.command()
@options.inputs
@options.repeatable("--by", required=True, metavar="NAMES", help="The keys to hash.")
@click.option("--partitions", required=True, type=click.IntRange(min=1), metavar="N")
@options.common
def partition(inputs: tuple[str, ...], by: tuple[str, ...], **common: Any) -> None:
    """Split rows into a folder of files, so that equal keys share a file.

    \b
    Example:
      spill partition events/ -o by-user/ --by user --partitions 64
    """
    run(scan(inputs, common), partition_by=options.names(by), **common)


@spill.command()
@options.inputs
@options.common
def copy(inputs: tuple[str, ...], **common: Any) -> None:
    """Convert, project and filter.

    \b
    Example:
      spill copy docs/ -o english.arrow --columns id,text --where "lang = 'en'"
    """
    run(scan(inputs, common), **common)


@spill.command()
@options.inputs
@options.where
@options.union_by_name
@options.memory
def count(inputs: tuple[str, ...], memory: int | None, **common: Any) -> None:
    """Print the number of rows. Without --where, only the files' footers are read.

    \b
    Example:
      spill count docs/ --where "lang = 'en'"
    """
    from spill.runtime.options import ProcessLimit

    process: Any = ProcessLimit(memory)
    plan = scan(inputs, {**common, "quiet": False, "late_materialization": True})
    click.echo(plan.count(memory=process))


@spill.command()
@click.argument("file")
@click.option("--blocks", is_flag=True, help="List every block.")
@click.option("--verify", is_flag=True, help="Check every checksum, and decode every row.")
def inspect(file: str, blocks: bool, verify: bool) -> None:
    """Show a file's schema, blocks, codecs and sizes.

    \b
    Example:
      spill inspect samples.spill --verify
    """
    from spill.cli.inspect import inspect

    for line in inspect(file, list_blocks=blocks, verify=verify):
        click.echo(line)


@spill.command()
@click.option(
    "--memory",
    type=options.SIZE,
    default="256MB",
    show_default=True,
    help="The limit to sort under.",
)
@click.option(
    "--size", type=options.SIZE, help="Of the table in memory.  [default: four times the limit]"
)
@click.option(
    "--dir",
    "folder",
    type=click.Path(exists=True, file_okay=False),
    help="Where its temporary files go.",
)
def demo(memory: int, size: int | None, folder: str | None) -> None:
    """Make a nested table several times larger than a limit, sort it, and verify the result.

    \b
    Example:
      spill demo --memory 256MB
    """
    from spill.cli.demo import run_demo

    run_demo(memory, 4 * memory if size is None else size, folder)
