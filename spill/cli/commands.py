"""The commands. One that writes builds a plan, and hands it to `run`."""

from typing import Any

import click

import spill as library
from spill.cli import options
from spill.cli.failures import ReportingGroup
from spill.cli.run import begin, prepared, run, scan, scan_each


@click.group(cls=ReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(library.__version__, prog_name="spill")
def spill() -> None:
    """Process Parquet, Arrow, ORC, CSV and JSON Lines larger than memory, within a limit."""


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
    "--how",
    type=click.Choice(["inner", "left", "right", "full", "semi", "anti"]),
    help="[default: inner]",
)
@click.option("--suffix", help="For right columns whose names the left has too.")
@click.option(
    "--asof", metavar="NAME", help="Match each left row with the latest right row by this."
)
@click.option("--direction", type=click.Choice(["backward", "forward"]))
@click.option("--tolerance", metavar="N", help="The furthest match, such as 5 or 90s or 7d.")
@options.common
def join(
    left: str, right: str, how: Any, suffix: str | None, asof: str | None, **common: Any
) -> None:
    """Join two inputs, keeping the left's order. --where applies to the joined rows.

    \b
    Examples:
      spill join docs/ vectors.parquet -o joined.parquet --on id --how left
      spill join labels/ features/ -o train.parquet --on user --asof ts --tolerance 7d
    """
    given = {name: common.pop(name) for name in ("on", "left_on", "right_on")}
    keys = {name: options.names(texts) for name, texts in given.items() if texts}
    direction, tolerance = common.pop("direction"), common.pop("tolerance")
    if asof is None and (direction or tolerance):
        raise click.UsageError("--direction and --tolerance need --asof")
    if asof is not None and (how not in (None, "left") or keys.keys() - {"on"}):
        raise click.UsageError("--asof keeps every left row, and takes its keys from --on")
    left_plan, right_plan = scan_each([[left], [right]], common)
    if asof is None:
        joined = left_plan.join(right_plan, how=how or "inner", suffix=suffix, **keys)
    else:
        joined = left_plan.join_asof(
            right_plan,
            on=asof,
            by=keys.get("on"),
            direction=direction or "backward",
            tolerance=options.tolerance(tolerance) if tolerance else None,
            suffix=suffix,
        )
    run(prepared(joined, common), **common)


