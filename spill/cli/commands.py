"""The commands. Each builds a plan and hands it to `run`."""

from typing import Any

import click

import spill as library
from spill.cli import options
from spill.cli.failures import ReportingGroup
from spill.cli.run import run


@click.group(cls=ReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(library.__version__, prog_name="spill")
def spill() -> None:
    """Process Parquet and Arrow data larger than memory, under a limit that holds."""


@spill.command()
@options.inputs
@click.option("--by", required=True, metavar="KEYS", help="Columns, each with an optional :desc.")
@options.common
def sort(inputs: tuple[str, ...], by: str, **common: Any) -> None:
    """Sort rows. Ties keep their order, and nulls come last.

    \b
    Example:
      spill sort docs/ -o sorted.parquet --by lang,score:desc --memory 512MB
    """
    run(library.scan(inputs).sort(*options.sort_keys(by)), **common)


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
