"""A nested Arrow column as one Parquet leaf: its repetition and definition levels, and its values.

    [[1, 2], [], null, [null]]     repetition  0 1 0 0 0
                                   definition  3 3 1 0 2
                                   values      1 2

Levels are written a byte each and a whole list at a time, so a long list costs two memsets.
"""

from typing import NamedTuple

import pyarrow as pa

from spill_kernels import Address, Record, helper, inline, kernel
from spill_kernels.intrinsics import (
    fill_bytes,
    load64,
    record_at,
    step,
    store8,
    store32,
    store64,
)
from spill_kernels.raw import copy_padded, load_unsigned, sign_extend
from spill_rowformat.type_tree import Kind, TypeNode, first_child, is_null, item_range, next_sibling


class PageContents(NamedTuple):
    rows: int
    levels: bytes
    """Encoded."""
    level_count: int
    values: pa.Buffer
    """In PLAIN encoding. Strings are padded."""
    value_count: int


class Shreds(Record):
    roots: Address  # Of each batch's nodes.
    first_rows: Address  # Of each batch, and then the end.
    field: int  # The number of its node, as is the next.
    leaf: int
    width: int  # Of a value as it is stored, or 0 for byte arrays.
    repetitions: Address
    definitions: Address
    values: Address  # In PLAIN encoding.
    level_count: int
    value_count: int
    value_bytes: int
    has_forbidden_null: int


@inline
def _towards(node: TypeNode, nodes_to_leaf: int) -> int:
    """How many nodes further on the child is that leads to the leaf."""
    child, distance = first_child(node), 1
    while distance + child.span <= nodes_to_leaf:
        child, distance = next_sibling(child), distance + child.span
    return distance


@inline
def _field_of(like: TypeNode, page: Shreds, batch: int) -> TypeNode:
    return step(record_at(like, load64(page.roots + 8 * batch)), page.field)


@inline
def _rows_of(page: Shreds, batch: int, start: int, stop: int) -> tuple[int, int]:
    """Those of one batch that are among these."""
    first, end = load64(page.first_rows + 8 * batch), load64(page.first_rows + 8 * batch + 8)
    return min(max(start, first), end) - first, min(stop, end) - first


@inline
def _measure(node: TypeNode, start: int, stop: int, out: Shreds) -> None:
    nodes_to_leaf = out.leaf - out.field
    while nodes_to_leaf > 0:
        out.level_count += stop - start if node.kind != Kind.STRUCT else 0
        start, stop = item_range(node, start, stop) if start < stop else (0, 0)
        distance = _towards(node, nodes_to_leaf)
        node, nodes_to_leaf = step(node, distance), nodes_to_leaf - distance
    out.level_count += stop - start
    out.value_bytes += (stop - start) * max(out.width, 4)
    if node.kind == Kind.BINARY and start < stop:
        start, stop = item_range(node, start, stop)
        out.value_bytes += stop - start


@kernel
def measure_shreds(like: TypeNode, start: int, stop: int, out: Shreds) -> None:
    """Set the counts to bounds on what `shred` will write for these rows."""
    batch, out.level_count, out.value_bytes = 0, 0, 0
    while load64(out.first_rows + 8 * batch) < stop:
        first, last = _rows_of(out, batch, start, stop)
        _measure(_field_of(like, out, batch), first, last, out)
        batch += 1


@inline
def _add_levels(out: Shreds, count: int, repetition: int, definition: int) -> None:
    at, out.level_count = out.level_count, out.level_count + count
    if count <= 8:
        store64(out.repetitions + at, repetition * 0x0101010101010101)
        store64(out.definitions + at, definition * 0x0101010101010101)
    else:
        fill_bytes(out.repetitions + at, repetition, count)
        fill_bytes(out.definitions + at, definition, count)


@inline
def _add_values(node: TypeNode, start: int, stop: int, out: Shreds) -> None:
    at, width = out.values + out.value_bytes, node.width
    if node.kind == Kind.BINARY:
        for index in range(start, stop):
            first, last = item_range(node, index, index + 1)
            store32(at, last - first)
            copy_padded(at + 4, node.data + first, last - first, node.data + node.data_length)
            at += 4 + last - first
    elif width < 4:
        for index in range(start, stop):
            value = load_unsigned(node.values + index * width, width)
            store32(at, sign_extend(value, width) if node.kind == Kind.SIGNED else value)
            at += 4
    elif width > out.width:  # A decimal, whose precision leaves only sign above its low bytes.
        for index in range(start, stop):
            store64(at, load64(node.values + index * width))
            at += out.width
    else:
        size = (stop - start) * width
        copy_padded(at, node.values + start * width, size, node.values + node.length * width)
        at += size
    out.value_bytes = at - out.values
    out.value_count += stop - start


@helper
def _shred(
    node: TypeNode,
    nodes_to_leaf: int,
    start: int,
    stop: int,
    repetition: int,
    defined: int,
    out: Shreds,
) -> None:
    """`defined` is the definition level of a null at this node."""
    distance = _towards(node, nodes_to_leaf) if nodes_to_leaf > 0 else 0
    child, valid = step(node, distance), defined + node.nullable
    while start < stop:
        end, null = stop if node.validity == 0 else start + 1, is_null(node, start)
        while end < stop and is_null(node, end) == null:
            end += 1
        if null:
            out.has_forbidden_null |= 1 - node.nullable
            _add_levels(out, end - start, repetition, defined)
        elif nodes_to_leaf == 0:
            _add_levels(out, end - start, repetition, valid)
            _add_values(node, start, end, out)
        elif node.kind == Kind.STRUCT:
            _shred(child, nodes_to_leaf - distance, start, end, repetition, valid, out)
        else:
            for index in range(start, end):
                first, last = item_range(node, index, index + 1)
                list_start = out.repetitions + out.level_count
                if first == last:
                    _add_levels(out, 1, repetition, valid)
                else:
                    _shred(
                        child, nodes_to_leaf - distance, first, last, repetition + 1, valid + 1, out
                    )
                    store8(list_start, repetition)
        start = end


@kernel
def shred(like: TypeNode, start: int, stop: int, out: Shreds) -> None:
    batch, out.level_count, out.value_count, out.value_bytes = 0, 0, 0, 0
    while load64(out.first_rows + 8 * batch) < stop:
        first, last = _rows_of(out, batch, start, stop)
        _shred(_field_of(like, out, batch), out.leaf - out.field, first, last, 0, 0, out)
        batch += 1
