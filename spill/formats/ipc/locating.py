"""Where rows lie in batches that are not compressed."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from spill.batches.row_sets import Rows, as_array, split
from spill.formats.ipc.body import Body, StoredArray
from spill.formats.ipc.layout import Layout, Message
from spill.formats.reading import Locator, Wanted
from spill.formats.spans import Spans
from spill.io.files import OpenFile
from spill_kernels import Int64s
from spill_rowformat.parts import offset_dtype, storage_of
from spill_rowformat.type_tree import Kind, kind_and_width
from spill_rowformat.validation import check_ascending


def can_locate(layout: Layout, messages: Sequence[Message], column: Wanted) -> bool:
    is_plain = storage_of(column.field.type) == column.converter.plain_type
    is_compressed = any(message.decompressed_bytes for message in messages)
    return bool(is_plain and not is_compressed and not layout.is_big_endian)


class IpcLocator(Locator):
    def __init__(self, layout: Layout, messages: Sequence[Message], position: int) -> None:
        self._layout, self._messages, self._position = layout, messages, position
        self._starts = list(itertools.accumulate((each.rows for each in messages), initial=0))

    def locate(self, file: OpenFile, rows: Rows) -> tuple[Int64s, Int64s]:
        found = []
        while len(rows):
            index = bisect.bisect(self._starts, rows[0]) - 1
            own, rows = split(rows, self._starts[index + 1])
            found.append(self._in_batch(file, index, as_array(own) - self._starts[index]))
        offsets, sizes = np.concatenate(found, axis=1)
        return offsets, sizes

    def _in_batch(self, file: OpenFile, index: int, rows: Int64s) -> Int64s:
        body = Body(file, self._messages[index], self._layout.schema.types, self._layout.ids)
        stored = body.columns[self._position]
        items, width, starts, stops = _items(body, stored, rows)
        if body.is_compressed or (items is not stored and items.null_count):
            return np.zeros((2, len(rows)), np.int64)
        buffer = items.buffers[-1]
        most_items = items.length if items is not stored else body.size(buffer)
        if starts[0] < 0 or stops[-1] > min(most_items, body.size(buffer) // width):
            raise ValueError("an array's offsets lie outside its items")
        sizes = (stops - starts) * width * _is_valid(body, stored, rows)
        return np.stack([body.offset(buffer) + starts * width, sizes])


def _items(
    body: Body, stored: StoredArray, rows: Int64s
) -> tuple[StoredArray, int, Int64s, Int64s]:
    """The array that has them and their width; and the first and the end of each row's."""
    data_type = storage_of(stored.type)
    kind, width = kind_and_width(data_type)
    if kind == Kind.FIXED:
        return stored, width, rows, rows + 1
    items = stored.children[0] if stored.children else stored
    item_width = items.type.byte_width if stored.children else 1
    if kind == Kind.FIXED_LIST:
        return items, item_width, rows * data_type.list_size, (rows + 1) * data_type.list_size
    span = Spans.of(rows[:1], rows[-1:] + 2).scaled(width)
    ends = np.frombuffer(body.read(stored.buffers[1], span), offset_dtype(data_type))
    check_ascending(ends := ends.astype(np.int64))
    return items, item_width, ends[rows - rows[0]], ends[rows - rows[0] + 1]


def _is_valid(body: Body, stored: StoredArray, rows: Int64s) -> Int64s | int:
    if not stored.null_count:
        return 1
    body.check_null_count(stored)
    span = Spans.of(rows[:1] // 8, rows[-1:] // 8 + 1)
    bits = np.frombuffer(body.read(stored.buffers[0], span), np.uint8)
    return np.asarray(bits[rows // 8 - rows[0] // 8] >> rows % 8 & 1)