@spill.command()
@options.inputs
@options.repeatable("--by", required=True, metavar="NAMES", help="The keys.")
@options.repeatable(
    "--agg",
    metavar="NAME=FUNCTION[:COLUMN]",
    help="count, count_distinct, sum, mean, min, max, first, last or list. Repeat it for more.",
)
@click.option(
    "--head", type=click.IntRange(min=0), metavar="N", help="Or keep each group's first rows."
)
@options.repeatable("--order-by", metavar="KEYS", help="The order for --head, and within lists.")
@click.option(
    "--first", type=click.IntRange(min=1), metavar="N", help="Cut lists to their first items."
)
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Or to their last.")
@options.common
def group(
    inputs: tuple[str, ...],
    by: tuple[str, ...],
    agg: tuple[str, ...],
    head: int | None,
    **common: Any,
) -> None:
    """Give one row for each group, in order of first appearance, or the first rows of each.

    \b
    Examples:
      spill group orders/ -o users.parquet --by user --agg n=count --agg total=sum:quantity
      spill group events/ -o seen.parquet --by user --agg list:item --order-by ts --last 50
      spill group scores/ -o best.parquet --by user --head 10 --order-by score:desc
    """
    plan = scan(inputs, common)
    groups, aggregates = plan.group_by(options.names(by)), options.aggregates(agg)
    order = options.sort_keys(common.pop("order_by"), plan.schema.names) or None
    cuts = {end: count for end in ("first", "last") if (count := common.pop(end)) is not None}
    if head is not None:
        if aggregates or cuts:
            raise click.UsageError("--head keeps whole rows, so it takes no aggregates")
        return run(groups.head(head, order_by=order), **common)
    settings = cuts | ({"order_by": order} if order else {})
    lists: dict[str, Any] = {
        name: (*each, settings) for name, each in aggregates.items() if each[0] == "list"
    }
    if settings and not lists:
        raise click.UsageError("--order-by, --first and --last need an aggregate list:COLUMN")
    if order and any(each[0] in ("first", "last") for each in aggregates.values()):
        raise click.UsageError("first and last go by the input's order, and not by --order-by")
    return run(groups.aggregate(**{**aggregates, **lists}), **common)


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
@options.repeatable("--by", required=True, metavar="NAMES", help="The keys.")
@click.option(
    "--partitions",
    type=click.IntRange(min=1),
    metavar="N",
    help="Files to spread the keys over, by hash.  [default: a Hive folder for each value]",
)
@options.common
def partition(inputs: tuple[str, ...], by: tuple[str, ...], **common: Any) -> None:
    """Split rows into a folder of files, so that equal keys share a file.

    \b
    Examples:
      spill partition events/ -o by-user/ --by user --partitions 64
      spill partition events/ -o by-day/ --by day
    """
    if common.pop("partition_by"):
        raise click.UsageError("this command takes its keys from --by, not --partition-by")
    run(scan(inputs, common), partition_by=by, **common)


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
@options.reading
def count(inputs: tuple[str, ...], **common: Any) -> None:
    """Print the number of rows. Where the files' footers tell it, no more is read.

    \b
    Example:
      spill count docs/ --where "lang = 'en'"
    """
    from spill.runtime.options import ProcessLimit

    process: Any = ProcessLimit(common["memory"])
    click.echo(scan(inputs, common).count(memory=process))


@spill.command()
@options.inputs
@click.option("-n", "count", type=click.IntRange(min=0), default=10, show_default=True, metavar="N")
@options.columns
@options.reading
def head(inputs: tuple[str, ...], count: int, columns: tuple[str, ...], **common: Any) -> None:
    """Show the first rows, with long values cut short.

    \b
    Example:
      spill head web/ -n 5 --columns url,text
    """
    from spill.cli.head import table_of
    from spill.runtime.options import ProcessLimit

    process: Any = ProcessLimit(common["memory"])
    plan = scan(inputs, common)
    plan = plan.select(options.names(columns)) if columns else plan
    for line in table_of(plan.limit(count).to_reader(memory=process)):
        click.echo(line)


@spill.command()
@click.argument("file", metavar="PATH")
@click.option("--blocks", is_flag=True, help="List every block of a file.")
@click.option("--verify", is_flag=True, help="Check every checksum, and decode every row.")
@options.scanning
def inspect(file: str, blocks: bool, verify: bool, **settings: Any) -> None:
    """Show the schema and sizes of a file or a folder, and a file's blocks and codecs.

    \b
    Examples:
      spill inspect samples.spill --verify
      spill inspect by-day/
    """
    from spill.cli.inspect import inspect

    (plan,) = scan_each([[file]], settings)
    for line in inspect(plan, file, list_blocks=blocks, verify=verify):
        click.echo(line)


@spill.command("compile")
@click.option(
    "--cpu",
    type=click.Choice(["native", "x86-64-v4", "x86-64-v3", "x86-64-v2", "generic"]),
    default="native",
    show_default=True,
    help="This processor, or a level that every machine to use the cache has.",
)
@options.memory
def compile_kernels(cpu: str, memory: int | None) -> None:
    """Compile every kernel now, so that no job waits for it. SPILL_CACHE_DIR says where to.

    \b
    Examples:
      spill compile --memory 256MB
      SPILL_CACHE_DIR=/opt/spill spill compile --cpu x86-64-v3
    """
    begin(memory)
    from spill.cli.compile import fill_cache

    click.echo(fill_cache(cpu))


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
    begin(memory)
    from spill.cli.demo import run_demo

    run_demo(memory, 4 * memory if size is None else size, folder)
