"""Normalised keys: bytes whose `memcmp` order and equality are those of the values.

    any value    01, then its body; or 02 if NULL, which sorts last
    integer      big-endian, with the sign bit flipped
    float        the same, with every bit of a negative flipped; one zero, and one NaN above all
    binary       its bytes, with 00 as 01 01 and 01 as 01 02, then 00
    list, map    its items, then 00
    struct       its fields

A descending column has all but its first byte inverted. No key is a prefix of another. Keys are
never stored, but the partition hash is defined on them, so their bytes must not change.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from spill_kernels import Address, Int64s, Record, address_of, helper, inline, kernel
from spill_kernels.intrinsics import (
    byte_swap,
    compare_bytes,
    copy_bytes,
    fill_bytes,
    load8,
    load64,
    store8,
    store16,
    store64,
)
from spill_kernels.raw import (
    LOW_BIT_OF_EACH_BYTE,
    SIGN_BIT,
    allocate,
    below,
    get_bit,
    has_zero_byte,
    load_unsigned,
    low_bits,
    peek,
)
from spill_rowformat.type_tree import (
    Kind,
    TypeNode,
    TypeTree,
    first_child,
    is_null,
    item_range,
    next_sibling,
)

_END, _VALID, _NULL = 0, 1, 2
# Of the commonest key, such as an id or a timestamp, for which kernels have a faster path.
WORD_KEY_BYTES = 9


class Keys(Record):
    """The keys of a batch. Their buffer is padded, so kernels may read a word at any key."""

    count: int
    width: int  # Of every key, or 0 if `offsets` tells.
    offsets: Address
    data: Address

    def hold(self, data: pa.Buffer, offsets: Int64s) -> None:
        self.data, self.offsets = data.address, address_of(offsets)
        self.buffers = data, offsets

    def bytes_at(self, row: int) -> bytes:
        data, offsets = self.buffers
        start, stop = (
            (row * self.width, (row + 1) * self.width) if self.width else offsets[row : row + 2]
        )
        return bytes(data[start:stop])

    @property
    def nbytes(self) -> int:
        data, offsets = self.buffers
        return int(data.size + offsets.nbytes)


@inline
def key_at(keys: Keys, row: int) -> tuple[Address, int]:
    if keys.width != 0:
        return keys.data + row * keys.width, keys.width
    start = load64(keys.offsets + 8 * row)
    return keys.data + start, load64(keys.offsets + 8 * row + 8) - start


@inline
def key_word(key: Address, size: int, depth: int) -> int:
    """Eight bytes of a key from `depth` on, as an unsigned number, with zeros past its end."""
    if depth >= size:
        return 0
    return byte_swap(load64(key + depth) & low_bits(8 * min(size - depth, 8)))


@inline
def compare_keys(left: Address, left_size: int, right: Address, right_size: int, depth: int) -> int:
    """Order two keys that are equal up to `depth`. Keys that never differ have one length."""
    one, other = key_word(left, left_size, depth), key_word(right, right_size, depth)
    if one != other:
        return -1 if below(one, other) else 1
    rest = min(left_size, right_size) - depth - 8
    return compare_bytes(left + depth + 8, right + depth + 8, rest) if rest > 0 else 0


class KeyEncoder:
    """Builds the keys of batches that hold just the key columns, in plain types."""

    def __init__(self, schema: pa.Schema, descending: Sequence[bool] | None = None) -> None:
        self._tree = TypeTree(schema)
        self._descending = np.array(descending or [False] * len(schema), np.int64)
        fields = self._tree.blank()[1:]
        is_fixed = all(node.kind < Kind.BINARY for node in fields)
        self._width = sum(1 + max(node.width, 1) for node in fields) if is_fixed else 0

    def encode(self, batch: pa.RecordBatch) -> Keys:
        bound, count = self._tree.bind(batch), batch.num_rows
        offsets = np.zeros(1 if self._width else count + 1, np.int64)
        if not self._width:
            _measure_keys(bound.root, offsets)
        keys = Keys(count, self._width)
        keys.hold(allocate(count * self._width + int(offsets[-1])), offsets)
        _write_keys(bound.root, self._descending, keys.data)
        return keys


@inline
def _needs_escape(word: int, size: int) -> bool:
    """Whether any of a word's first `size` bytes is 00 or 01."""
    return has_zero_byte((word | ~low_bits(8 * size)) & ~LOW_BIT_OF_EACH_BYTE)


@inline
def _binary_size(node: TypeNode, index: int) -> int:
    start, stop = item_range(node, index, index + 1)
    size = stop - start + 1
    while start < stop:
        step = min(stop - start, 8)
        if _needs_escape(peek(node.data + start, node.data + node.data_length), step):
            for position in range(start, start + step):
                size += load8(node.data + position) < 2
        start += step
    return size


