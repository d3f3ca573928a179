"""Columns put together from their leaves: the reverse of `shredding.py`.

pyarrow decodes, counts and tests two levels for every item; this tests 64 levels at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from spill.batches.row_sets import Rows
from spill.batches.sizing import least_row_bytes
from spill.formats.parquet.leaf_reader import LeafReader
from spill.formats.parquet.levels import MAX_LEVEL, EvenRows, Shape
from spill.formats.parquet.page_table import PageTable
from spill.formats.parquet.stored_types import StoredType, stored_type_of
from spill.formats.reading import Wanted
from spill.formats.steps import Spend
from spill.io.files import OpenFile
from spill_kernels import Address, Record, inline, kernel
from spill_kernels.intrinsics import (
    bytes_below,
    copy_bytes,
    count_ones,
    fill_bytes,
    load64,
    trailing_zeros,
)
from spill_kernels.raw import POOL, allocate, fill, low_bits, put_bit, store_offset
from spill_rowformat.parts import assemble, child_fields, offsets_of
from spill_rowformat.plain.converter import running_totals
from spill_rowformat.plain.repeats import OrderedDictionaryConverter
from spill_rowformat.type_tree import Kind, kind_and_width


class _Depth(Record):
    """The levels at which an array has a slot, and at which that slot is not null."""

    repetition: int
    slot: int
    valid: int


def _depths(field: pa.Field, above: _Depth) -> tuple[_Depth, _Depth]:
    """The field's own, and that above its children."""
    own = _Depth(above.repetition, above.slot, above.valid + field.nullable)
    if kind_and_width(field.type)[0] in (Kind.LIST, Kind.MAP, Kind.FIXED_LIST):
        return own, _Depth(own.repetition + 1, own.valid + 1, own.valid + 1)
    return own, own


def _leaves(field: pa.Field, above: _Depth) -> Iterator[tuple[pa.DataType, _Depth]]:
    own, below = _depths(field, above)
    if not pa.types.is_nested(field.type):
        yield field.type, own
    for child in child_fields(field.type):
        yield from _leaves(child, below)


def stored_types_of(column: Wanted, leaves: Sequence[pq.ColumnSchema]) -> list[StoredType] | None:
    """One for each leaf, if our own kernels can read it.

    An ordered dictionary is left to pyarrow, since it is more than the values of its rows.
    """
    own, types = list(_leaves(_plain_field(column), _Depth())), []
    is_ordered = any(isinstance(c, OrderedDictionaryConverter) for c in column.converter.walk())
    if is_ordered or len(own) != len(leaves):
        return None
    for (plain_type, depth), leaf in zip(own, leaves, strict=True):
        levels = leaf.max_repetition_level, leaf.max_definition_level
        stored = stored_type_of(leaf, plain_type)
        if stored is None or levels != (depth.repetition, depth.valid) or depth.valid > MAX_LEVEL:
            return None
        types.append(stored)
    return types


def _plain_field(column: Wanted) -> pa.Field:
    return column.field.with_type(column.converter.plain_type)


class _Leaf(NamedTuple):
    shapes: list[Shape]
    present: pa.Array
    stored: StoredType


class ColumnReader:
    """Reads any rows of one column of one row group, in its plain type."""

    def __init__(
        self,
        file: OpenFile,
        column: Wanted,
        tables: Sequence[PageTable],
        grow: Callable[[int], None],
    ) -> None:
        self._field = _plain_field(column)
        self._types = stored_types_of(column, [table.column for table in tables]) or []
        pairs = zip(tables, self._types, strict=True)
        self.leaves = [LeafReader(file, table, stored.type, grow) for table, stored in pairs]

    def take(self, rows: Rows, spend: Spend) -> pa.Array:
        pairs = zip(self.leaves, self._types, strict=True)
        leaves = [_Leaf(*reader.take(rows, spend), stored) for reader, stored in pairs]
        return _assembled(self._field, _Depth(), len(rows), leaves[::-1], spend)


class _Slots(Record):
    length: int
    validity: Address  # All ones at first.
    offsets: Address  # 0 unless it is a list.
    offset_bytes: int
    filled: int
    null_count: int
    item_count: int
    is_in_list: int  # Whether the latest level was one of an item.


def _assembled(
    field: pa.Field, above: _Depth, length: int, leaves: list[_Leaf], spend: Spend
) -> pa.Array:
    """Takes its leaves from the end of `leaves`. The first of them gives its shape."""
    (own, below), (kind, width) = _depths(field, above), kind_and_width(field.type)
    validity = allocate((length + 7) // 8)
    slots = _Slots(length, fill(validity.address, 0xFF, validity.size))
    offsets = []
    if own is not below:
        slots.offset_bytes = width or 4
        offsets = [allocate(slots.offset_bytes * (length + 1))]
        slots.offsets = fill(offsets[0].address, 0, slots.offset_bytes)
    for shape in leaves[-1].shapes:
        if isinstance(shape, EvenRows):
            _fill_even_slots(shape.values if own.repetition else shape.rows, shape.length, slots)
        else:
            _fill_slots(*shape.span, own, slots)
    if slots.filled != length or (offsets and any(offsets[0][:4].to_pybytes())):
        raise ValueError(f"the levels of {field.name!r} are damaged")

    null_count = slots.null_count * field.nullable
    buffers = [validity if null_count else None, *offsets]
    if kind <= Kind.BINARY:
        buffers += _value_buffers(leaves.pop(), validity, slots)
        return assemble(field.type, length, buffers, null_count=null_count)
    item_count = slots.item_count if offsets else length
    children = [_assembled(c, below, item_count, leaves, spend) for c in child_fields(field.type)]
    if kind == Kind.FIXED_LIST:
        spend(slots.null_count * least_row_bytes(field.type))
        items = _fixed_items(field, children[0], offsets[0], _flags(validity, length))
        buffers, children = buffers[:1], [items]
    return assemble(field.type, length, buffers, children, null_count)


def _flags(bits: pa.Buffer, length: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), None, length, "little").view(np.bool_)


