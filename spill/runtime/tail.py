"""Bytes that grow with a job and are needed only later, such as a footer."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import xxhash

from spill.errors import DamagedSpillFileError
from spill_memory import SpillFile


class _Written(NamedTuple):
    offset: int
    size: int
    checksum: int


Ticket: TypeAlias = bytes | _Written


class Shelf:
    def __init__(
        self, new_file: Callable[[], SpillFile] | None = None, most_bytes: int = 0
    ) -> None:
        """What it is given beyond `most_bytes` goes to a file, if it can have one."""
        self._new_file, self.most_bytes = new_file, most_bytes
        self._file: SpillFile | None = None
        self.held_bytes = 0

    def put(self, data: bytes | memoryview) -> Ticket:
        if not (self._new_file and data) or self.held_bytes + len(data) <= self.most_bytes:
            self.held_bytes += len(data)
            return bytes(data)
        self._file = file = self._file or self._new_file()
        ticket = _Written(file.size, len(data), xxhash.xxh3_64_intdigest(data))
        file.append([data])
        return ticket

    def get(self, ticket: Ticket) -> bytes:
        if isinstance(ticket, bytes):
            return ticket
        assert self._file
        data = bytes(self._file.map(ticket.offset, ticket.size))
        if xxhash.xxh3_64_intdigest(data) != ticket.checksum:
            raise DamagedSpillFileError
        return data

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class Tail:
    """Bytes that come back in order, in parts that each have whole appends."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self._latest = shelf, bytearray()
        self._tickets: list[Ticket] = []

    @property
    def held_bytes(self) -> int:
        return len(self._latest) + self._shelf.held_bytes

    def append(self, data: bytes) -> None:
        self._latest += data
        if len(self._latest) > self._shelf.most_bytes:
            self._tickets.append(self._shelf.put(bytes(self._latest)))
            self._latest = bytearray()

    def drained(self) -> Iterator[bytes]:
        yield from map(self._shelf.get, self._tickets)
        self._shelf.close()
        yield bytes(self._latest)
