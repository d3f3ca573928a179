"""The first pass over lazy rows: checks their structure and counts what they decode to.

Nothing is allocated until this pass has accepted a row, so a few bytes that claim billions of items
cost nothing. The counts are left in each node's `length` and `data_length`.
"""

from spill_kernels import Address, Int64s, Record, helper, inline, kernel
from spill_kernels.intrinsics import load8, prefetch, step
from spill_kernels.raw import get_bit, load_offset
from spill_rowformat.arrays import PLAIN, skip_primitives
from spill_rowformat.scalars import count_binary, skip_primitive
from spill_rowformat.type_tree import MAX_ITEMS, Kind, TypeNode, first_child, next_sibling
from spill_rowformat.varint import MALFORMED, NULL_LENGTH, TRUNCATED, read_length

OVERLONG = -3


class Rows(Record):
    """A binary array of lazy rows, and how far a pass over it came."""

    validity: Address
    bit_offset: int
    offsets: Address
    offset_width: int
    data: Address
    data_length: int
    stopped_at: int


@inline
def is_null_row(rows: Rows, row: int) -> bool:
    return rows.validity != 0 and get_bit(rows.validity, rows.bit_offset + row) == 0


@inline
def row_bounds(rows: Rows, row: int) -> tuple[int, int]:
    offsets, width = rows.offsets, rows.offset_width
    return load_offset(offsets, width, row), load_offset(offsets, width, row + 1)


@helper
def _count_absent(node: TypeNode, count: int) -> None:
    """Arrow gives the children of a null struct or fixed-size list their slots all the same."""
    if node.kind >= Kind.FIXED_LIST:
        slots = count if node.kind == Kind.STRUCT else count * node.list_size
        child = first_child(node)
        for _ in range(node.children):
            child.length += slots
            _count_absent(child, slots)
            child = next_sibling(child)


@inline
def count_shallow(node: TypeNode, at: Address, end: Address) -> Address:
    if node.kind == Kind.BINARY:
        return count_binary(node, at, end)
    if node.kind != Kind.LIST:
        return skip_primitive(node, at, end)
    count, at = read_length(at, end)
    if count <= 0:
        return at
    if count > MAX_ITEMS or at >= end:
        return MALFORMED if at < end else TRUNCATED
    first_child(node).length += count
    return skip_primitives(first_child(node), count, at, end)


@helper
def count_nested(node: TypeNode, at: Address, end: Address) -> Address:
    """Pass over one struct, list or map, adding to the counts of the nodes below it."""
    if not node.is_row:
        if at >= end:
            return TRUNCATED
        if load8(at) == 0:
            _count_absent(node, 1)
            return at + 1

    child = first_child(node)
    if node.kind == Kind.STRUCT:
        if not node.is_row and load8(at) != 1:
            return MALFORMED
        at += not node.is_row
        for _ in range(node.children):
            child.length += 1
            if child.is_shallow:
                at = count_shallow(child, at, end)
            else:
                at = count_nested(child, at, end)
            if at < 0:
                break
            child = next_sibling(child)
        return at

    arrays, expected = 1, node.list_size if node.kind == Kind.FIXED_LIST else NULL_LENGTH
    if node.kind == Kind.MAP:
        arrays, child = 2, first_child(child)
    for _ in range(arrays):
        count, at = read_length(at, end)
        if at < 0:
            return at
        if not 0 <= count <= MAX_ITEMS or (expected != NULL_LENGTH and count != expected):
            return MALFORMED
        child.length += count
        if count > 0 and at >= end:
            return TRUNCATED
        if count > 0 and child.kind < Kind.BINARY:
            at = skip_primitives(child, count, at, end)
        elif count > 0:
            at = at + 1 if load8(at) == PLAIN else MALFORMED
            for _ in range(count):
                if at < 0:
                    break
                if child.is_shallow:
                    at = count_shallow(child, at, end)
                else:
                    at = count_nested(child, at, end)
        if at < 0:
            return at
        expected, child = count, next_sibling(child)
    if node.kind == Kind.MAP:
        first_child(node).length += expected
    return at


@inline
def _decoded_bytes(root: TypeNode, wanted: Int64s) -> float:
    """A float, because damaged rows can claim more than an integer holds."""
    total = 0.0
    for index in range(1, root.span):
        node = step(root, index)
        total += wanted[index] * (node.length * (node.width + 0.25) + node.data_length)
    return total


@inline
def _tally(root: TypeNode) -> int:
    """Values and bytes so far: far cheaper than weighing them, and enough to tell when to."""
    total = 0
    for index in range(1, root.span):
        total += step(root, index).length + step(root, index).data_length
    return total


@kernel
def count_rows(
    root: TypeNode, wanted: Int64s, rows: Rows, start: int, stop: int, target_bytes: int
) -> int:
    """Count rows until their wanted nodes reach the target. Returns those bytes, or a failure."""
    # Reads are bounded by the buffer, not the row, which keeps them wide up to each row's end.
    end = rows.data + rows.data_length
    decoded_bytes, next_weighing, widest = 0.0, 0, 1
    for index in range(root.span):
        widest = max(widest, step(root, index).width + 1)
    rows.stopped_at = start
    while rows.stopped_at < stop and decoded_bytes <= target_bytes:
        first, last = row_bounds(rows, rows.stopped_at)
        # This pass jumps over embeddings, further than the processor looks ahead by itself.
        prefetch(rows.data + row_bounds(rows, min(rows.stopped_at + 8, stop - 1))[0])
        if is_null_row(rows, rows.stopped_at):
            _count_absent(root, 1)
        elif not 0 <= first <= last <= rows.data_length:
            return TRUNCATED
        else:
            at = count_nested(root, rows.data + first, end)
            if at != rows.data + last:
                return at if at < 0 else OVERLONG if at < rows.data + last else TRUNCATED
        rows.stopped_at += 1
        tally = _tally(root)
        if tally >= next_weighing:
            decoded_bytes = _decoded_bytes(root, wanted)
            next_weighing = tally + int(min((target_bytes - decoded_bytes) / widest, 2.0**40))
    return int(min(_decoded_bytes(root, wanted), 2.0**62))
