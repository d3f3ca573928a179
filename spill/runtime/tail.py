"""Bytes that grow with a job and are needed only at its end, such as a footer."""

from collections.abc import Callable, Iterator

import xxhash

from spill.errors import DamagedSpillFileError
from spill_memory import SpillFile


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
            self.write(self._held)
            self._held = bytearray()

    def write(self, data: bytearray | memoryview) -> None:
        """Straight to the file. It comes back as one part."""
        assert self._new_file
        self._file = self._file or self._new_file()
        self._file.append([data])
        self._written.append((len(data), xxhash.xxh3_64_intdigest(data)))

    def drained(self) -> Iterator[bytes | bytearray]:
        if self._file is not None:
            offset = 0
            for size, checksum in self._written:
                part, offset = bytes(self._file.map(offset, size)) if size else b"", offset + size
                if xxhash.xxh3_64_intdigest(part) != checksum:
                    raise DamagedSpillFileError
                yield part
            self._file.close()
        yield self._held
