"""Slabs in a temporary file. Their index stays in memory, so any stretch of them can be read."""

import array
import bisect
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.gather import slab_of
from spill.batches.slabs import Slabs, Sources, bind_slabs, format_of
from spill.blocks.checksums import hash_state, xxh3
from spill.errors import DamagedSpillFileError
from spill_compression import Compressor
from spill_compression.codecs import NONE, Codec, DecompressionError
from spill_kernels import Address, Int64s, address_of, kernel
from spill_kernels.raw import moved
from spill_memory import SpillFile
from spill_rowformat.type_tree import TypeTree

# Compressing a huge row would take another copy of it.
_MAX_COMPRESSED_BYTES = 8_000_000
_SLABS_PER_HEADER = 8
_OBJECT_BYTES, _APPEND_BYTES, _SLAB_BYTES = 1600, 40, 32


class RunFormat:
    """How one operator spills batches of one schema. It learns across runs which codec pays."""

    def __init__(self, schema: pa.Schema, new_file: Callable[[], SpillFile], codec: str) -> None:
        self.tree, self.compressor, self.new_file = TypeTree(schema), Compressor(codec), new_file
        self.least_slab_bytes = _SLABS_PER_HEADER * format_of(self.tree).header.size

    def write(self, batches: Iterable[pa.RecordBatch]) -> "Run":
        """A slab for each batch."""
        run = Run(self)
        for batch in batches:
            run.append(slab_of(self.tree, batch))
            del batch
        return run

    def load(self, stretches: Sequence[tuple["Run", int, int]]) -> Sources:
        """Some slabs of each run. They take their size in memory, for as long as this lives."""
        for run, start, stop in stretches:  # The system cannot follow hundreds of runs itself.
            run.will_need(start, stop)
        found = [part for run, start, stop in stretches for part in run.parts(start, stop)]
        addresses = np.concatenate([addresses for addresses, _ in found])
        sizes, checksums = (
            np.frombuffer(b"".join(getattr(run, name)[a:b] for run, a, b in stretches), np.int64)
            for name in ("sizes", "checksums")
        )
        if not np.array_equal(_checksums(addresses, sizes.copy()), checksums):
            raise DamagedSpillFileError
        return bind_slabs(self.tree, addresses, found)


class Run:
    """Threads may append and read at once."""

    def __init__(self, run_format: RunFormat) -> None:
        self._format, self._file, self._lock = run_format, run_format.new_file(), threading.Lock()
        self.sizes, self.rows, self.checksums = (array.array("q") for _ in range(3))
        """Of each slab."""
        self.nbytes = 0
        self._offsets = array.array("q", [0])
        # Of each append, which is one extent of the file.
        self._firsts = array.array("q")
        self._codecs: list[Codec] = []

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def index_bytes(self) -> int:
        return _OBJECT_BYTES + _APPEND_BYTES * len(self._firsts) + _SLAB_BYTES * len(self)

    def append(self, slabs: Slabs) -> int:
        """Returns the number of the first."""
        sizes, data = np.diff(slabs.ends, prepend=0), memoryview(slabs.buffer).cast("B")
        checksums = _checksums(slabs.buffer.address + slabs.ends - sizes, sizes)
        compressor, pieces, ends = self._format.compressor, [data], slabs.ends
        codec = compressor.choose(pieces) if len(data) <= _MAX_COMPRESSED_BYTES else NONE
        if codec is not NONE:
            cuts = itertools.pairwise([0, *ends.tolist()])
            frames = [codec.compress([data[start:stop]]) for start, stop in cuts]
            pieces = [*itertools.chain(*frames)]
            ends = np.cumsum([sum(map(len, f)) for f in frames])
            if ends[-1] >= len(data):
                codec, pieces, ends = NONE, [data], slabs.ends
        with self._lock:
            started, first = time.perf_counter(), len(self)
            self._file.append(pieces)
            compressor.record_write(int(ends[-1]), time.perf_counter() - started)
            self._offsets.frombytes((self._offsets[-1] + ends).tobytes())
            self._codecs.append(codec)
            self.nbytes += len(data)
            self._firsts.append(first)
            self.rows.frombytes(slabs.rows.tobytes())
            self.checksums.frombytes(checksums.tobytes())
            self.sizes.frombytes(sizes.tobytes())
        return first

    def will_need(self, start: int, stop: int) -> None:
        for first, last, _ in self._extents(start, stop):
            self._file.will_need(self._offsets[first], self._offsets[last] - self._offsets[first])

    def parts(self, start: int, stop: int) -> Iterator[tuple[Int64s, object]]:
        """The addresses of these slabs, unchecked, with what keeps them valid."""
        for first, last, codec in self._extents(start, stop):
            offsets = np.frombuffer(self._offsets[first : last + 1], np.int64)
            window = self._file.map(int(offsets[0]), int(offsets[-1] - offsets[0]))
            if codec is NONE:
                yield offsets[:-1] + (pa.py_buffer(window).address - offsets[0]), window
            else:
                cuts = itertools.pairwise((offsets - offsets[0]).tolist())
                frames = (window[at:end] for at, end in cuts)
                sizes = self.sizes[first:last]
                slabs = [_inflated(codec, *each) for each in zip(frames, sizes, strict=True)]
                yield np.array([slab.address for slab in slabs]), slabs

    def batch(self, number: int) -> pa.RecordBatch:
        """A copy of one slab. Making it takes twice the slab's size."""
        ((addresses, owner),), size = self.parts(number, number + 1), self.sizes[number]
        slab = moved(pa.foreign_buffer(int(addresses[0]), size, owner), size, size)
        if _checksums(np.array([slab.address]), np.array([size]))[0] != self.checksums[number]:
            raise DamagedSpillFileError
        return format_of(self._format.tree).batch(slab)

    def drained(self) -> Generator[pa.RecordBatch, None, None]:
        """Each slab as a batch, for one last reading that frees the disk behind it."""
        try:
            for number in range(len(self)):
                self.will_need(number + 1, min(number + 2, len(self)))
                batches = [self.batch(number)]
                self.discard_before(number + 1)
                yield batches.pop()
        finally:
            self.close()

    def discard_before(self, slab: int) -> None:
        self._file.discard_before(self._offsets[slab])

    def close(self) -> None:
        self._file.close()

    def _extents(self, start: int, stop: int) -> Iterator[tuple[int, int, Codec]]:
        index = bisect.bisect_right(self._firsts, start)
        while start < stop:
            end = min(self._firsts[index], stop) if index < len(self._firsts) else stop
            yield start, end, self._codecs[index - 1]
            start, index = end, index + 1


def _inflated(codec: Codec, frame: memoryview, size: int) -> pa.Buffer:
    try:
        if codec.stated_size(frame) == size:
            return pa.py_buffer(codec.decompress(frame))
    except DecompressionError:
        pass
    raise DamagedSpillFileError


def _checksums(addresses: Int64s, sizes: Int64s) -> Int64s:
    found, state = np.empty_like(sizes), hash_state()
    _hash_slabs(address_of(state), addresses, sizes, len(sizes), found)
    return found


@kernel
def _hash_slabs(state: Address, addresses: Int64s, sizes: Int64s, count: int, out: Int64s) -> None:
    for index in range(count):
        out[index] = xxh3(state, addresses[index], sizes[index])
