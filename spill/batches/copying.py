"""The kernels that measure picked rows, and copy them into slabs.

A pick is `source << ROW_BITS | row`, and may stand for a stretch of rows. The picks of a list's
items are stretches, so an embedding moves with one memcpy.
"""

from spill.batches.slabs import ALIGNMENT, ARRAYS_AT, BODY_BYTES_AT, GRAIN_BYTES, ROWS_AT
from spill_kernels import Address, Int64s, Record, helper, inline, kernel
from spill_kernels.intrinsics import (
    copy_bytes,
    fill_bytes,
    load64,
    prefetch,
    record_at,
    step,
    store64,
    wrapping_add,
)
from spill_kernels.raw import (
    copy_padded,
    count_set_bits,
    load_offset,
    peek_bits,
    store_offset,
)
from spill_rowformat.type_tree import (
    MAX_ITEMS,
    Kind,
    TypeNode,
    first_child,
    item_range,
    next_sibling,
)

ROW_BITS = 40
ROW_MASK = (1 << ROW_BITS) - 1
_PREFETCH_PICKS = 16


class Copy(Record):
    roots: Address
    source_count: int
    picks: Address
    lengths: Address  # 0 if every pick is one row.
    header: Address
    header_bytes: int
    buffers_at: int
    scratch: Address  # Two words for each pick, for each level of nesting.
    bases: Address  # A word for each source.
    # Of the slab being filled.
    body: Address
    end: Address
    next_array: Address
    next_buffer: Address
    has_overflowed: int


@inline
def _node(like: TypeNode, index: int, roots: Address, pick: int) -> TypeNode:
    return step(record_at(like, load64(roots + 8 * (pick >> ROW_BITS))), index)


@inline
def _length(lengths: Address, position: int) -> int:
    return load64(lengths + 8 * position) if lengths else 1


@inline
def _ahead(picks: Address, position: int, count: int) -> int:
    """Picks are scattered, so the processor cannot tell by itself what to fetch."""
    return load64(picks + 8 * min(position + _PREFETCH_PICKS, count - 1))


@inline
def _value_at(like: TypeNode, index: int, roots: Address, pick: int, width: int) -> Address:
    return _node(like, index, roots, pick).values + (pick & ROW_MASK) * width


@helper
def _bits_of(node: TypeNode, start: int, stop: int) -> int:
    """A bit counts as a byte, as it will be one or more in a lazy row, a key or a level."""
    if start == stop:
        return 0
    total = (stop - start) * (1 + 8 * max(node.width, 1))
    if node.kind < Kind.BINARY:
        return total
    start, stop = item_range(node, start, stop)
    if node.kind == Kind.BINARY:
        return total + 8 * (stop - start)
    child = first_child(node)
    for _ in range(node.children):
        total += _bits_of(child, start, stop)
        child = next_sibling(child)
    return total


@inline
def _item_bits(node: TypeNode) -> int:
    """Of a list whose items are all of one size, or else 0."""
    total = 0
    for place in range(1, node.span):
        part = step(node, place)
        if Kind.BINARY <= part.kind < Kind.STRUCT:
            return 0
        total += 1 + 8 * max(part.width, 1)
    return total


@kernel
def measure(
    like: TypeNode, copy: Copy, tops: Int64s, columns: int, count: int, out: Int64s
) -> None:
    """At least the bytes that each pick takes in a slab."""
    roots, picks, lengths, row_bits = copy.roots, copy.picks, copy.lengths, 0
    for column in range(columns):
        top = step(like, tops[column])
        row_bits += 1 + 8 * max(top.width, 1) if top.kind <= Kind.BINARY else 0
    for position in range(count):
        out[position] = (row_bits * _length(lengths, position) + 7) >> 3
    for column in range(columns):
        index = tops[column]
        kind, width = step(like, index).kind, step(like, index).width
        item_bits = 8 if kind == Kind.BINARY else _item_bits(step(like, index)) if width else 0
        for position in range(count if kind >= Kind.BINARY else 0):
            prefetch(_value_at(like, index, roots, _ahead(picks, position, count), width))
            pick, length = load64(picks + 8 * position), _length(lengths, position)
            node, start = _node(like, index, roots, pick), pick & ROW_MASK
            if not item_bits:
                out[position] += (_bits_of(node, start, start + length) + 7) >> 3
            elif length:
                stop = load_offset(node.values, width, start + length)
                items = stop - load_offset(node.values, width, start)
                own_bits = 0 if kind == Kind.BINARY else length * (1 + 8 * width)
                out[position] += (own_bits + items * item_bits + 7) >> 3


