"""A kernel that walks JSON records, to learn what kinds of value each path of keys holds.

It can also copy them as it goes, rewriting what Arrow's parser would refuse: any value as a
string of its own text, and an object as a list of entries.
"""

from spill_kernels import Address, Int64s, Record, helper, inline, kernel
from spill_kernels.intrinsics import (
    compare_bytes,
    copy_bytes,
    folded_product,
    load8,
    load64,
    step,
    store8,
    store64,
    trailing_zeros,
    wrapping_add,
)
from spill_kernels.raw import LOW_BIT_OF_EACH_BYTE, is_either, low_bits, zero_bytes
from spill_rowformat.plain import MAX_DEPTH

NULL, BOOLEAN, STRING, LIST, OBJECT, CROWDED = (1 << bit for bit in range(6))
NATURAL, NEGATIVE, UNSIGNED, HUGE, FRACTION, NOT_FINITE = (1 << bit for bit in range(6, 12))
INEXACT = 1 << 12
"""Beside the kind of a whole number that no float holds, nor is written as, padded with zeros."""
AS_IT_IS, AS_TEXT, AS_ENTRIES = range(3)
INVALID, NOT_AN_OBJECT, TOO_DEEP, FULL = -1, -2, -3, -4
ITEM = -1
"""In place of a key's size, for the items of a list or the values of entries."""
MAX_PATHS_IN_COLUMN, FLOAT_BITS = 2000, 53

_UNTRACKED = -1
_QUOTE, _BACKSLASH, _COMMA, _COLON, _SPACE, _MINUS, _PLUS, _POINT = b'"\\,: -+.'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_LIST, _CLOSE_LIST, _ZERO, _NINE, _LOWER_E = b"{}[]09e"
_NULL, _TRUE, _FALSE, _NAN, _INFINITY, _KEY, _VALUE = (
    int.from_bytes(word, "little")
    for word in (b"null", b"true", b"false", b"NaN", b"Infinity", b'{"key":', b',"value"')
)
_INT64_TENS, _UINT64_TENS = 2**63 // 10, 2**64 // 10
_MIXER = 0x2545F4914F6CDD1D


class Path(Record):
    parent: int
    key: Address
    key_size: int
    column: int
    """The path of its top-level key, whose `size` counts the paths under it."""
    size: int
    kinds: int
    mode: int


class Walk(Record):
    slots: Address
    """A hash table of the paths, twice as large as `capacity`, which is a power of two."""
    capacity: int
    count: int
    end: Address
    out: Address
    """Where the copy has got to, or 0 if none is made."""
    copied: Address
    row: int
    """The record that was last begun, and the value in it."""
    at: Address


@kernel
def walk_records(walk: Walk, paths: Path, text: Address, ends: Int64s, count: int) -> int:
    """Returns 0 or a failure. The text is padded, and each record ends with a line ending."""
    walk.copied = text + ends[0]
    for row in range(count):
        walk.row, walk.end = row, text + ends[row + 1]
        at = _skip_space(text + ends[row], walk.end)
        if load8(at) != _OPEN_OBJECT:
            return NOT_AN_OBJECT
        root = row - row  # A recursive helper takes no literal.
        at = _value(walk, paths, at, root, root)
        if at < 0:
            return at
        walk.at = _skip_space(at, walk.end)
        if walk.at < walk.end:
            return INVALID
    _copy_up_to(walk, text + ends[count])
    return 0


@helper
def _value(walk: Walk, paths: Path, at: Address, path: int, depth: int) -> Address:
    """Returns its end, or a failure."""
    walk.at = start = at
    mode = step(paths, path).mode if path >= 0 else AS_IT_IS
    opener = load8(at)
    if not is_either(opener, _OPEN_OBJECT, _OPEN_LIST):
        kind, at = _scalar(at, walk.end)
    elif depth > MAX_DEPTH:
        return TOO_DEEP
    else:
        kind = OBJECT if opener == _OPEN_OBJECT else LIST
        closer = _CLOSE_OBJECT if kind == OBJECT else _CLOSE_LIST
        has_entries = kind == OBJECT and mode == AS_ENTRIES
        parent = _UNTRACKED if mode == AS_TEXT else path
        if has_entries:
            _put(walk, at, _OPEN_LIST, 1, 1)
        at = _skip_space(at + 1, walk.end)
        has_more = at >= walk.end or load8(at) != closer
        while has_more:
            key, key_size = at, ITEM
            if kind == OBJECT:
                key_end = _string_end(at, walk.end) if load8(at) == _QUOTE else INVALID
                at = _skip_space(key_end, walk.end) if key_end > 0 else walk.end
                if at >= walk.end or load8(at) != _COLON:
                    walk.at = key
                    return INVALID
                if has_entries:
                    _put(walk, key, _KEY, 7, 0)
                    _put(walk, at, _VALUE, 8, 0)
                else:
                    key_size = key_end - key
                at = _skip_space(at + 1, walk.end)
            child = _child(walk, paths, parent, key, key_size)
            at = FULL if child == FULL else _value(walk, paths, at, child, depth + 1)
            if at < 0:
                return at
            if has_entries:
                _put(walk, at, _CLOSE_OBJECT, 1, 0)
            walk.at = at = _skip_space(at, walk.end)
            has_more = at < walk.end and load8(at) == _COMMA
            if has_more:
                at = _skip_space(at + 1, walk.end)
            elif at >= walk.end or load8(at) != closer:
                return INVALID
        if has_entries:
            _put(walk, at, _CLOSE_LIST, 1, 1)
        at += 1
    if at > 0 and path >= 0:
        step(paths, path).kinds |= kind
        if mode == AS_TEXT and not is_either(kind, STRING, NULL) and walk.out:
            _copy_quoted(walk, start, at)
    return at


