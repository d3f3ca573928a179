"""Bytes that grow with a job and are needed only at its end, such as a footer."""

from collections.abc import Callable, Iterator

import xxhash

from spill_memory import SpillFile
from spill_rowformat.errors import CorruptDataError


class Tail:
    def __init__(
        self, new_file: Callable[[], SpillFile] | None = None, most_bytes: int = 0
    ) -> None:
        """Whenever it holds more than `most_bytes`, they go to a file, if it can have one."""
        self._new_file, self._most_bytes = new_file, most_bytes
        self._file: SpillFile | None = None
        self._held = bytearray()
        self._written: list[tuple[int, int]] = []  # The size and checksum of each append.

    @property
    def held_bytes(self) -> int:
        return len(self._held)

    def append(self, data: bytes) -> None:
        self._held += data
        if self._new_file and len(self._held) > self._most_bytes:
            self._file = self._file or self._new_file()
            self._file.append([self._held])
            self._written.append((len(self._held), xxhash.xxh3_64_intdigest(self._held)))
            self._held = bytearray()

    def drained(self) -> Iterator[bytes | bytearray]:
        if self._file is not None:
            offset = 0
            for size, checksum in self._written:
                part, offset = bytes(self._file.map(offset, size)), offset + size
                if xxhash.xxh3_64_intdigest(part) != checksum:
                    raise CorruptDataError("a spill file is damaged")
                yield part
            self._file.close()
        yield self._held