@inline
def _close_buffer(copy: Copy, size: int) -> None:
    store64(copy.next_buffer, copy.end - copy.body)
    store64(copy.next_buffer + 8, size)
    copy.next_buffer += 16
    copy.end += (size + ALIGNMENT - 1) & -ALIGNMENT


@helper
def _copy_bits(
    like: TypeNode,
    index: int,
    copy: Copy,
    picks: Address,
    lengths: Address,
    count: int,
    of_values: bool,
) -> int:
    """Of the values, or else of the validity. Returns how many."""
    out, roots, word, filled, total = copy.end, copy.roots, 0, 0, 0
    for position in range(count):
        pick = load64(picks + 8 * position)
        node = _node(like, index, roots, pick)
        bitmap = node.values if of_values else node.validity
        start = node.bit_offset + (pick & ROW_MASK)
        stop = start + _length(lengths, position)
        total += stop - start
        while start < stop:
            taken = min(stop - start, 56)
            word |= (peek_bits(bitmap, start, stop) if bitmap else ~(-1 << taken)) << filled
            store64(out, word)
            start, filled = start + taken, filled + taken
            out, word, filled = out + (filled >> 3), word >> (filled & ~7), filled & 7
    return total


@inline
def _may_have_nulls(like: TypeNode, index: int, copy: Copy) -> bool:
    for source in range(copy.source_count):
        if _node(like, index, copy.roots, source << ROW_BITS).validity:
            return True
    return False


@inline
def _copy_singles(
    like: TypeNode, index: int, copy: Copy, picks: Address, count: int, width: int
) -> None:
    out, bases, is_scattered = copy.end, copy.bases, copy.source_count > 1
    for source in range(copy.source_count):  # A pick times the width is then the way from its base.
        pick = source << ROW_BITS
        store64(bases + 8 * source, _node(like, index, copy.roots, pick).values - pick * width)
    for position in range(count):
        if is_scattered:
            ahead = _ahead(picks, position, count)
            prefetch(load64(bases + 8 * (ahead >> ROW_BITS)) + ahead * width)
        pick = load64(picks + 8 * position)
        value = wrapping_add(load64(bases + 8 * (pick >> ROW_BITS)), pick * width)
        copy_bytes(out + position * width, value, width)


@helper
def _copy_strings(like: TypeNode, index: int, copy: Copy, picks: Address, count: int) -> int:
    """Single values, with their offsets. Returns their total size."""
    width, offsets, roots = step(like, index).width, copy.end, copy.roots
    out = data = offsets + (((count + 1) * width + ALIGNMENT - 1) & -ALIGNMENT)
    store_offset(offsets, width, 0, 0)
    for position in range(count):
        prefetch(
            _value_at(like, index, roots, _ahead(picks, position + _PREFETCH_PICKS, count), width)
        )
        ahead = _ahead(picks, position, count)
        node = _node(like, index, roots, ahead)
        prefetch(node.data + load_offset(node.values, width, ahead & ROW_MASK))
        pick = load64(picks + 8 * position)
        node = _node(like, index, roots, pick)
        first, last = item_range(node, pick & ROW_MASK, (pick & ROW_MASK) + 1)
        copy_padded(out, node.data + first, last - first, node.data + node.data_length)
        out += last - first
        store_offset(offsets, width, position + 1, out - data)
    return out - data


@helper
def _copy_values(
    like: TypeNode, index: int, copy: Copy, picks: Address, lengths: Address, count: int
) -> None:
    width, out, roots = step(like, index).width, copy.end, copy.roots
    are_singles = not lengths and count > copy.source_count
    if are_singles and width == 8:  # A constant width makes each copy one move.
        _copy_singles(like, index, copy, picks, count, 8)
    elif are_singles and width == 4:
        _copy_singles(like, index, copy, picks, count, 4)
    else:
        for position in range(count):
            prefetch(_value_at(like, index, roots, _ahead(picks, position, count), width))
            pick, size = load64(picks + 8 * position), _length(lengths, position) * width
            node = _node(like, index, roots, pick)
            start, end = node.values + (pick & ROW_MASK) * width, node.values + node.length * width
            copy_padded(out, start, size, end)
            out += size


@helper
def _copy_offsets(
    like: TypeNode,
    index: int,
    copy: Copy,
    picks: Address,
    lengths: Address,
    count: int,
    items: Address,
) -> int:
    """Also writes the picks of the items under them, then their lengths. Returns their total."""
    width, out, roots, total = step(like, index).width, copy.end, copy.roots, 0
    store64(out, 0)
    for position in range(count):
        prefetch(_value_at(like, index, roots, _ahead(picks, position, count), width))
        pick, length = load64(picks + 8 * position), _length(lengths, position)
        node, start = _node(like, index, roots, pick), pick & ROW_MASK
        first, last = item_range(node, start, start + length) if length else (0, 0)
        for value in range(1, length + 1 if width else 0):
            offset = load_offset(node.values, width, start + value)
            store_offset(out, width, value, total + offset - first)
        out, total = out + length * width, total + last - first
        store64(items + 8 * position, pick - start + first)
        store64(items + 8 * (count + position), last - first)
    return total


