"""String, binary and list views, whose values may lie anywhere and overlap."""

import numpy as np
import pyarrow as pa

from spill_kernels import Int64s
from spill_kernels.raw import POOL
from spill_rowformat.errors import SizeLimitError
from spill_rowformat.parts import (
    assemble,
    is_valid,
    offset_dtype,
    offsets_of,
    split_nested,
    validity_of,
    values_of,
)
from spill_rowformat.plain.converter import Converter, running_totals


def _zero_where_null(array: pa.Array, numbers: Int64s) -> Int64s:
    return np.where(is_valid(array), numbers, 0).astype(np.int64)


class BinaryViewConverter(Converter):
    def __init__(self, data_type: pa.DataType) -> None:
        is_text = pa.types.is_string_view(data_type)
        super().__init__(data_type, pa.large_string() if is_text else pa.large_binary())

    def to_plain(self, array: pa.Array) -> pa.Array:
        if array.null_count:  # A null's view may hold anything, and Arrow's cast would follow it.
            views = values_of(array, 1, (np.int64, (2,))) * is_valid(array)[:, np.newaxis]
            buffers = [validity_of(array), pa.py_buffer(views), *array.buffers()[2:]]
            array = assemble(self.type, len(array), buffers)
        return array.cast(self.plain_type, memory_pool=POOL)

    def from_plain(self, array: pa.Array) -> pa.Array:
        # The views point into the array's whole buffer, so first cut that down to its slice.
        offsets, start, size = offsets_of(array)
        if size >= 2**31:
            raise SizeLimitError(f"too many bytes for one buffer of {self.type}")
        data = array.buffers()[2].slice(start, size) if size else pa.py_buffer(b"")
        cut = assemble(array.type, len(array), [validity_of(array), pa.py_buffer(offsets), data])
        return cut.cast(self.type, memory_pool=POOL)

    def plain_sizes(self, array: pa.Array) -> Int64s:
        return _zero_where_null(array, values_of(array, 1, (np.int32, 4))[:, 0]) + 8


class ListViewConverter(Converter):
    def __init__(self, data_type: pa.DataType, items: Converter) -> None:
        item_field = data_type.value_field.with_type(items.plain_type)
        super().__init__(data_type, pa.large_list(item_field), [items])

    def _ranges(self, array: pa.Array) -> tuple[Int64s, Int64s, pa.Array]:
        """Where each list starts, its length, and the stretch of items that the lists touch."""
        starts, lengths = (values_of(array, index, offset_dtype(self.type)) for index in (1, 2))
        lengths = _zero_where_null(array, lengths)
        first = int(starts[lengths > 0].min()) if lengths.any() else 0
        starts = np.where(lengths > 0, starts - first, 0)
        return starts, lengths, array.values.slice(first, (starts + lengths).max(initial=0))

    def to_plain(self, array: pa.Array) -> pa.Array:
        starts, lengths, items = self._ranges(array)
        offsets = running_totals(lengths)
        items = self.children[0].to_plain(items)
        if (jumps := np.where(lengths > 0, starts - offsets[:-1], 0)).any():
            items = items.take(np.arange(offsets[-1]) + np.repeat(jumps, lengths))
        buffers = [validity_of(array), pa.py_buffer(offsets)]
        return assemble(self.plain_type, len(array), buffers, [items])

    def from_plain(self, array: pa.Array) -> pa.Array:
        (validity, _), (items,) = split_nested(array)
        if len(items) > np.iinfo(offset_dtype(self.type)).max:
            raise SizeLimitError(f"too many items for the offsets of {self.type}")
        offsets = offsets_of(array)[0].astype(offset_dtype(self.type))
        buffers = [validity, pa.py_buffer(offsets[:-1]), pa.py_buffer(np.diff(offsets))]
        return assemble(self.type, len(array), buffers, [self.children[0].from_plain(items)])

    def plain_sizes(self, array: pa.Array) -> Int64s:
        starts, lengths, items = self._ranges(array)
        totals = running_totals(self.children[0].plain_sizes(items))
        return np.asarray(totals[starts + lengths] - totals[starts] + 8)