@inline
def _child(walk: Walk, paths: Path, parent: int, key: Address, size: int) -> int:
    if parent == _UNTRACKED:
        return _UNTRACKED
    code = folded_product(parent + 1, _MIXER)
    for offset in range(0, size, 8):
        code = folded_product(code ^ (load64(key + offset) & low_bits(8 * (size - offset))), _MIXER)
    mask = 2 * walk.capacity - 1
    while load64(walk.slots + 8 * (code & mask)):
        index = load64(walk.slots + 8 * (code & mask))
        found = step(paths, index)
        is_alike = found.parent == parent and found.key_size == size
        if is_alike and (size == ITEM or compare_bytes(found.key, key, size) == 0):
            return index
        code = (code & mask) + 1
    if walk.count == walk.capacity:
        return FULL
    column = step(paths, parent).column if parent else walk.count
    if step(paths, column).size > MAX_PATHS_IN_COLUMN:
        step(paths, column).kinds |= CROWDED
        return _UNTRACKED
    step(paths, column).size += 1
    made = step(paths, walk.count)
    made.parent, made.key, made.key_size, made.column = parent, key, size, column
    store64(walk.slots + 8 * (code & mask), walk.count)
    walk.count += 1
    return walk.count - 1


@inline
def _scalar(at: Address, end: Address) -> tuple[int, Address]:
    """Its kind and its end."""
    if at >= end:
        return 0, INVALID
    word = load64(at)
    if word & 0xFF == _QUOTE:
        return STRING, _string_end(at, end)
    if word & low_bits(32) == _NULL:
        return NULL, at + 4
    if word & low_bits(32) == _TRUE:
        return BOOLEAN, at + 4
    if word & low_bits(40) == _FALSE:
        return BOOLEAN, at + 5
    if word & low_bits(24) == _NAN:
        return NOT_FINITE, at + 3
    return _number(at)


@inline
def _number(at: Address) -> tuple[int, Address]:
    is_negative = load8(at) == _MINUS
    first = at + is_negative
    if load64(first) == _INFINITY:
        return NOT_FINITE, first + 8
    at = whole_end = _digits_end(first)
    if at < 0 or (load8(first) == _ZERO and at > first + 1):
        return 0, INVALID
    if load8(at) == _POINT:
        at = _digits_end(at + 1)
    if at > 0 and load8(at) | _SPACE == _LOWER_E:
        at = _digits_end(at + 1 + (is_either(load8(at + 1), _MINUS, _PLUS)))
    if at != whole_end:
        return FRACTION, at
    tens, units = 0, load8(at - 1) - _ZERO
    inexact = INEXACT if units else 0
    if at - first > 20 or (at - first == 20 and load8(first) > _ZERO + 1):
        return HUGE | inexact, at
    for digit in range(first, at - 1):
        tens = 10 * tens + load8(digit) - _ZERO
    if tens < _INT64_TENS or (tens == _INT64_TENS and units <= 7 + is_negative):
        value = wrapping_add(10 * tens, units)
        fits_a_float = value >> min(trailing_zeros(value), 63) < 2**FLOAT_BITS
        return (NEGATIVE if is_negative else NATURAL) | (0 if fits_a_float else inexact), at
    is_unsigned = tens < _UINT64_TENS or (tens == _UINT64_TENS and units <= 5)
    return (UNSIGNED if is_unsigned and not is_negative else HUGE) | inexact, at


@inline
def _digits_end(start: Address) -> Address:
    at = start
    while _ZERO <= load8(at) <= _NINE:
        at += 1
    return at if at > start else INVALID


@inline
def _string_end(at: Address, end: Address) -> Address:
    at += 1
    while at < end:
        word = load64(at)
        quotes = zero_bytes(word ^ _QUOTE * LOW_BIT_OF_EACH_BYTE)
        marks = quotes | zero_bytes(word ^ _BACKSLASH * LOW_BIT_OF_EACH_BYTE)
        at += trailing_zeros(marks) // 8 if marks else 8
        if marks and at < end:
            if load8(at) == _QUOTE:
                return at + 1
            at += 2
    return INVALID


@inline
def _skip_space(at: Address, end: Address) -> Address:
    while at < end and load8(at) <= _SPACE:
        at += 1
    return at


@inline
def _copy_up_to(walk: Walk, at: Address) -> None:
    if walk.out:
        copy_bytes(walk.out, walk.copied, at - walk.copied)
        walk.out += at - walk.copied
        walk.copied = at


@inline
def _put(walk: Walk, at: Address, word: int, size: int, replaced_size: int) -> None:
    if walk.out:
        _copy_up_to(walk, at)
        store64(walk.out, word)
        walk.out += size
        walk.copied += replaced_size


@inline
def _copy_quoted(walk: Walk, start: Address, end: Address) -> None:
    _put(walk, start, _QUOTE, 1, end - start)
    out = walk.out
    for at in range(start, end):
        if is_either(load8(at), _QUOTE, _BACKSLASH):
            store8(out, _BACKSLASH)
            out += 1
        store8(out, max(load8(at), _SPACE))
        out += 1
    store8(out, _QUOTE)
    walk.out = out + 1
