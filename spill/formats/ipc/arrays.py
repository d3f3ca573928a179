"""Some rows of an Arrow IPC batch as valid arrays, reading no more than their bytes.

pyarrow reads a batch whole or maps it, and a mapped file that is cut short kills the process.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spill.formats.ipc.body import Body, StoredArray
from spill.formats.spans import Spans
from spill_rowformat.parts import assemble, offset_dtype, sliced_bits
from spill_rowformat.plain.converter import running_totals
from spill_rowformat.type_tree import Kind, kind_and_width
from spill_rowformat.validation import check_ascending, validate_values

_MAX_INLINE_BYTES = 12
_VALIDATED_BYTES = 1 << 18
# The widths of the numbers in a value, where it has several.
_PARTS = {"day_time_interval": (4, 4), "month_day_nano_interval": (4, 4, 8)}

_Parts = tuple[list[pa.Buffer], list[pa.Array]]
"""An array's buffers but for its validity, and its children."""


class ArrayReader:
    """Raises ValueError at damage. `spend` is told of each buffer's size before it is read."""

    def __init__(
        self,
        body: Body,
        is_big_endian: bool,
        dictionary_of: Callable[[StoredArray], pa.Array],
        spend: Callable[[int], None],
    ) -> None:
        self._body, self._is_big_endian = body, is_big_endian
        self._dictionary_of, self._spend = dictionary_of, spend

    def read(self, stored: StoredArray, spans: Spans) -> pa.Array:
        types, data_type, count = pa.types, stored.type, spans.total
        if not spans.lie_within(stored.length):
            raise ValueError("an array's offsets lie outside its items")
        if isinstance(data_type, pa.BaseExtensionType):
            storage = self.read(stored._replace(type=data_type.storage_type), spans)
            return pa.ExtensionArray.from_storage(data_type, storage)
        if types.is_null(data_type):
            return assemble(data_type, count, [None])
        if types.is_dictionary(data_type):
            indices = self.read(stored._replace(type=data_type.index_type), spans)
            entries = self._dictionary_of(stored)
            pa.DictionaryArray.from_arrays(indices, pa.nulls(len(entries)))  # For its check.
            return pa.DictionaryArray.from_buffers(data_type, count, indices.buffers(), entries)
        if types.is_union(data_type):
            buffers, children = self._union(stored, spans)
            return assemble(data_type, count, [None, *buffers], children)
        if types.is_run_end_encoded(data_type):
            return assemble(data_type, count, [None], self._runs(stored, spans))

        validity = None
        if stored.null_count:
            self._body.check_null_count(stored)
            validity = self._bits(stored.buffers[0], spans)
        if data_type.has_variadic_buffers:
            buffers, children = self._binary_views(stored, spans, validity)
        elif types.is_list_view(data_type) or types.is_large_list_view(data_type):
            buffers, children = self._list_views(stored, spans)
        else:
            buffers, children = self._plain(stored, spans)
        array = assemble(data_type, count, [validity, *buffers], children)
        if data_type.has_variadic_buffers:
            array.validate(full=True)
        validate_values(array)
        return array

    def _plain(self, stored: StoredArray, spans: Spans) -> _Parts:
        kind, width = kind_and_width(stored.type)
        if kind == Kind.STRUCT:
            return [], [self._whole_child(child, stored.length, spans) for child in stored.children]
        if kind == Kind.FIXED_LIST:
            size = stored.type.list_size
            return [], [
                self._whole_child(stored.children[0], stored.length * size, spans.scaled(size))
            ]
        if kind == Kind.BOOL:
            return [self._bits(stored.buffers[1], spans)], []
        if kind < Kind.BINARY:
            if stored.length * width > self._body.size(stored.buffers[1]):
                raise ValueError("an array is longer than its buffer")
            values = self._bytes(stored.buffers[1], spans.scaled(width))
            if self._is_big_endian and not pa.types.is_fixed_size_binary(stored.type):
                _swap(
                    np.frombuffer(values, np.uint8).reshape(-1, width),
                    _PARTS.get(str(stored.type), (width,)),
                )
            return [values], []

        if kind == Kind.BINARY:
            offsets, items = self._offsets(stored, spans, self._body.size(stored.buffers[2]))
            return [offsets, self._bytes(stored.buffers[2], items)], []
        offsets, items = self._offsets(stored, spans, stored.children[0].length)
        return [offsets], [self.read(stored.children[0], items)]

    def _whole_child(self, child: StoredArray, least_length: int, spans: Spans) -> pa.Array:
        if child.length < least_length:
            raise ValueError("an array is longer than its items")
        return self.read(child, spans)

    def _scattered(self, child: StoredArray, spans: Spans) -> pa.Array:
        """Damage that changes some items may show only in others, so all are looked at once."""
        if id(child) not in self._body.validated:
            whole = ArrayReader(
                self._body, self._is_big_endian, self._dictionary_of, lambda _: None
            )
            step = max(child.length * _VALIDATED_BYTES // max(self._body.decoded_bytes, 1), 1)
            for start in range(0, child.length, step):
                whole.read(child, Spans.of_rows(range(start, min(start + step, child.length))))
            self._body.validated.add(id(child))
        return self.read(child, spans)

    def _offsets(
        self, stored: StoredArray, spans: Spans, item_count: int
    ) -> tuple[pa.Buffer, Spans]:
        """Counted from zero; and the items that they cover."""
        dtype = offset_dtype(stored.type)
        if stored.length * np.dtype(dtype).itemsize > self._body.size(stored.buffers[1]):
            raise ValueError("an array is longer than its buffer")
        ends = self._numbers(stored.buffers[1], Spans(spans.starts, spans.stops + 1), dtype)
        if ends.min(initial=0) < 0 or ends.max(initial=0) > item_count:  # Empty values' too.
            raise ValueError("an array's offsets lie outside its items")
        if len(spans.starts) == 1:
            check_ascending(ends)
            items = Spans.of_rows(range(ends[0], ends[-1]))
            return pa.py_buffer(ends - ends[0]), items
        edges = running_totals(spans.sizes + 1)
        items = Spans.of(ends[edges[:-1]].astype(np.int64), ends[edges[1:] - 1].astype(np.int64))
        offsets = running_totals(np.delete(np.diff(ends.astype(np.int64)), edges[1:-1] - 1))
        check_ascending(offsets)
        return pa.py_buffer(offsets.astype(dtype, copy=False)), items

    def _list_views(self, stored: StoredArray, spans: Spans) -> _Parts:
        dtype = offset_dtype(stored.type)
        starts, sizes = (self._numbers(buffer, spans, dtype) for buffer in stored.buffers[1:])
        offsets = running_totals(sizes)
        check_ascending(offsets)
        starts = starts.astype(np.int64)
        if ((starts < 0) | (starts > stored.children[0].length)).any():  # Empty lists too.
            raise ValueError("a list starts outside its items")
        items = self._scattered(stored.children[0], Spans.of(starts, starts + sizes))
        if len(items) > np.iinfo(dtype).max:
            raise ValueError("the lists of a batch overlap too much")
        return [pa.py_buffer(offsets[:-1].astype(dtype)), pa.py_buffer(sizes)], [items]

    def _binary_views(
        self, stored: StoredArray, spans: Spans, validity: pa.Buffer | None
    ) -> _Parts:
        """A view is a length and its bytes; or a length, a prefix, a buffer and an offset."""
        data = self._bytes(stored.buffers[1], spans.scaled(16))
        views = np.frombuffer(data, np.int32).reshape(-1, 4)
        if validity is not None:
            views *= _flags(validity)[: len(views), np.newaxis]
        if self._is_big_endian:
            views[:, 0] = views[:, 0].byteswap()
            views[views[:, 0] > _MAX_INLINE_BYTES, 2:] = views[
                views[:, 0] > _MAX_INLINE_BYTES, 2:
            ].byteswap()
        outside, buffers = np.flatnonzero(views[:, 0] > _MAX_INLINE_BYTES), [data]
        outside = outside[np.argsort(views[outside, 2], kind="stable")]
        numbers, firsts = np.unique(views[outside, 2], return_index=True)
        for number, own in zip(numbers.tolist(), np.split(outside, firsts[1:]), strict=False):
            if not 0 <= number < len(stored.buffers) - 2:
                raise ValueError("a string lies in a buffer that is not there")
            starts, sizes = views[own, 3].astype(np.int64), views[own, 0]
            views[own, 2], views[own, 3] = len(buffers) - 1, running_totals(sizes)[:-1]
            buffers.append(
                self._bytes(stored.buffers[2 + number], Spans.of(starts, starts + sizes))
            )
        return buffers, []

    def _union(self, stored: StoredArray, spans: Spans) -> _Parts:
        codes = self._numbers(stored.buffers[0], spans, np.int8)
        if not np.isin(codes, stored.type.type_codes).all():
            raise ValueError("a union chooses a field that it does not have")
        if stored.type.mode == "sparse":
            children = [self._whole_child(child, stored.length, spans) for child in stored.children]
            return [pa.py_buffer(codes)], children
        places, children = self._numbers(stored.buffers[1], spans, np.int32), []
        for code, child in zip(stored.type.type_codes, stored.children, strict=True):
            own = places[chosen := codes == code].astype(np.int64)
            if (spans.starts[1:] >= spans.stops[:-1]).all():
                check_ascending(own)
            children.append(self._scattered(child, Spans.of_rows(own)))
            places[chosen] = np.arange(len(own))
        return [pa.py_buffer(codes), pa.py_buffer(places)], children

    def _runs(self, stored: StoredArray, spans: Spans) -> list[pa.Array]:
        stored_ends, values = stored.children
        dtype, runs = stored_ends.type.to_pandas_dtype(), Spans.of_rows(range(stored_ends.length))
        ends = self._body.read(stored_ends.buffers[1], runs.scaled(dtype().itemsize))
        ends = self._in_order(np.frombuffer(ends, dtype))
        if (
            stored_ends.null_count
            or (np.diff(ends, prepend=0) <= 0).any()
            or ends.max(initial=0) < stored.length
        ):
            raise ValueError("the ends of an array's runs are out of order")
        self._spend(8 * spans.total)
        run_of_row = ends.searchsorted(spans.indices(), "right")
        lasts = np.flatnonzero(np.diff(run_of_row, append=-1))
        return [
            pa.array(lasts + 1, stored_ends.type),
            self.read(values, Spans.of_rows(run_of_row[lasts])),
        ]

    def _bits(self, buffer: int, spans: Spans) -> pa.Buffer:
        covering = Spans(spans.starts // 8, (spans.stops + 7) // 8)
        data, skipped = self._bytes(buffer, covering), spans.starts % 8
        if len(skipped) == 1:
            return sliced_bits(data, int(skipped[0]), spans.total)
        starts = 8 * running_totals(covering.sizes)[:-1] + skipped
        flags = _flags(data)[Spans(starts, starts + spans.sizes).indices()]
        return pa.py_buffer(np.packbits(flags, bitorder="little"))

    def _numbers(self, buffer: int, spans: Spans, dtype: Any) -> NDArray[Any]:
        data = self._bytes(buffer, spans.scaled(np.dtype(dtype).itemsize))
        return self._in_order(np.frombuffer(data, dtype))

    def _in_order(self, numbers: NDArray[Any]) -> NDArray[Any]:
        return numbers.byteswap() if self._is_big_endian else numbers

    def _bytes(self, buffer: int, spans: Spans) -> pa.Buffer:
        if spans.lie_within(self._body.size(buffer)):
            self._spend(spans.total)
        return self._body.read(buffer, spans)


def _flags(bits: pa.Buffer) -> NDArray[np.uint8]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")


def _swap(values: NDArray[np.uint8], widths: tuple[int, ...]) -> None:
    for part in np.split(values, np.cumsum(widths)[:-1], axis=1):
        part[:] = part[:, ::-1].copy()
