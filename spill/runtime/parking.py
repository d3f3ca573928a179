"""A task's result on disk, for the rare time that another task needs its memory."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from spill.runtime.tail import Tail
from spill_memory import SpillFile


class Parked:
    def __init__(self, result: object, nbytes: int, new_file: Callable[[], SpillFile]) -> None:
        self.nbytes, self._pieces = nbytes, Tail(new_file)
        buffers: list[pickle.PickleBuffer] = []
        pickler = pickle.Pickler(pickled := io.BytesIO(), 5, buffer_callback=buffers.append)
        pickler.dispatch_table = {memoryview: lambda view: (_view, (pa.py_buffer(view),))}
        pickler.dump(result)
        for piece in (pickled.getbuffer(), *(buffer.raw() for buffer in buffers)):
            self._pieces.write(piece)

    def fetch(self) -> Any:
        """Once."""
        pickled, *buffers, _ = self._pieces.drained()
        return pickle.loads(pickled, buffers=buffers)


def _view(buffer: pa.Buffer) -> memoryview:
    return memoryview(buffer).cast("B")