@inline
def _write_binary(node: TypeNode, index: int, out: Address) -> Address:
    start, stop = item_range(node, index, index + 1)
    while start < stop:
        step = min(stop - start, 8)
        word = peek(node.data + start, node.data + node.data_length)
        if _needs_escape(word, step):
            for position in range(start, start + step):
                byte = load8(node.data + position)
                store16(out, 1 | (byte + 1) << 8 if byte < 2 else byte)
                out += 2 if byte < 2 else 1
        else:
            store64(out, word)
            out += step
        start += step
    store8(out, _END)
    return out + 1


@inline
def _ordered_float(bits: int, width: int) -> int:
    """`bits` are in the top of the word, and so is the result."""
    infinity = 0x7FF << 52 if width == 8 else 0xFF << 55 if width == 4 else 0x1F << 58
    magnitude = bits & ~SIGN_BIT
    if magnitude > infinity:
        return -1
    return ~bits if bits < 0 and magnitude != 0 else magnitude | SIGN_BIT


@inline
def _write_primitive(node: TypeNode, index: int, out: Address) -> Address:
    """A NULL is padded to the width of a value, so that these keys need no offsets."""
    width = max(node.width, 1)
    source = node.values + index * width
    if is_null(node, index):
        store8(out, _NULL)
        fill_bytes(out + 1, 0, width)
        return out + 1 + width
    store8(out, _VALID)
    if Kind.SIGNED <= node.kind <= Kind.FLOAT:
        bits = load_unsigned(source, width) << (64 - 8 * width)
        if node.kind == Kind.FLOAT:
            bits = _ordered_float(bits, width)
        store64(out + 1, byte_swap(bits ^ SIGN_BIT if node.kind == Kind.SIGNED else bits))
    elif node.kind == Kind.BOOL:
        store8(out + 1, get_bit(node.values, node.bit_offset + index))
    elif node.kind == Kind.DECIMAL:
        for word in range(width >> 3):
            bits = load64(source + width - 8 - 8 * word)
            store64(out + 1 + 8 * word, byte_swap(bits ^ SIGN_BIT if word == 0 else bits))
    else:
        copy_bytes(out + 1, source, node.width)
        store8(out + 1 + node.width, 0)
    return out + 1 + width


@helper
def _key_size(node: TypeNode, index: int) -> int:
    if node.kind < Kind.BINARY:
        return 1 + max(node.width, 1)
    if is_null(node, index):
        return 1
    if node.kind == Kind.BINARY:
        return 1 + _binary_size(node, index)
    size = 1 if node.kind == Kind.STRUCT else 2
    start, stop = item_range(node, index, index + 1)
    child = first_child(node)
    for _ in range(node.children):
        for item in range(start, stop):
            size += _key_size(child, item)
        child = next_sibling(child)
    return size


@helper
def _write_key(node: TypeNode, index: int, out: Address) -> Address:
    if node.kind < Kind.BINARY:
        return _write_primitive(node, index, out)
    if is_null(node, index):
        store8(out, _NULL)
        return out + 1
    store8(out, _VALID)
    out += 1
    if node.kind == Kind.BINARY:
        return _write_binary(node, index, out)
    start, stop = item_range(node, index, index + 1)
    child = first_child(node)
    for _ in range(node.children):
        for item in range(start, stop):
            out = _write_key(child, item, out)
        child = next_sibling(child)
    store8(out, _END)
    return out if node.kind == Kind.STRUCT else out + 1


@kernel
def _measure_keys(root: TypeNode, offsets: Int64s) -> None:
    for row in range(root.length):
        size, column = 0, first_child(root)
        for _ in range(root.children):
            size += _key_size(column, row)
            column = next_sibling(column)
        offsets[row + 1] = offsets[row] + size


@inline
def _write_words(values: Address, count: int, flipped_bits: int, out: Address) -> None:
    for row in range(count):
        key = out + WORD_KEY_BYTES * row
        store8(key, _VALID)
        store64(key + 1, byte_swap(load64(values + 8 * row) ^ flipped_bits))


@kernel
def _write_keys(root: TypeNode, descending: Int64s, out: Address) -> None:
    if root.children == 1:
        only = first_child(root)
        if only.kind == Kind.SIGNED and only.width == 8 and not only.validity:
            _write_words(only.values, root.length, ~SIGN_BIT if descending[0] else SIGN_BIT, out)
            return
    for row in range(root.length):
        column = first_child(root)
        for index in range(root.children):
            body = out + 1
            if column.kind < Kind.BINARY:
                out = _write_primitive(column, row, out)
            else:
                out = _write_key(column, row, out)
            while descending[index] and body < out:
                store64(body, ~load64(body))
                body += 8
            column = next_sibling(column)
