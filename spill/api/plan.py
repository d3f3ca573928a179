"""The public face of a plan."""

import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from spill.api.checks import (
    blueprint_of,
    check_destination,
    checked_function,
    connection,
    listings_of,
    warn_of_unexpected_order,
)
from spill.api.outputs import destination_of, partitioned
from spill.api.plan_reader import PlanReader
from spill.api.shards import Shard, count_rows
from spill.errors import PlanError
from spill.expressions.movable import Written
from spill.expressions.predicate import Predicate
from spill.formats.registry import format_named
from spill.formats.text.options import TextOptions
from spill.formats.writing import FileOptions
from spill.logical import sampling
from spill.logical.asof import AsofJoin, Distance
from spill.logical.computing import Compute, MapBatches, MapColumns
from spill.logical.exploding import Explode
from spill.logical.grouping import Aggregate, Distinct, GroupHead
from spill.logical.join import Join
from spill.logical.names import OrderSpec, column_index, column_indices, sort_keys
from spill.logical.node import Node
from spill.logical.ordering import Shuffle, Sort
from spill.logical.rows import Filter, Project, Slice
from spill.logical.scan import Scan
from spill.runtime.options import RunOptions
from spill.runtime.stats import Progress, Stats
from spill.sources.opening import open_source
from spill.text import printable, shortened
from spill_memory import MemoryManager, Size

Lazy = Literal["auto", "always", "never"]


