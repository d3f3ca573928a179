"""Chosen fields of many Thrift structs, as a table. A footer can list a million column chunks."""

import numpy as np
from numpy.typing import NDArray

from spill.formats.parquet.thrift import (
    BINARY,
    BYTE,
    DOUBLE,
    FALSE,
    I16,
    I64,
    LIST,
    MAX_DEPTH,
    SET,
    STRUCT,
    TRUE,
    UUID,
    read_list_header,
)
from spill.formats.varints import read_varint
from spill_kernels import Address, Int64s, Record, address_of, helper, inline, kernel
from spill_kernels.intrinsics import load8, load64, read_file, store64
from spill_kernels.raw import allocate
from spill_rowformat.varint import unzigzag

MISSING = -(2**63)
_FIELD_NUMBERS = 32
_RULE_BYTES = _FRAME_BYTES = 24
_IN_STRUCT = -1
_CHAINED_BYTES, _MAX_CHAINED = 512, 128


class _Walk(Record):
    start: Address
    end: Address
    # For each kind of struct and field number: a wire type, a column plus one, and a kind of
    # struct. Kind 0 has no field that is wanted.
    rules: Address
    row: Address
    stack: Address


class Fields:
    """Each is named for its path of field numbers, and its wire type.

    An integer gives its value, anything else its position, and an absent field MISSING.
    """

    def __init__(self, **fields: tuple[int, ...]) -> None:
        self._row = np.dtype([(name, np.int64) for name in fields])
        kinds: dict[tuple[int, ...], int] = {(): 1}
        self._rules = np.zeros((sum(map(len, fields.values())) + 2, _FIELD_NUMBERS, 3), np.int64)
        for column, (*parents, number, wire_type) in enumerate(fields.values(), 1):
            for depth, parent in enumerate(parents):
                inner = kinds.setdefault(tuple(parents[: depth + 1]), len(kinds) + 1)
                self._rules[kinds[tuple(parents[:depth])], parent, ::2] = STRUCT, inner
            self._rules[kinds[tuple(parents)], number, :2] = wire_type, column

    def of(self, data: bytes, starts: Int64s) -> NDArray[np.void]:
        """A row for each of the structs at these positions."""
        table = np.full((len(starts), self._row.itemsize // 8), MISSING)
        walk = _walk_over(data, address_of(self._rules), address_of(table))
        _check(_fill_rows(walk, np.ascontiguousarray(starts), len(starts), self._row.itemsize))
        return table.view(self._row)[:, 0]

    def first(self, data: bytes) -> list[int] | None:
        """Of the struct at the start, with its length last. None if the data ends too soon."""
        row = np.full(self._row.itemsize // 8 + 1, MISSING)
        row[-1] = _fill_row(_walk_over(data, address_of(self._rules), address_of(row)))
        return row.tolist() if row[-1] <= len(data) else None

    def chained(self, descriptor: int, offset: int, stop: int, gap: str) -> list[list[int]]:
        """The same for some structs of a file, each of which has the size of a gap after it.

        It stops before any that is long or unsound.
        """
        table = np.full(
            (min((stop - offset) // 16 + 1, _MAX_CHAINED), self._row.itemsize // 8 + 1), MISSING
        )
        buffer = bytearray(_CHAINED_BYTES)
        walk = _walk_over(buffer, address_of(self._rules), address_of(table))
        columns = table.shape[1], list(self._row.names or ()).index(gap)
        rows: list[list[int]] = table[
            : _follow(walk, descriptor, offset, stop, len(table), *columns)
        ].tolist()
        return rows


def items_of(data: bytes, at: int) -> Int64s:
    """Where each struct of the list at this position starts, and then where the list ends."""
    _check(at != MISSING)
    count, _, _ = read_list_header(data, at)
    _check(count < len(data))
    return items_of_each(data, np.array([at]), count, range(count + 1)).ravel()


def items_of_each(data: bytes, lists: Int64s, length: int, wanted: range) -> Int64s:
    """Where the wanted structs start, in each of some lists that must all have this length."""
    starts = np.empty((len(lists), len(wanted)), np.int64)
    walk = _walk_over(data, address_of(_NO_RULES), address_of(starts))
    lists = np.ascontiguousarray(lists)
    _check(_find_items(walk, lists, len(lists), length, wanted.start, wanted.stop))
    return starts


_NO_RULES = np.zeros((_FIELD_NUMBERS, 3), np.int64)


def _walk_over(data: bytes | bytearray, rules: Address, out: Address) -> _Walk:
    start = address_of(np.frombuffer(data, np.uint8))
    stack = allocate(_FRAME_BYTES * MAX_DEPTH)
    walk = _Walk(start, start + len(data), rules, out, stack.address)
    walk.keeps = stack
    return walk


def _check(is_sound: int) -> None:
    if not is_sound:
        raise ValueError("its metadata is damaged")


@inline
def _list_length(at: Address, end: Address) -> tuple[int, Address]:
    if load8(at) >> 4 == 15:
        return read_varint(at + 1, end)
    return load8(at) >> 4, at + 1


@inline
def _pass_scalar(at: Address, end: Address, wire_type: int) -> Address:
    if I16 <= wire_type <= I64:
        return read_varint(at, end)[1]
    if wire_type == BINARY:
        size, at = read_varint(at, end)
        return at + size if 0 <= size <= end - at else end + 1
    size = (wire_type == BYTE) + 8 * (wire_type == DOUBLE) + 16 * (wire_type == UUID)
    return at + size if size else end + 1


@inline
def _open_field(walk: _Walk, at: Address, kind: int, previous: int) -> tuple[int, int, Address]:
    """Stores its value if that is wanted. Returns its number, its kind, and where its value is."""
    wire_type, number, at = load8(at) & 15, previous + (load8(at) >> 4), at + 1
    if number == previous:
        number, at = read_varint(at, walk.end)
        number = unzigzag(number)
    rule = walk.rules + _RULE_BYTES * (_FIELD_NUMBERS * kind + number)
    if not 0 <= number < _FIELD_NUMBERS or load64(rule) != wire_type:
        return number, 0, at
    if load64(rule + 8) != 0:
        value = unzigzag(read_varint(at, walk.end)[0]) if wire_type <= I64 else at - walk.start
        store64(walk.row + 8 * (load64(rule + 8) - 1), value)
    return number, load64(rule + 16), at


@helper
def _pass_struct(walk: _Walk, at: Address, kind: int) -> Address:
    """Returns its end, which is past that of the data at damage."""
    # In a list, `number` is the wire type of its items; in a struct, that of the latest field.
    end, top, items_left, number = walk.end, walk.stack, _IN_STRUCT, 0
    while at < end:
        if items_left > 0:
            wire_type, inner_kind, items_left = number, 0, items_left - 1
        elif items_left == _IN_STRUCT and load8(at) != 0:
            wire_type = load8(at) & 15
            number, inner_kind, at = _open_field(walk, at, kind, number)
            if TRUE <= wire_type <= FALSE:  # It is all in its header.
                continue
        else:
            at, top = at + (items_left == _IN_STRUCT), top - _FRAME_BYTES
            if top < walk.stack:
                return at
            items_left, number, kind = load64(top), load64(top + 8), load64(top + 16)
            continue
        if not (LIST <= wire_type <= SET or wire_type == STRUCT):
            at = _pass_scalar(at, end, wire_type)
            continue
        if at >= end or top == walk.stack + _FRAME_BYTES * MAX_DEPTH:
            break
        store64(top, items_left)
        store64(top + 8, number)
        store64(top + 16, kind)
        top, items_left, number, kind = top + _FRAME_BYTES, _IN_STRUCT, 0, inner_kind
        if wire_type != STRUCT:
            number = max(load8(at) & 15, BYTE)
            items_left, at = _list_length(at, end)
            if items_left < 0:
                break
    return end + 1


@kernel
def _fill_rows(walk: _Walk, starts: Int64s, count: int, row_bytes: int) -> int:
    for index in range(count):
        if starts[index] < 0 or _pass_struct(walk, walk.start + starts[index], 1) > walk.end:
            return 0
        walk.row += row_bytes
    return 1


@kernel
def _fill_row(walk: _Walk) -> int:
    return _pass_struct(walk, walk.start, 1) - walk.start


@kernel
def _follow(
    walk: _Walk, descriptor: int, offset: int, stop: int, most: int, columns: int, gap_column: int
) -> int:
    for index in range(most):
        size = read_file(descriptor, walk.start, _CHAINED_BYTES, offset) if offset < stop else 0
        walk.end = walk.start + max(size, 0)
        length = _pass_struct(walk, walk.start, 1) - walk.start
        gap = load64(walk.row + 8 * gap_column)
        if length > size or not 0 <= gap < 1 << 31:
            return index
        store64(walk.row + 8 * (columns - 1), length)
        offset, walk.row = offset + length + gap, walk.row + 8 * columns
    return most


@kernel
def _find_items(walk: _Walk, lists: Int64s, count: int, length: int, first: int, stop: int) -> int:
    out = walk.row
    for index in range(count):
        if not 0 <= lists[index] < walk.end - walk.start:
            return 0
        stated_length, at = _list_length(walk.start + lists[index], walk.end)
        for item in range(stop):
            if item > 0:
                at = _pass_struct(walk, at, 0)
            if at > walk.end or stated_length != length:
                return 0
            if item >= first:
                store64(out, at - walk.start)
                out += 8
    return 1