@helper
def _copy_bytes(like: TypeNode, index: int, copy: Copy, items: Address, count: int) -> None:
    out, roots = copy.end, copy.roots
    for position in range(count):
        ahead = _ahead(items, position, count)
        prefetch(_node(like, index, roots, ahead).data + (ahead & ROW_MASK))
        pick, size = load64(items + 8 * position), load64(items + 8 * (count + position))
        node = _node(like, index, roots, pick)
        copy_padded(out, node.data + (pick & ROW_MASK), size, node.data + node.data_length)
        out += size


@inline
def _are_ones(lengths: Address, count: int) -> bool:
    differing = 0
    for position in range(count):
        differing |= load64(lengths + 8 * position) ^ 1
    return differing == 0


@helper
def _copy_array(
    like: TypeNode,
    index: int,
    copy: Copy,
    picks: Address,
    lengths: Address,
    count: int,
    total: int,
    scratch: Address,
) -> None:
    node, null_count = step(like, index), total
    kind, bitmap_bytes = node.kind, (total + 7) >> 3
    if kind != Kind.NULL:
        null_count = 0
        if _may_have_nulls(like, index, copy):
            _copy_bits(like, index, copy, picks, lengths, count, False)
            null_count = total - count_set_bits(copy.end, 0, total)
        _close_buffer(copy, bitmap_bytes if null_count else 0)
    store64(copy.next_array, total)
    store64(copy.next_array + 8, null_count)
    copy.next_array += 16

    if kind == Kind.BOOL:
        _copy_bits(like, index, copy, picks, lengths, count, True)
        _close_buffer(copy, bitmap_bytes)
    elif Kind.BOOL < kind < Kind.BINARY:
        _copy_values(like, index, copy, picks, lengths, count)
        _close_buffer(copy, total * node.width)
    elif kind == Kind.BINARY and not lengths:
        size = _copy_strings(like, index, copy, picks, count)
        copy.has_overflowed |= node.width == 4 and size > MAX_ITEMS
        _close_buffer(copy, (total + 1) * node.width)
        _close_buffer(copy, size)
    elif Kind.BINARY <= kind < Kind.STRUCT:
        item_count = _copy_offsets(like, index, copy, picks, lengths, count, scratch)
        copy.has_overflowed |= node.width == 4 and item_count > MAX_ITEMS
        if kind != Kind.FIXED_LIST:
            _close_buffer(copy, (total + 1) * node.width)
        picks, lengths, total = scratch, scratch + 8 * count, item_count
        if kind == Kind.BINARY:
            _copy_bytes(like, index, copy, picks, count)
            _close_buffer(copy, total)
        elif total == count and _are_ones(lengths, count):  # As in each row's state in a grouping.
            lengths = 0
    child = index + 1
    for _ in range(node.children):
        _copy_array(like, child, copy, picks, lengths, count, total, scratch + 16 * count)
        child += step(like, child).span


@kernel
def fill_slabs(
    like: TypeNode,
    copy: Copy,
    tops: Int64s,
    columns: int,
    bounds: Int64s,
    slab_count: int,
    out: Address,
    ends: Int64s,
    rows: Int64s,
) -> None:
    """One slab for the picks between each two bounds."""
    slab = out
    for number in range(slab_count):
        first, count = bounds[number], bounds[number + 1] - bounds[number]
        picks, lengths = copy.picks + 8 * first, copy.lengths + 8 * first if copy.lengths else 0
        total = 0 if lengths else count
        for position in range(count if lengths else 0):
            total += _length(lengths, position)
        copy_bytes(slab, copy.header, copy.header_bytes)
        copy.next_array, copy.next_buffer = slab + ARRAYS_AT, slab + copy.buffers_at
        copy.body = copy.end = slab + copy.header_bytes
        for column in range(columns):
            _copy_array(like, tops[column], copy, picks, lengths, count, total, copy.scratch)
        store64(slab + BODY_BYTES_AT, copy.end - copy.body)
        store64(slab + ROWS_AT, total)
        padding = (slab - copy.end) & (GRAIN_BYTES - 1)
        fill_bytes(copy.end, 0, padding)
        slab = copy.end + padding
        ends[number], rows[number] = slab - out, total
