"""Batches cut and joined by bytes, since rows say nothing about memory."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from spill.batches.gather import MIN_ROW_BYTES
from spill_rowformat.parts import batch_of
from spill_rowformat.plain import PlainSchema
from spill_rowformat.raw import POOL


def held_bytes(batch: pa.RecordBatch) -> int:
    """The memory that keeping a batch keeps: all its buffers, and the objects around them."""
    return int(batch.get_total_buffer_size() + 1000 * (1 + batch.num_columns))


def cut(batch: pa.RecordBatch, schema: PlainSchema, target_bytes: int) -> Iterator[pa.RecordBatch]:
    """Slices that will each be near `target_bytes` once plain. A larger row stands alone."""
    max_rows = max(target_bytes // MIN_ROW_BYTES, 1)
    if schema.is_plain and batch.num_rows <= 2 * max_rows and batch.nbytes <= 1.5 * target_bytes:
        yield batch
        return
    for window in (batch.slice(start, max_rows) for start in range(0, batch.num_rows, max_rows)):
        ends, start = np.cumsum(schema.plain_sizes(window)), 0
        while start < len(ends):
            before = ends[start - 1] if start else 0
            stop = max(int(np.searchsorted(ends, before + target_bytes, "right")), start + 1)
            yield window.slice(start, stop - start)
            start = stop


def concat(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """A copy, which also frees a slice from the larger buffers that it came from."""
    by_column = zip(*(batch.columns for batch in batches), strict=True)
    columns = [pa.concat_arrays(chunks, POOL) for chunks in by_column]
    return batch_of(batches[0].schema, columns, sum(batch.num_rows for batch in batches))


def compact(batch: pa.RecordBatch) -> pa.RecordBatch:
    """The batch, copied if keeping it would keep much else."""
    return concat([batch]) if batch.get_total_buffer_size() > 1.2 * batch.nbytes + 4096 else batch


def with_column(batch: pa.RecordBatch, field: pa.Field, values: object) -> pa.RecordBatch:
    return batch.append_column(field, pa.array(values, field.type, memory_pool=POOL))


def coalesce(batches: Iterable[pa.RecordBatch], target_bytes: int) -> Iterator[pa.RecordBatch]:
    """Join neighbours that are much smaller than the target, and drop empty ones."""
    small: list[pa.RecordBatch] = []
    small_bytes = 0
    for batch in batches:
        size = max(held_bytes(batch), batch.num_rows * MIN_ROW_BYTES)
        is_small = size < target_bytes // 4
        if is_small and batch.num_rows:
            small.append(batch)
            small_bytes += size
        if small and (not is_small or small_bytes >= target_bytes // 2):
            yield small[0] if len(small) == 1 else concat(small)
            small, small_bytes = [], 0
        if not is_small and batch.num_rows:
            yield batch
    if small:
        yield small[0] if len(small) == 1 else concat(small)