def _fixed_items(
    field: pa.Field, items: pa.Array, offsets: pa.Buffer, is_present: NDArray[np.bool_]
) -> pa.Array:
    """With places under null lists. Arrow's cast would copy the first item there, even of none."""
    if (np.diff(np.frombuffer(offsets, np.int32)) != field.type.list_size * is_present).any():
        raise ValueError(f"a list in {field.name!r} does not have {field.type.list_size} items")
    if is_present.all():
        return items
    has_item = is_present.repeat(field.type.list_size)
    indices = pa.array(has_item.cumsum(dtype=np.int32) - 1, mask=~has_item, memory_pool=POOL)
    return pc.take(items, indices, memory_pool=POOL)


def _value_buffers(leaf: _Leaf, validity: pa.Buffer, slots: _Slots) -> list[pa.Buffer]:
    """With a place for each null."""
    if len(present := leaf.present) != slots.length - slots.null_count:
        raise ValueError("a page's levels are damaged")
    (kind, width), buffers = kind_and_width(present.type), present.buffers()[1:]
    if slots.null_count and kind == Kind.BINARY:
        counts = _flags(validity, slots.length).astype(np.int64)
        buffers[0] = pa.py_buffer(offsets_of(present)[0][running_totals(counts)])
    elif slots.null_count:
        out = allocate(width * slots.length)
        _spread(buffers[0].address, width, validity.address, slots.length, out.address)
        buffers = [out]
    if leaf.stored.convert:
        return [pa.py_buffer(leaf.stored.convert(buffers[0][: width * slots.length]).ravel())]
    return list(buffers)


@kernel
def _fill_even_slots(count: int, length: int, out: _Slots) -> None:
    filled, out.filled = out.filled, out.filled + count
    if out.offsets != 0 and out.filled <= out.length:
        for index in range(count + 1):
            start = out.item_count + index * length
            store_offset(out.offsets, out.offset_bytes, filled + index, start)
        out.item_count, out.is_in_list = out.item_count + count * length, 1


@inline
def _count_before_lowest(bits: int, marks: int) -> int:
    return count_ones(bits & ~(-1 << trailing_zeros(marks)))


@kernel
def _fill_slots(
    repetitions: Address, definitions: Address, count: int, depth: _Depth, out: _Slots
) -> None:
    """Leaves `filled` over `length` if there are too many, or a list goes on that is empty."""
    done = 0
    while done < count:
        inside, defined = low_bits(count - done), definitions + done
        slots = inside & bytes_below(repetitions + done, depth.repetition + 1)
        slots &= ~bytes_below(defined, depth.slot)
        filled, out.filled = out.filled, out.filled + count_ones(slots)
        if out.filled > out.length:
            return
        nulls = slots & bytes_below(defined, depth.valid)
        out.null_count += count_ones(nulls)
        while nulls != 0:
            put_bit(out.validity, filled + _count_before_lowest(slots, nulls), 0)
            nulls &= nulls - 1
        if out.offsets != 0:
            near = inside & bytes_below(repetitions + done, depth.repetition + 2)
            in_list = ~bytes_below(defined, depth.valid + 1)
            items = near & in_list
            go_on = near & ~bytes_below(repetitions + done, depth.repetition + 1)
            if go_on & ~(in_list & (in_list << 1 | out.is_in_list)) != 0:
                out.filled = out.length + 1
                return
            out.is_in_list = in_list >> (min(count - done, 64) - 1) & 1
            while slots != 0:
                start = out.item_count + _count_before_lowest(items, slots)
                store_offset(out.offsets, out.offset_bytes, filled, start)
                filled, slots = filled + 1, slots & (slots - 1)
            out.item_count += count_ones(items)
            store_offset(out.offsets, out.offset_bytes, filled, out.item_count)
        done += 64


@kernel
def _spread(values: Address, width: int, validity: Address, length: int, out: Address) -> None:
    fill_bytes(out, 0, width * length)
    for word in range((length + 63) >> 6):
        bits = load64(validity + 8 * word) & low_bits(length - 64 * word)
        while bits != 0:
            target = out + width * (64 * word + trailing_zeros(bits))
            if width == 8:  # A constant width makes each copy one move.
                copy_bytes(target, values, 8)
            elif width == 4:
                copy_bytes(target, values, 4)
            else:
                copy_bytes(target, values, width)
            values, bits = values + width, bits & (bits - 1)
