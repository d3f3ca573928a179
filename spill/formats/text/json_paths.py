"""The paths of keys in JSON records, and the types that hold all the values seen at them."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from spill.formats.text import json_walk as walking
from spill.formats.text.json_walk import Path, Walk, walk_records
from spill.formats.text.options import NOT_UTF8
from spill.formats.text.records import LineError, Records
from spill.text import shortened
from spill_kernels import address_of
from spill_kernels.raw import allocate
from spill_rowformat.parts import offsets_of
from spill_rowformat.plain import MAX_DEPTH

MAX_PATHS = 1 << 15
INTEGERS = walking.NATURAL | walking.NEGATIVE | walking.UNSIGNED | walking.HUGE
NUMBERS = INTEGERS | walking.FRACTION | walking.NOT_FINITE
_ONE_PER_LINE = (
    "JSON Lines has one object on each line. `jq -c .` makes that of indented JSON, "
    "and `jq -c .[]` of an array"
)
_TOO_MANY_PATHS = f"brings the different keys to more than {MAX_PATHS:,}, which is the most"


class Paths:
    """Those in some records, none of which is empty."""

    def __init__(self, records: Records) -> None:
        self._records, capacity = records, 256
        self._reset(capacity)
        while self._walk(0) == walking.FULL:
            self._reset(capacity := min(8 * capacity, MAX_PATHS))

    def __iter__(self) -> Iterator[tuple[int, Path, str | None]]:
        """Each with its number and its key, or None for items. Parents come first."""
        for number in range(1, self._state.count):
            if (path := self._paths[number]).kinds:
                yield number, path, self._key_of(path)

    def rewritten(self) -> pa.Buffer | None:
        """The records as the paths' modes say, or None if new paths have come to light."""
        known = [number for number, _, _ in self]
        paths = self._paths[: self._state.count]
        growth = 5 if any(path.mode == walking.AS_ENTRIES for path in paths) else 2
        for path in paths:
            path.kinds = path.size = 0
        out = allocate(growth * self._records.joined.size)
        if self._walk(out.address) == walking.FULL:
            raise LineError(int(self._records.lines[self._state.row]), _TOO_MANY_PATHS)
        is_settled = {number for number, _, _ in self} <= set(known)
        return out.slice(0, self._state.out - out.address) if is_settled else None

    def _reset(self, capacity: int) -> None:
        self._paths, self._slots = Path.table(capacity), np.zeros(2 * capacity, np.int64)
        self._state = Walk(slots=address_of(self._slots), capacity=capacity, count=1)

    def _walk(self, out: int) -> int:
        records, state = self._records, self._state
        state.out = out
        ends, text = offsets_of(records.text)[0], records.joined.address
        failure = walk_records(state, self._paths[0], text, ends, len(records))
        # Half the table is left for the paths under entries, which a later walk finds.
        if state.capacity < MAX_PATHS and not out and 2 * state.count > state.capacity:
            return walking.FULL
        if not failure:
            return 0
        record = records.text[state.row].as_py().rstrip()
        problems = {
            walking.FULL: _TOO_MANY_PATHS,
            walking.TOO_DEEP: f"is nested more than {MAX_DEPTH} deep, which is the most",
            walking.NOT_AN_OBJECT: f"is not an object: {_excerpt(record, 0)}. {_ONE_PER_LINE}",
            walking.INVALID: _fault_at(record, state.at - text - int(ends[state.row])),
        }
        raise LineError(int(records.lines[state.row]), problems[failure])

    def _key_of(self, path: Path) -> str | None:
        if path.key_size == walking.ITEM:
            return None
        try:
            key: str = json.loads(ctypes.string_at(path.key, path.key_size).decode())
            key.encode()
        except ValueError as error:
            offset = path.key - self._records.joined.address
            row = np.searchsorted(offsets_of(self._records.text)[0], offset, "right") - 1
            is_undecoded = isinstance(error, UnicodeDecodeError)
            problem = NOT_UTF8 if is_undecoded else "has a key that is not valid JSON"
            raise LineError(int(self._records.lines[row]), problem) from None
        return key


def _excerpt(record: bytes, offset: int) -> str:
    return shortened(repr(record[offset : offset + 200].decode(errors="replace")), 60)


def _fault_at(record: bytes, offset: int) -> str:
    if 0 <= offset < len(record):
        return f"is not valid JSON from byte {offset + 1:,}: {_excerpt(record, offset)}"
    return f"ends before its object does, so the file is cut short or indented. {_ONE_PER_LINE}"


class Shape:
    """All that has been seen at one path."""

    def __init__(self) -> None:
        self.kinds = 0
        self.children: dict[str | None, Shape] = {}
        self._size = 0  # Of a column or of the root: the number of paths under it.

    def add(self, records: Records) -> None:
        """To the root."""
        shapes = {0: self}
        for number, path, key in Paths(records):
            if (parent := shapes.get(path.parent)) is None or parent.kinds & walking.CROWDED:
                continue
            is_new = key not in parent.children
            shape = shapes[number] = parent.children.setdefault(key, Shape())
            shape.kinds |= path.kinds
            column = shapes[path.column]
            column._size += is_new
            self._size += is_new
            if column._size > walking.MAX_PATHS_IN_COLUMN:
                column.kinds |= walking.CROWDED
        if self._size > MAX_PATHS:
            raise LineError(int(records.lines[-1]), _TOO_MANY_PATHS)

    @property
    def fields(self) -> dict[str, pa.DataType]:
        return {key: shape.type for key, shape in self.children.items() if key is not None}

    @property
    def type(self) -> pa.DataType:
        """Values of several kinds are kept as their JSON text."""
        kinds = self.kinds & ~(walking.NULL | walking.INEXACT)
        if not kinds:
            return pa.null()
        if kinds == walking.BOOLEAN:
            return pa.bool_()
        if kinds == walking.LIST:
            return pa.list_(self.children.get(None, Shape()).type)
        if kinds == walking.OBJECT and self.children:
            return pa.struct(self.fields)
        if not kinds & ~(walking.NATURAL | walking.NEGATIVE):
            return pa.int64()
        if not kinds & ~(walking.NATURAL | walking.UNSIGNED):
            return pa.uint64()
        are_floats = kinds & ~INTEGERS and not self.kinds & ~(NUMBERS | walking.NULL)
        return pa.float64() if are_floats else pa.string()
