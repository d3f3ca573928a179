"""A task's result on disk, for the rare time that another task needs its memory."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from spill.runtime.tail import Shelf
from spill_memory import SpillFile


class Parked:
    def __init__(self, result: object, nbytes: int, new_file: Callable[[], SpillFile]) -> None:
        self.nbytes, self._shelf = nbytes, Shelf(new_file)
        buffers: list[pickle.PickleBuffer] = []
        pickler = pickle.Pickler(pickled := io.BytesIO(), 5, buffer_callback=buffers.append)
        pickler.dispatch_table = {memoryview: lambda view: (_view, (pa.py_buffer(view),))}
        pickler.dump(result)
        pieces = pickled.getbuffer(), *(buffer.raw() for buffer in buffers)
        self._tickets = list(map(self._shelf.put, pieces))

    def fetch(self) -> Any:
        """Once."""
        pickled, *buffers = map(self._shelf.get, self._tickets)
        self._shelf.close()
        return pickle.loads(pickled, buffers=buffers)


def _view(buffer: pa.Buffer) -> memoryview:
    return memoryview(buffer).cast("B")
