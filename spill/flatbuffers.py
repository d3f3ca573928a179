"""Just enough of FlatBuffers to read the Arrow metadata that pyarrow does not show."""

import struct
from collections.abc import Iterator
from typing import Any

_DAMAGED = "a flatbuffer points to nothing"


class Table:
    """Raises struct.error where the data is damaged."""

    def __init__(self, data: bytes, reference: int = 0) -> None:
        self._data = data
        self._at = reference + self._unpack("<I", reference)
        self._slots = self._at - self._unpack("<i", self._at)
        slots_bytes = self._unpack("<H", self._slots)
        if self._at % 4 or slots_bytes % 2 or self._slots + slots_bytes > len(data):
            raise struct.error(_DAMAGED)

    def position(self, field: int) -> int:
        """0 if the field is absent."""
        slot = 4 + 2 * field
        is_listed = slot < self._unpack("<H", self._slots)
        offset = self._unpack("<H", self._slots + slot) if is_listed else 0
        return self._at + offset if offset else 0

    def number(self, field: int, layout: str) -> int:
        return self._unpack(layout, at) if (at := self.position(field)) else 0

    def table(self, field: int) -> "Table":
        return Table(self._data, self.position(field))

    def tables(self, field: int) -> Iterator["Table"]:
        start, count = self.vector(field)
        return (Table(self._data, start + 4 * index) for index in range(count))

    def structs(self, field: int, layout: str) -> Iterator[tuple[Any, ...]]:
        start, count = self.vector(field)
        return struct.iter_unpack(layout, self._data[start:][: count * struct.calcsize(layout)])

    def text(self, field: int) -> str:
        start, count = self.vector(field)
        return self._data[start : start + count].decode()

    def vector(self, field: int) -> tuple[int, int]:
        """Where its items start, and how many there are."""
        if not (at := self.position(field)):
            return 0, 0
        at += self._unpack("<I", at)
        if (count := self._unpack("<I", at)) > len(self._data) - at:
            raise struct.error(_DAMAGED)
        return at + 4, count

    def _unpack(self, layout: str, at: int) -> int:
        if at < 0 or at % struct.calcsize(layout):
            raise struct.error(_DAMAGED)
        return int(struct.unpack_from(layout, self._data, at)[0])
