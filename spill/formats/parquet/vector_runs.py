"""Consecutive pages of vectors, stored as they are, in which a row is found by arithmetic.

One page of each shape is opened. The others need only have the same bytes before their values.
"""

import collections
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from spill.batches.row_sets import Rows, as_array
from spill.formats.parquet.page_table import PageTable
from spill.formats.spans import Spans, read_spans
from spill.io.files import OpenFile
from spill_kernels import Int64s


class Vectors(NamedTuple):
    """The values of one page."""

    offset: int
    row_bytes: int


class VectorRun(NamedTuple):
    offsets: Int64s
    first_rows: Int64s
    """Of each page, with rows counted from the first."""
    row_bytes: int
    read_bytes: int

    def spans_of(self, rows: Rows) -> Spans:
        """One for each."""
        pages = self.first_rows.searchsorted(rows := as_array(rows), "right") - 1
        starts = self.offsets[pages] + self.row_bytes * (rows - self.first_rows[pages])
        return Spans(starts, starts + self.row_bytes)


def vector_run(
    file: OpenFile,
    table: PageTable,
    numbers: range,
    first: Vectors,
    vectors_in: Callable[[int], Vectors | None],
) -> VectorRun:
    """As many of these pages as have rows like those of the first."""
    starts, likenesses = table.likenesses(numbers)
    first_rows = table.first_rows[numbers.start : numbers.stop + 1]
    shapes: dict[Hashable, list[int]] = collections.defaultdict(list)
    for place, shape in enumerate(zip(likenesses, np.diff(first_rows).tolist(), strict=True)):
        shapes[shape].append(place)
    offsets, read_bytes = np.zeros(len(numbers) + 1, np.int64), 0
    for places in map(np.array, shapes.values()):
        own = vectors_in(numbers[places[0]]) if places[0] else first
        if own is None or own.row_bytes != first.row_bytes:
            break
        size = own.offset - int(starts[places[0]])
        heads = read_spans(file, 0, Spans(starts[places], starts[places] + size))
        each = np.frombuffer(heads, np.uint8).reshape(len(places), size)
        offsets[places] = (starts[places] + size) * (each == each[0]).all(axis=1)
        read_bytes += heads.size
    count = int(offsets.argmin())
    return VectorRun(
        offsets[:count], first_rows[:count] - first_rows[0], first.row_bytes, read_bytes
    )
