"""A task's result on disk, for the rare time that another task needs its memory."""

import io
import pickle
from typing import Any

import pyarrow as pa
import xxhash

from spill_memory import SpillFile
from spill_rowformat.errors import CorruptDataError


class Parked:
    def __init__(self, result: object, nbytes: int, file: SpillFile) -> None:
        self.nbytes, self._file = nbytes, file
        buffers: list[pickle.PickleBuffer] = []
        pickler = pickle.Pickler(pickled := io.BytesIO(), 5, buffer_callback=buffers.append)
        pickler.dispatch_table = {memoryview: lambda view: (_view, (pa.py_buffer(view),))}
        pickler.dump(result)
        pieces = [pickled.getbuffer(), *(buffer.raw() for buffer in buffers)]
        self._pieces = [(len(piece), xxhash.xxh3_64_intdigest(piece)) for piece in pieces]
        for piece in pieces:
            file.append([piece])

    def fetch(self) -> Any:
        """Once."""
        pieces, offset = [], 0
        for size, checksum in self._pieces:
            pieces.append(piece := bytes(self._file.map(offset, size)) if size else b"")
            if xxhash.xxh3_64_intdigest(piece) != checksum:
                raise CorruptDataError("a spill file is damaged")
            offset += size
        self._file.close()
        return pickle.loads(pieces[0], buffers=pieces[1:])


def _view(buffer: pa.Buffer) -> memoryview:
    return memoryview(buffer).cast("B")
