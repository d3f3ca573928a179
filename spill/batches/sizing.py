"""Batches cut and joined by bytes, since rows say nothing about memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from spill.batches.gather import MIN_ROW_BYTES, joined
from spill_kernels import Int64s
from spill_kernels.raw import POOL
from spill_rowformat.parts import batch_of, schema_at
from spill_rowformat.plain import PlainSchema
from spill_rowformat.sizes import bound_bytes
from spill_rowformat.type_tree import Kind, TypeTree, kind_and_width

_ARRAY_BYTES = 600


def buffer_bytes(batch: pa.RecordBatch) -> int:
    """Of buffers at one address Arrow counts the first, which in `pa.nulls` is only the bitmap."""
    buffers = sorted(filter(None, batch.to_struct_array().buffers()), key=len)
    largest = {buffer.address: buffer.size for buffer in buffers}  # These leave dictionaries out.
    return int(max(sum(largest.values()), batch.get_total_buffer_size()))


def held_bytes(batch: pa.RecordBatch) -> int:
    """The memory that keeping a batch keeps: all its buffers, and the objects around them."""
    return buffer_bytes(batch) + _ARRAY_BYTES * (1 + int(batch.num_columns))


def weight_of(tree: TypeTree, batch: pa.RecordBatch) -> int:
    """The size of a batch by the work that it makes, which may be far more than it takes.

    A null or a boolean in a list is a byte or more as a lazy row, a key or a level.
    """
    return bound_bytes(tree.bind(batch)) + _ARRAY_BYTES * len(tree.types)


class SomeColumns:
    """Copies them if the others are many: they may all lie in one slab, which would be kept."""

    def __init__(self, schema: pa.Schema, columns: Sequence[int]) -> None:
        self._columns, self._tree = list(columns), TypeTree(schema_at(schema, columns))

    def of(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        kept = batch.select(self._columns)
        is_small = buffer_bytes(kept) < 0.8 * buffer_bytes(batch)
        return joined(self._tree, [kept]) if is_small else kept


def cut(batch: pa.RecordBatch, schema: PlainSchema, target_bytes: int) -> Iterator[pa.RecordBatch]:
    """Slices that will each be near `target_bytes` once plain. A larger row stands alone."""
    max_rows = max(target_bytes // MIN_ROW_BYTES, 1)
    if schema.is_plain and batch.num_rows <= 2 * max_rows:
        nbytes = bound_bytes(schema.tree.bind(batch))
        if nbytes <= 1.5 * target_bytes:
            yield batch
            return
    for window in (batch.slice(start, max_rows) for start in range(0, batch.num_rows, max_rows)):
        stops = stops_by_size(schema.plain_sizes(window), target_bytes)
        for start, stop in itertools.pairwise([0, *stops]):
            yield window[start:stop]


def stops_by_size(sizes: Int64s, target_bytes: int) -> Iterator[int]:
    """Where to cut rows of these sizes so that no part but a single row is over the target."""
    ends, stop = np.cumsum(sizes), 0
    while stop < len(ends):
        before = ends[stop - 1] if stop else 0
        yield (stop := max(int(np.searchsorted(ends, before + target_bytes, "right")), stop + 1))


def least_row_bytes(data_type: pa.DataType) -> int:
    """What a value of a plain type takes even if it is null."""
    kind, width = kind_and_width(data_type)
    if kind == Kind.STRUCT:
        return sum(least_row_bytes(field.type) for field in data_type)
    if kind == Kind.FIXED_LIST:
        return int(data_type.list_size * max(least_row_bytes(data_type.value_type), 1))
    return width


def beside(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """One with the columns of each in turn."""
    schema = pa.schema([field for batch in batches for field in batch.schema])
    columns = [column for batch in batches for column in batch.columns]
    return batch_of(schema, columns, batches[0].num_rows)


def side_by_side(streams: Sequence[Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """Batches with the columns of each stream in turn. The streams must have equally many rows."""
    if len(streams) == 1:
        yield from streams[0]
        return
    heads: list[Any] = [next(stream, None) for stream in streams]
    while heads[0] is not None:
        rows = min(head.num_rows for head in heads)
        yield beside([head[:rows] for head in heads])
        heads = [
            head[rows:] if rows < head.num_rows else next(stream, None)
            for head, stream in zip(heads, streams, strict=True)
        ]


def concat(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """A copy, which also frees a slice from the larger buffers that it came from."""
    by_column = zip(*(batch.columns for batch in batches), strict=True)
    columns = [pa.concat_arrays(chunks, POOL) for chunks in by_column]
    return batch_of(batches[0].schema, columns, sum(batch.num_rows for batch in batches))


def compact(batch: pa.RecordBatch) -> pa.RecordBatch:
    """The batch, copied if keeping it would keep much else."""
    return concat([batch]) if buffer_bytes(batch) > 1.2 * batch.nbytes + 4096 else batch


def with_column(batch: pa.RecordBatch, field: pa.Field, values: object) -> pa.RecordBatch:
    return batch.append_column(field, pa.array(values, field.type, memory_pool=POOL))


def coalesce(
    batches: Iterable[pa.RecordBatch], tree: TypeTree, target_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Join neighbours that are much smaller than the target, and drop empty ones."""
    small: list[pa.RecordBatch] = []
    small_bytes = 0
    for batch in batches:
        size = max(weight_of(tree, batch), batch.num_rows * MIN_ROW_BYTES)
        is_small = size < target_bytes // 4
        if is_small and batch.num_rows:
            small.append(batch)
            small_bytes += size
        if small and (not is_small or small_bytes >= target_bytes // 2):
            yield small[0] if len(small) == 1 else joined(tree, small)
            small, small_bytes = [], 0
        if not is_small and batch.num_rows:
            yield batch
        del batch
    if small:
        yield small[0] if len(small) == 1 else joined(tree, small)
