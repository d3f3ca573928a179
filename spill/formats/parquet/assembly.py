"""Lists of numbers and strings, put together from their leaves: the reverse of `shredding.py`.

pyarrow decodes, counts and tests two levels for every item; this tests 64 levels at a time.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spill.formats.parquet.contents import STREAMED_CODECS
from spill.formats.parquet.leaf_reader import LeafReader, Levels
from spill.formats.parquet.pages import DELTA_BINARY_PACKED, INTEGER_BYTES, PLAIN, Page
from spill.formats.parquet.profile import ChunkPages
from spill.formats.parquet.trailer import Readable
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
from spill_rowformat.plain import converter_of
from spill_rowformat.plain.converter import running_totals
from spill_rowformat.type_tree import Kind, kind_and_width

# A page's levels and indices are decoded whole.
_MAX_PAGE_VALUES = 1 << 21
_MAX_LEVEL = 127
_STORED_AS = {
    "INT32": (pa.int32(), pa.uint32()),
    "INT64": (pa.int64(), pa.uint64()),
    "FLOAT": (pa.float32(),),
    "DOUBLE": (pa.float64(),),
    "BYTE_ARRAY": (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()),
}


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


def can_assemble(field: pa.Field, chunks: Sequence[ChunkPages]) -> bool:
    """Whether each leaf is in a list, has Arrow's own bits, and is in pages of the usual kinds."""
    if not all(c.column.max_repetition_level for c in chunks) or not converter_of(field).is_plain:
        return False
    leaves = list(_leaves(field, _Depth()))
    return len(leaves) == len(chunks) and all(map(_is_usual, leaves, chunks))


def _is_usual(leaf: tuple[pa.DataType, _Depth], chunk: ChunkPages) -> bool:
    (data_type, depth), column = leaf, chunk.column
    encodings = (PLAIN, DELTA_BINARY_PACKED) if column.physical_type in INTEGER_BYTES else (PLAIN,)
    return (
        data_type in _STORED_AS.get(column.physical_type, ())
        and column.max_repetition_level == depth.repetition
        and column.max_definition_level == depth.valid <= _MAX_LEVEL
        and chunk.codec in STREAMED_CODECS
        and all(page.values <= _MAX_PAGE_VALUES for page in chunk.pages)
        and all(page.encoding in encodings or page.uses_dictionary for page in chunk.data)
        and all(page.has_hybrid_levels for page in chunk.data)
    )


def decoded_page_bytes(chunk: ChunkPages) -> int:
    """What a reader of this chunk holds besides a page's contents."""

    def value_bytes(page: Page) -> int:
        if page.encoding == DELTA_BINARY_PACKED:
            return INTEGER_BYTES[chunk.column.physical_type]
        return 4 * page.uses_dictionary

    return max((page.values * (2 + value_bytes(page)) for page in chunk.data), default=0)


class ListReader:
    """Reads one field of one row group, forwards."""

    def __init__(self, file: Readable, field: pa.Field, chunks: Sequence[ChunkPages]) -> None:
        self._field = field
        pairs = zip(chunks, _leaves(field, _Depth()), strict=True)
        self._readers = [LeafReader(file, chunk, data_type) for chunk, (data_type, _) in pairs]

    def read(self, rows: int) -> pa.Array:
        leaves = [reader.read(rows) for reader in reversed(self._readers)]
        return _assembled(self._field, _Depth(), rows, leaves)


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
    field: pa.Field, above: _Depth, length: int, leaves: list[tuple[list[Levels], pa.Array]]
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
    for levels in leaves[-1][0]:
        _fill_slots(*levels.span, own, slots)
    if slots.filled != length or (offsets and any(offsets[0][:4].to_pybytes())):
        raise ValueError(f"the levels of {field.name!r} are damaged")

    null_count = slots.null_count * field.nullable
    buffers = [validity if null_count else None, *offsets]
    if kind <= Kind.BINARY:
        buffers += _value_buffers(leaves.pop()[1], validity, slots)
        return assemble(field.type, length, buffers, null_count=null_count)
    item_count = slots.item_count if offsets else length
    children = [_assembled(child, below, item_count, leaves) for child in child_fields(field.type)]
    if kind == Kind.FIXED_LIST:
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


def _value_buffers(present: pa.Array, validity: pa.Buffer, slots: _Slots) -> list[pa.Buffer]:
    """With a place for each null."""
    if len(present) != slots.length - slots.null_count:
        raise ValueError("a page's levels are damaged")
    buffers: list[pa.Buffer] = present.buffers()[1:]
    if not slots.null_count:
        return buffers
    kind, width = kind_and_width(present.type)
    if kind == Kind.BINARY:
        counts = _flags(validity, slots.length).astype(np.int64)
        offsets = offsets_of(present)[0][running_totals(counts)]
        return [pa.py_buffer(offsets), buffers[1]]
    out = allocate(width * slots.length)
    _spread(buffers[0].address, width, validity.address, slots.length, out.address)
    return [out]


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
            items, go_on = (
                near & in_list,
                near & ~bytes_below(repetitions + done, depth.repetition + 1),
            )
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
            else:
                copy_bytes(target, values, 4)
            values, bits = values + width, bits & (bits - 1)