class Plan:
    """Steps to run on some data. Make one with `scan`; each method returns a new plan."""

    def __init__(self, node: Node) -> None:
        self._node, self._schema = node, node.schema  # Wrong types are refused here.

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def select(self, *columns: str | Sequence[str]) -> "Plan":
        """Keep these columns, in this order."""
        return Plan(Project.of(self._node, column_indices(self.schema, _names(columns))))

    def drop(self, *columns: str | Sequence[str]) -> "Plan":
        dropped = column_indices(self.schema, _names(columns))
        indices = [index for index in range(len(self.schema)) if index not in dropped]
        return Plan(Project.of(self._node, indices))

    def rename(self, names: Mapping[str, str] | None = None, /, **more: str) -> "Plan":
        """From old names to new ones, as a mapping or as keywords."""
        return Plan(Project.renaming(self._node, {**(names or {}), **more}))

    def filter(self, condition: str | pc.Expression) -> "Plan":
        """Keep the rows for which the condition is true, and not false or null.

        It is SQL text, which means what it does in DuckDB, or a pyarrow expression.
        """
        return Plan(Filter((self._node,), Predicate(condition, self.schema)))

    def with_columns(
        self, columns: Mapping[str, Written] | None = None, /, **more: Written
    ) -> "Plan":
        """Add columns, or replace those of the same name, from SQL text or pyarrow expressions.

        Each sees the columns as they were before this step.
        """
        return Plan(Compute.of(self._node, {**(columns or {}), **more}).in_place())

    def map_batches(
        self,
        function: Callable[..., Any],
        *,
        columns: str | Sequence[str] | None = None,
        schema: pa.Schema | None = None,
        batch_rows: int | None = None,
        threads: int | None = None,
        memory: Size = 0,
    ) -> "Plan":
        """Call a function on each RecordBatch. It returns a batch, a table, or a dict of columns.

        Args:
            function: Or a class, which is made once for each thread that calls it.
            columns: It is given just these, and returns as many rows, whose columns are added.
                By default it is given whole batches, and its rows take their place.
            schema: Of what it returns. Without `columns`, by default that of the plan.
            batch_rows: The most that it is given at once.
            threads: The most that call it at once. By default the job's, or for a class 1.
            memory: What it needs for itself on each of those, which the limit then covers.
        """
        checked = checked_function(
            function,
            self.schema if schema is None and columns is None else schema,
            keeps_rows=columns is not None,
            batch_rows=batch_rows,
            threads=threads,
            memory=memory,
        )
        if columns is None:
            return Plan(MapBatches((self._node,), checked))
        given = column_indices(self.schema, columns)
        return Plan(MapColumns((self._node,), checked, given).in_place())

    def explode(self, column: str, *, keep_empty: bool = False) -> "Plan":
        """A row for each item of a list, or entry of a map, which takes its place.

        An empty or null one gives no row; or, with `keep_empty`, one with a null.
        """
        return Plan(Explode((self._node,), column_index(self.schema, column), keep_empty))

    def sample(
        self, fraction: float, *, seed: int, by: str | Sequence[str] | None = None
    ) -> "Plan":
        """Keep each row with this chance. With `by`, equal keys share their fate in every table."""
        keys = None if by is None else column_indices(self.schema, by)
        return Plan(sampling.sample(self._node, fraction, seed, keys))

    def split(
        self, fractions: Sequence[float], *, seed: int, by: str | Sequence[str] | None = None
    ) -> list["Plan"]:
        """A plan for each fraction, and each row in just one. `by` is as in `sample`."""
        keys = None if by is None else column_indices(self.schema, by)
        return list(map(Plan, sampling.split(self._node, fractions, seed, keys)))

    def limit(self, count: int) -> "Plan":
        """Keep the first rows. After a sort or a shuffle, only that many are ever held."""
        if (count := operator.index(count)) < 0:
            raise PlanError(f"a limit cannot be negative: {count}")
        return Plan(Slice((self._node,), range(min(count, sys.maxsize))))

    def shuffle(self, *, seed: int | None = None) -> "Plan":
        """A uniform permutation, fixed by the seed. Without one, a seed is drawn now."""
        return Plan(Shuffle.of(self._node, seed))

    def distinct(
        self,
        on: str | Sequence[str] | None = None,
        *,
        keep: Literal["first", "last"] = "first",
        order_by: OrderSpec | Sequence[OrderSpec] | None = None,
    ) -> "Plan":
        """Keep one row for each value of `on` (by default, of all columns), in input order.

        It is the first or the last in the input, or in the order of `order_by`. Either way, a row
        whose `order_by` is null loses to any other.
        """
        keys = range(len(self.schema)) if on is None else column_indices(self.schema, on)
        order = sort_keys(self.schema, order_by)
        warn_of_unexpected_order(self.schema, [key.column for key in order])
        return Plan(Distinct((self._node,), keys, order, keep))

    def join(
        self,
        other: Any,
        on: str | Sequence[str] | None = None,
        *,
        left_on: str | Sequence[str] | None = None,
        right_on: str | Sequence[str] | None = None,
        how: Literal["inner", "left", "right", "full", "semi", "anti"] = "inner",
        suffix: str | None = None,
    ) -> "Plan":
        """Join with a plan, or anything that `scan` takes. Null keys never match.

        The keys appear once, under their left names. `suffix` is added to right names that the left
        has too. Rows come in left order, then right order, and unmatched right rows come last.
        """
        if (on is None) == (left_on is None) or (on is None) == (right_on is None):
            raise PlanError("join needs either on=, or both left_on= and right_on=")
        right = node_of(other)
        left_keys = column_indices(self.schema, on or left_on or [])
        right_keys = column_indices(right.schema, on or right_on or [])
        return Plan(Join.of(self._node, right, (left_keys, right_keys), how, suffix))

    def join_asof(
        self,
        other: Any,
        on: str,
        *,
        by: str | Sequence[str] | None = None,
        direction: Literal["backward", "forward"] = "backward",
        tolerance: Distance | None = None,
        suffix: str | None = None,
    ) -> "Plan":
        """Give each row, in order, the other's columns as of its `on`, or nulls. Nothing need be
        sorted.

        Its match has the same `by`, and the latest `on` that is not after its own; or, going
        forward, the earliest that is not before. Of ties, that is the last, or going forward the
        first. `tolerance` is the furthest that it may be: a number, or a timedelta.
        """
        right, names = node_of(other), [*_names([by or []]), on]
        keys = column_indices(self.schema, names), column_indices(right.schema, names)
        return Plan(AsofJoin.between(self._node, right, keys, direction, tolerance, suffix))

    def group_by(self, *keys: str | Sequence[str]) -> "GroupBy":
        """Follow this with `aggregate` or `head`. Null keys form a group."""
        return GroupBy(self._node, column_indices(self.schema, _names(keys)))

    def sort(self, *keys: OrderSpec | list[OrderSpec]) -> "Plan":
        """Each key is a name, or a name and "ascending" or "descending". Stable; nulls last."""
        listed = (key if isinstance(key, list) else [key] for key in keys)
        order = [key for each in listed for key in sort_keys(self.schema, each)]
        warn_of_unexpected_order(self.schema, [key.column for key in order])
        return Plan(Sort((self._node,), order))

    def explain(
        self,
        *,
        lazy: Lazy = "auto",
        ordered: bool = True,
        format: str = "parquet",
        client: Any = None,
        memory: Size | MemoryManager | None = None,
    ) -> str:
        """The steps that would run, which columns stay lazy, and why the others do not.

        Without `memory`, it is the plan for rows that do not fit in it.
        """
        options = None if memory is None else RunOptions(memory=memory)
        output = format_named(format)
        with connection(client) as client:
            return blueprint_of(self._node, lazy, ordered, output, client, False, options).explain()

    def write(
        self,
        path: str | os.PathLike[str] | IO[bytes],
        *,
        memory: Size | MemoryManager | None = None,
        client: Any = None,
        filesystem: Any = None,
        format: str | None = None,
        compression: str | None = None,
        compression_level: int | None = None,
        row_group_size: int | None = None,
        delimiter: str | None = None,
        guard_formulas: bool = False,
        max_file_size: Size | None = None,
        partition_by: str | Sequence[str] | None = None,
        partitions: int | None = None,
        overwrite: bool = False,
        sync: bool = True,
        spill_dir: str | os.PathLike[str] | None = None,
        max_disk: Size | None = None,
        spill_codec: str = "auto",
        lazy: Lazy = "auto",
        ordered: bool = True,
        threads: int | None = None,
        progress: Callable[[Progress], object] | None = None,
        timeline: str | os.PathLike[str] | None = None,
    ) -> Stats:
        """Run the plan into a file or a folder, which appears whole or not at all.

        Args:
            path: A file; or a folder, if it ends with "/" or the output is split. An open binary
                file gets the rows as they come.
            memory: The most that the job may add to this process, or a manager to share. By
                default, half of the free memory.
            client: A `distributed.Client` or a scheduler's address, to run on that cluster.
                `memory`, `spill_dir`, `max_disk` and `threads` are then each worker's.
            filesystem: One of pyarrow's or fsspec's, on which `path` is.
            format: "parquet", "arrow", "arrow-stream", "orc", "spill", "csv", "tsv" or "jsonl". By
                default, by the extension.
            compression: Of the output. By default Snappy for Parquet, and otherwise none.
            compression_level: For zstd, gzip, brotli or lz4. By default, the codec's own.
            row_group_size: The rows of each Parquet row group. By default, as memory allows.
            delimiter: Of CSV.
            guard_formulas: Put a ' before text in CSV that a spreadsheet would run as a formula.
            max_file_size: Split the output into files whose name order is row order.
            partition_by: Split it into a Hive folder for each value of these columns.
            partitions: Split it instead into this many files, by a hash of those columns.
            sync: Whether a local output is on the disk before it appears, to outlast a power cut.
            spill_dir: Where spill files go. By default, the temporary folder.
            max_disk: The most that spill files may take at once.
            spill_codec: "none", "lz4", "zstd" or "snappy", or "auto" for whichever is fastest.
            lazy: Whether carried columns are packed into lazy rows; "auto" does where it pays.
            ordered: False gives up the order of rows, but for that of sort keys, to save time.
            threads: By default, one for each core, within a container's quota.
            progress: Called on this thread as rows are read and written.
            timeline: A JSON file in which to record memory over time, for `spill-stress draw`.
        """
        node = partitioned(self._node, partition_by, partitions)
        destination = destination_of(
            node,
            path,
            filesystem,
            format,
            FileOptions(
                compression=compression,
                compression_level=compression_level,
                group_rows=row_group_size,
                delimiter=delimiter,
                guard_formulas=guard_formulas,
            ),
            max_file_size=max_file_size,
            overwrite=overwrite,
            sync=sync,
        )
        if client is not None and destination.pipe is not None:
            raise PlanError("a cluster writes to a path, and not to an open file")
        options = RunOptions(
            memory=memory,
            spill_dir=spill_dir,
            max_disk=max_disk,
            spill_codec=spill_codec,
            threads=threads,
            progress=progress,
            timeline=timeline,
        )
        check_destination(node, destination, options)
        output, is_one_file = destination.format, not destination.is_folder
        with connection(client) as client:
            blueprint = blueprint_of(node, lazy, ordered, output, client, is_one_file, options)
            if client is not None:
                from spill.distributed import driver  # Dask is optional.

                return driver.write(client, blueprint, listings_of(node), destination, options)
        program = blueprint.program()
        return program.write(destination, program.encoder_for(destination), options)

    def to_reader(
        self,
        *,
        memory: Size | MemoryManager | None = None,
        batch_rows: int | None = None,
        shard: tuple[int, int] | None = None,
        skip_rows: int = 0,
        drop_last: bool = False,
        spill_dir: str | os.PathLike[str] | None = None,
        max_disk: Size | None = None,
        spill_codec: str = "auto",
        lazy: Lazy = "auto",
        ordered: bool = True,
        threads: int | None = None,
        progress: Callable[[Progress], object] | None = None,
        timeline: str | os.PathLike[str] | None = None,
    ) -> pa.RecordBatchReader:
        """Run the plan as its batches are read, with the options of `write`.

        The batches are yours: they stay valid, and no longer count against the limit. Closing the
        reader, or dropping it, stops the job.

        Args:
            batch_rows: Every batch but the last has exactly this many.
            shard: `(rank, world)`. The shards of one plan are disjoint, have all its rows between
                them, and differ in size by at most one.
            skip_rows: Leave out this many of the shard's first rows, to resume.
            drop_last: Give only full batches, and as many as every other shard gives.
        """
        rank, world = map(operator.index, (0, 1) if shard is None else shard)
        own = Shard(rank, world, batch_rows, operator.index(skip_rows), drop_last)
        options = RunOptions(
            memory=memory,
            spill_dir=spill_dir,
            max_disk=max_disk,
            spill_codec=spill_codec,
            threads=threads,
            progress=progress,
            timeline=timeline,
        )
        return PlanReader(self.schema, own.batches(self._node, options, lazy, ordered))

    def count(self, *, memory: Size | MemoryManager | None = None) -> int:
        """The number of rows. The plan runs only if its files' footers do not tell."""
        return count_rows(self._node, RunOptions(memory=memory))

    def head(self, count: int = 10, *, memory: Size | MemoryManager | None = None) -> pa.Table:
        """The first rows."""
        return self.limit(count).to_reader(memory=memory).read_all()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Lets other engines read the plan. Each call runs it afresh, with the default options."""
        return self.to_reader().__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        count, schema = self._node.row_count, self.schema
        columns = shortened(", ".join(f"{field.name}: {field.type}" for field in schema), 400)
        rows = "" if count is None else f"{count:,} rows of "
        return printable(f"<Plan: {self._node.describe()}; {rows}{columns or 'no columns'}>")


class GroupBy:
    """The groups of a plan, waiting for their aggregates."""

    def __init__(self, node: Node, keys: list[int]) -> None:
        self._node, self._keys = node, keys

    def aggregate(
        self, /, **aggregates: str | tuple[str, str] | tuple[str, str, Mapping[str, Any]]
    ) -> Plan:
        """One row for each group, in order of first appearance: its keys, then these.

        Each is "count", or a function and a column. The functions are count, count_distinct, sum,
        mean, min and max, which skip nulls, and first, last and list, which do not. Sum and mean
        also take vectors, element by element. A list may have settings too, as in
        `("list", "item", {"order_by": "ts", "last": 50})`; "first" keeps the other end.
        """
        node = Aggregate.of(self._node, self._keys, aggregates)
        compared = node.columns_of(lambda each: each.function in ("min", "max"))
        warn_of_unexpected_order(self._node.schema, [*compared, *node.order_columns])
        return Plan(node)

    def head(self, count: int, *, order_by: OrderSpec | Sequence[OrderSpec] | None = None) -> Plan:
        """The first rows of each group, in the input or by `order_by`. Groups come in key order."""
        order = sort_keys(self._node.schema, order_by)
        warn_of_unexpected_order(self._node.schema, [key.column for key in order])
        return Plan(
            GroupHead((self._node,), self._keys, order, min(operator.index(count), sys.maxsize))
        )


def node_of(source: Any) -> Node:
    """Of a plan, or of anything that `scan` takes."""
    if isinstance(source, Plan):
        return source._node
    return Scan.of(open_source(source, None, False, TextOptions()), True)


def _names(given: Sequence[str | Sequence[str]]) -> list[str]:
    return [name for each in given for name in ([each] if isinstance(each, str) else each)]
