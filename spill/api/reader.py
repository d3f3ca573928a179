"""Files read by hand: a read schema, ranges and seeks, with the machinery of a plan's scan."""

import dataclasses
import operator
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill import metadata
from spill.batches.row_sets import RowChoice, checked_ranges, checked_selection
from spill.expressions.predicate import Predicate
from spill.formats.reading import Meter
from spill.logical.names import column_indices
from spill.logical.node import Node
from spill.logical.rows import Project
from spill.logical.scan import Scan
from spill.planner.planning import make_blueprint
from spill.runtime.options import RunOptions
from spill.sources.dataset import Dataset
from spill.sources.paths import find_files
from spill_kernels import Int64s
from spill_memory import MemoryManager, Size


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadMetrics:
    """The work done so far, reading ahead included. A read in one phase counts as payload."""

    probe_bytes: int = 0
    probe_rows: int = 0
    payload_bytes: int = 0
    payload_rows: int = 0
    """Rows decoded, which is more than those given only where a column has to be read whole."""
    skipped_rows: int = 0
    """Those that statistics ruled out before any was read."""


def open_reader(
    source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    filesystem: Any = None,
    union_by_name: bool = False,
    memory: Size | MemoryManager | None = None,
    threads: int | None = None,
    late_materialization: bool = True,
    spill_dir: str | os.PathLike[str] | None = None,
) -> "Reader":
    """Open a Parquet, ORC, Arrow or `.spill` file, or any set of them that `scan` takes.

    Up to `threads` groups of rows are read ahead at once, inside `memory`.
    """
    options = RunOptions(memory=memory, threads=threads, spill_dir=spill_dir)
    paths = [source] if isinstance(source, str | os.PathLike) else source
    dataset = Dataset(find_files(paths, filesystem), union_by_name=union_by_name)
    return Reader(dataset, options, late_materialization)


class Reader:
    """Gives rows in order, and at first all of them. For one thread at a time."""

    def __init__(self, dataset: Dataset, options: RunOptions, is_late: bool) -> None:
        self._dataset, self._options, self._is_late = dataset, options, is_late
        self._meter = Meter()
        self._ranges: list[tuple[int, int]] | None = None
        self._batches: Generator[pa.RecordBatch, None, None] | None = None
        self._is_closed = False
        self.set_read_schema()

    @property
    def file_schema(self) -> pa.Schema:
        return self._dataset.schema

    @property
    def num_rows(self) -> int:
        """Of the files, whatever is being read of them."""
        return self._dataset.row_count or 0

    @property
    def schema(self) -> pa.Schema:
        """Of the batches."""
        return self._schema

    @property
    def next_row(self) -> int:
        """Every row still to come has this number or a higher one."""
        return self._next_row

    @property
    def row_numbers(self) -> Int64s:
        """Where the rows of the latest batch are in the files."""
        return self._row_numbers

    @property
    def read_ranges(self) -> list[tuple[int, int]] | None:
        return None if self._ranges is None else list(self._ranges)

    @property
    def metrics(self) -> ReadMetrics:
        return ReadMetrics(**self._meter.snapshot())

    def set_read_schema(
        self,
        columns: str | Sequence[str] | None = None,
        *,
        predicate: str | pc.Expression | None = None,
        selection: Any = None,
    ) -> None:
        """Start again from the first row, keeping the read ranges. An error changes nothing.

        Args:
            columns: Names, in the order wanted. By default, all.
            predicate: Only rows for which this SQL or pyarrow expression is true are given.
                It may read any column.
            selection: And only these: row numbers, or a flag for each row.
        """
        schema = self.file_schema
        self._columns, self._predicate, self._selection = (
            list(range(len(schema))) if columns is None else column_indices(schema, columns),
            None if predicate is None else Predicate(predicate, schema),
            None if selection is None else checked_selection(selection, self.num_rows),
        )
        chosen = [schema.field(column) for column in self._columns]
        self._schema = metadata.of_some_rows(
            metadata.described(chosen, metadata.Origin(schema, self._columns))
        )
        self.seek(0)

    def set_read_ranges(self, ranges: Iterable[range | tuple[int, int]] | None) -> None:
        """Start again, and give only rows in these half-open ranges. None lifts the restriction."""
        self._ranges = None if ranges is None else checked_ranges(ranges)
        self.seek(0)

    def seek(self, row: int) -> None:
        """Go on from this row, which may be behind or ahead."""
        if not 0 <= operator.index(row) <= self.num_rows:
            raise ValueError(f"cannot seek to row {row:,} of {self.num_rows:,}")
        self._stop()
        self._next_row, self._row_numbers = int(row), np.empty(0, np.int64)

    def next_batch(self) -> pa.RecordBatch | None:
        """None at the end; never an empty batch. After an error, it tries the same rows again."""
        if self._is_closed:
            raise ValueError("the reader is closed")
        if self._batches is None:
            self._batches = make_blueprint(self._plan()).program().stream(self._options)
        try:
            numbered = next(self._batches, None)
        except BaseException:
            self._stop()
            raise
        if numbered is None:
            self._next_row, self._row_numbers = self.num_rows, np.empty(0, np.int64)
            return None
        self._row_numbers = numbered.column(len(self._columns)).to_numpy()
        self._next_row = int(self._row_numbers[-1]) + 1
        return numbered.select(range(len(self._columns))).replace_schema_metadata(
            self._schema.metadata
        )

    def close(self) -> None:
        """Free its threads, memory and files. Batches already given stay valid."""
        self._is_closed = True
        self._stop()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        while (batch := self.next_batch()) is not None:
            yield batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stop(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()

    def _plan(self) -> Node:
        ranges = [(0, self.num_rows)] if self._ranges is None else self._ranges
        ahead = ((max(start, self._next_row), stop) for start, stop in ranges)
        rows = RowChoice.of(ahead, self._selection)
        numbered = range(len(self.file_schema) + 1)
        conditions = list(filter(None, [self._predicate]))
        scan = Scan((), self._dataset, numbered, self._is_late, rows, conditions, meter=self._meter)
        return Project.of(scan, [*self._columns, numbered[-1]])
