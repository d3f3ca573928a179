"""The second pass over lazy rows: fills Arrow buffers that the first pass sized exactly."""

from spill_kernels import Address, Int64s, helper, inline, kernel
from spill_kernels.intrinsics import fill_bytes, load8
from spill_kernels.raw import clear_bits, load_offset, store_offset
from spill_rowformat.arrays import decode_primitives
from spill_rowformat.counting import Rows, count_nested, count_shallow, is_null_row, row_bounds
from spill_rowformat.scalars import decode_binary, decode_primitive, mark_null
from spill_rowformat.type_tree import Kind, TypeNode, first_child, next_sibling
from spill_rowformat.varint import NULL_LENGTH, read_length


@helper
def _append_absent(node: TypeNode, count: int, as_null: bool) -> None:
    """Append nulls, or zeros and empty values where a field under a null may not be null itself."""
    if as_null:
        clear_bits(node.validity, node.length, count)
        node.null_count += count
    if node.kind < Kind.BINARY:
        fill_bytes(node.values + node.length * node.width, 0, count * node.width)
    elif node.kind < Kind.FIXED_LIST:
        offset = load_offset(node.values, node.width, node.length)
        for index in range(node.length, node.length + count):
            store_offset(node.values, node.width, index + 1, offset)
    else:
        slots = count if node.kind == Kind.STRUCT else count * node.list_size
        child = first_child(node)
        for _ in range(node.children):
            _append_absent(child, slots, child.nullable != 0)
            child = next_sibling(child)
    node.length += count


@inline
def _decode_shallow(node: TypeNode, at: Address, end: Address) -> Address:
    if node.kind == Kind.BINARY:
        return decode_binary(node, at, end)
    if node.kind != Kind.LIST:
        return decode_primitive(node, at, end)
    count, at = read_length(at, end)
    if count == NULL_LENGTH:
        mark_null(node, node.length)
    node.length += 1
    store_offset(node.values, node.width, node.length, first_child(node).length + max(count, 0))
    return decode_primitives(first_child(node), count, at, end) if count > 0 else at


@helper
def _decode_nested(node: TypeNode, at: Address, end: Address) -> Address:
    if load8(at) == 0:
        _append_absent(node, 1, True)
        return at + 1

    node.length += 1
    child = first_child(node)
    if node.kind == Kind.STRUCT:
        at += 1
        for _ in range(node.children):
            if child.is_shallow:
                at = _decode_shallow(child, at, end)
            else:
                at = _decode_nested(child, at, end)
            if at < 0:
                break
            child = next_sibling(child)
        return at

    arrays = 1
    if node.kind == Kind.MAP:
        arrays, child = 2, first_child(child)
    for _ in range(arrays):
        count, at = read_length(at, end)
        if node.kind != Kind.FIXED_LIST:
            store_offset(node.values, node.width, node.length, child.length + count)
            if node.kind == Kind.MAP:
                first_child(node).length = child.length + count
        if count > 0 and child.kind < Kind.BINARY:
            at = decode_primitives(child, count, at, end)
        elif count > 0:
            at += 1
            for _ in range(count):
                if child.is_shallow:
                    at = _decode_shallow(child, at, end)
                else:
                    at = _decode_nested(child, at, end)
                if at < 0:
                    break
        if at < 0:
            break
        child = next_sibling(child)
    return at


@kernel
def fill_rows(root: TypeNode, wanted: Int64s, rows: Rows, start: int, stop: int) -> int:
    """Decode the wanted fields of rows that `count_rows` accepted. Returns 0, or a failure."""
    end = rows.data + rows.data_length
    for row in range(start, stop):
        is_absent = is_null_row(rows, row)
        at = rows.data + row_bounds(rows, row)[0]
        field, index = first_child(root), 1
        for _ in range(root.children):
            is_shallow = field.is_shallow
            if is_absent:
                if wanted[index]:
                    _append_absent(field, 1, True)
            elif wanted[index]:
                at = (
                    _decode_shallow(field, at, end)
                    if is_shallow
                    else _decode_nested(field, at, end)
                )
            else:
                at = count_shallow(field, at, end) if is_shallow else count_nested(field, at, end)
            if at < 0 and not is_absent:
                rows.stopped_at = row
                return at
            field, index = next_sibling(field), index + field.span
    return 0
