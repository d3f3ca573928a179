"""Where plans start."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from spill.api.plan import Plan, node_of
from spill.errors import PlanError
from spill.formats.text.options import TextOptions, Types
from spill.logical.concat import Concat
from spill.logical.scan import Scan
from spill.sources.opening import open_source


def scan(
    source: Any,
    *,
    filesystem: Any = None,
    union_by_name: bool = False,
    late_materialization: bool = True,
    format: Literal["csv", "tsv", "jsonl"] | None = None,
    schema: Types | None = None,
    infer_all: bool = False,
    encoding: str | None = None,
    skip_lines: int | None = None,
    keep_empty_rows: bool = False,
    day_first: bool | None = None,
    delimiter: str | None = None,
    quote: str | None = None,
    escape: str | None = None,
    header: bool | None = None,
    decimal_mark: Literal[".", ","] | None = None,
) -> Plan:
    """Start a plan from a path, a URI, a glob, a list of them, or any Arrow table or stream.

    Files are recognised by their content. Until the plan runs, only their metadata is read, or the
    first rows of CSV and JSON Lines, which may also come from an open binary file.

    Args:
        filesystem: One of pyarrow's or fsspec's, on which the paths are.
        union_by_name: Whether a column or a field that some files lack is null there.
        late_materialization: Whether a filter that follows reads its own columns first, and the
            others only where it matches.
        format: Of text that neither its name nor its content gives away. This and all that follow
            are for text alone.
        schema: The types of any columns that are not to be inferred.
        infer_all: Infer types from every row, and not from a sample.
        encoding: If it is not UTF-8.
        skip_lines: How many lines come before the header or the first row.
        keep_empty_rows: Whether an empty line is a row of nulls.
        day_first: Whether 01/02/2024 is in February.
        delimiter, quote, escape, header, decimal_mark: Of CSV, if its first rows do not show them.
    """
    text = TextOptions.of(
        format=format,
        schema=schema,
        infer_all=infer_all,
        encoding=encoding,
        skip_lines=skip_lines,
        keep_empty_rows=keep_empty_rows,
        day_first=day_first,
        delimiter=delimiter,
        quote=quote,
        escape=escape,
        header=header,
        decimal_mark=decimal_mark,
    )
    return scan_with(source, text, filesystem, union_by_name, late_materialization)


def scan_with(
    source: Any, text: TextOptions, filesystem: Any, union_by_name: bool, late_materialization: bool
) -> Plan:
    if isinstance(source, Plan):
        if text.given:
            raise PlanError(f"{text.given[0]}= is for text files, not for a plan")
        return source
    return Plan(Scan.of(open_source(source, filesystem, union_by_name, text), late_materialization))


def concat(sources: Iterable[Any], *, union_by_name: bool = False) -> Plan:
    """The rows of plans, or of anything that `scan` takes, in turn. They run one at a time.

    Columns are matched and widened as those of files are. With `union_by_name`, one that an input
    lacks is null there.
    """
    if isinstance(sources, str | os.PathLike) or hasattr(sources, "__arrow_c_stream__"):
        raise TypeError("concat takes a list of plans or inputs")
    return Plan(Concat.of([node_of(each) for each in sources], union_by_name))
