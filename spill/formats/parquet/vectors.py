"""Lists of numbers that all have one length: their pages are slices of their values."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.formats.parquet.encodings import encode_levels
from spill.formats.parquet.page_writer import check_page_size, joined_levels
from spill.formats.parquet.shredding import PageContents
from spill_kernels.raw import allocate, fill, moved
from spill_rowformat.parts import offsets_of, split_nested

# Vectors hardly compress, so small pages cost nothing in size, and each wanted row reads little.
_PAGE_BYTES = 1 << 17
# A page that is a slice keeps its whole batch in memory until it is written.
_LEAST_SHARED = 0.8


def vector_pages(
    arrays: Sequence[pa.Array], highest_definition: int, batch_bytes: int
) -> list[PageContents] | None:
    """Of lists of numbers that are stored as they are. None if any has a null or another length.

    `batch_bytes` is the size of all the batches that they are from.
    """
    items = [_items_if_even(array) for array in arrays]
    if any(each is None for each in items):
        return None
    may_share = sum(array.nbytes for array in arrays) > _LEAST_SHARED * batch_bytes
    pairs = zip(arrays, items, strict=True)
    return [p for a, own in pairs for p in _pages(len(a), own, highest_definition, may_share)]


def _items_if_even(array: pa.Array) -> pa.Array | None:
    _, (items,) = split_nested(array)
    if array.null_count or items.null_count or not len(items) or len(items) % len(array):
        return None
    if pa.types.is_fixed_size_list(array.type):
        return items
    return items if (np.diff(offsets_of(array)[0]) == len(items) // len(array)).all() else None


def _pages(
    rows: int, items: pa.Array, highest_definition: int, may_share: bool
) -> Iterator[PageContents]:
    width, length = items.type.byte_width, len(items) // rows
    data = items.buffers()[1].slice(items.offset * width, len(items) * width)
    check_page_size(length * width)
    data = data if may_share else moved(data, data.size, data.size)
    step = max(_PAGE_BYTES // (row_bytes := length * width), 1)
    for start in range(0, rows, step):
        count = min(step, rows - start)
        encode = _levels if count * row_bytes <= _PAGE_BYTES else _levels.__wrapped__
        values, levels = data.slice(start * row_bytes, count * row_bytes), count * length
        yield PageContents(count, encode(count, length, highest_definition), levels, values, levels)


@functools.lru_cache(64)
def _levels(rows: int, length: int, highest_definition: int) -> bytes:
    repetitions, definitions = allocate(count := rows * length), allocate(count)
    fill(repetitions.address, 1, count)
    fill(definitions.address, highest_definition, count)
    np.frombuffer(repetitions, np.uint8)[::length] = 0
    return joined_levels(
        [
            encode_levels(repetitions, count, 1),
            encode_levels(definitions, count, highest_definition),
        ]
    )
