"""What a plan's methods check or work out before they hand it to the planner."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from spill.errors import OutputError, PlanError, check_count
from spill.execution.functions import Function
from spill.execution.output.destination import Destination
from spill.formats.format import Format
from spill.formats.parquet.annotations import has_order
from spill.logical.node import Node
from spill.logical.ordering import Shuffle, Sort
from spill.logical.rows import Project
from spill.logical.scan import Scan
from spill.logical.spreading import Partition, PartitionByValue
from spill.planner.distribution import Cluster
from spill.planner.planning import Blueprint, make_blueprint
from spill.runtime.options import RunOptions
from spill.sources.paths import Listing
from spill_memory import Size, parse_size
from spill_rowformat.plain import converter_of
from spill_rowformat.plain.repeats import OrderedDictionaryConverter


def warn_of_unexpected_order(schema: pa.Schema, compared: Iterable[int]) -> None:
    """On behalf of the caller of a plan's method."""
    for field in (schema.field(column) for column in compared):
        if any(
            isinstance(converter, OrderedDictionaryConverter)
            for converter in converter_of(field).walk()
        ):
            warnings.warn(
                f"column {field.name!r} is an ordered dictionary, but is compared by value. For "
                "the dictionary's own order, join a table of each value's rank, and use the rank",
                stacklevel=3,
            )
        if isinstance(field.type, pa.OpaqueType) or not has_order(field):
            warnings.warn(
                f"column {field.name!r} has a type that Arrow lacks, and is compared as it is "
                "stored, which may not be in the order of its values",
                stacklevel=3,
            )


def checked_function(
    call: Callable[..., Any],
    schema: pa.Schema | None,
    *,
    keeps_rows: bool,
    memory: Size,
    **counts: int | None,
) -> Function:
    if not callable(call):
        raise TypeError(f"map_batches takes a function or a class, not {call!r}")
    if not isinstance(schema, pa.Schema):
        raise TypeError("map_batches needs schema=, a pyarrow Schema of what the function returns")
    if not len(schema) or len(set(schema.names)) < len(schema):
        raise PlanError(f"schema= needs columns, each with a name of its own: {schema.names}")
    for field in schema:
        converter_of(field)
    for name, count in counts.items():
        check_count(name, count)
    nbytes = parse_size(memory)
    return Function(call=call, schema=schema, keeps_rows=keeps_rows, memory_bytes=nbytes, **counts)


def listings_of(root: Node) -> list[Listing]:
    scans = [node for node in root.walk() if isinstance(node, Scan)]
    return [scan.source.listing for scan in scans if scan.source.listing]


def check_destination(root: Node, destination: Destination, options: RunOptions) -> None:
    borrowed = (node.source.read_by_others for node in root.walk() if isinstance(node, Scan))
    destination.check([*listings_of(root), *filter(None, borrowed)])
    destination.check_size(_stored_bytes_if_all_are_kept(root))
    if options.timeline is not None and Path(options.timeline).resolve() == destination.path:
        raise OutputError("the timeline and the output cannot be the same file")


def _stored_bytes_if_all_are_kept(node: Node) -> int:
    """Of the files that a plan only puts in another order. For any other plan, 0."""
    *steps, leaf = node.walk()
    if not isinstance(leaf, Scan) or not leaf.source.listing:
        return 0
    kinds = Project | Sort | Shuffle | Partition | PartitionByValue
    is_whole = all(isinstance(s, kinds) and len(s.schema) == len(leaf.schema) for s in steps)
    return leaf.expected_bytes or 0 if is_whole else 0


def connection(client: Any) -> contextlib.AbstractContextManager[Any]:
    if client is None:
        return contextlib.nullcontext()
    from spill.distributed.clients import connected  # Dask is optional.

    return connected(client)


def blueprint_of(
    node: Node,
    lazy: str,
    ordered: bool,
    output: Format,
    client: Any,
    is_one_file: bool,
    options: RunOptions | None,
) -> Blueprint:
    cluster = None
    if client is not None:
        from spill.distributed.clients import worker_count  # Dask is optional.

        cluster = Cluster(worker_count(client), is_one_file)
    stores_lazy_rows = output.encoder.stores_lazy_rows
    return make_blueprint(
        node,
        lazy=lazy,
        ordered=ordered,
        stores_lazy_rows=stores_lazy_rows,
        cluster=cluster,
        room_bytes=options.likely_budget_bytes if options else 0,
    )
