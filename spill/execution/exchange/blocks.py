"""A map task's output: raw blocks in a spill file on its worker, until a task asks for them."""

import array
import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from spill.batches.buckets import picks_by_bucket
from spill.batches.gather import Picked
from spill.batches.sizing import held_bytes
from spill.batches.slabs import Sources
from spill.blocks.block import framed, read_block
from spill.blocks.body import write_body
from spill.runtime.job import Job
from spill_compression import Compressor
from spill_kernels import Int64s
from spill_memory import Reservation, SpillFile
from spill_rowformat.errors import CorruptDataError
from spill_rowformat.parts import schema_at
from spill_rowformat.plain import PlainSchema
from spill_rowformat.type_tree import TypeTree

REPLY_BYTES = 2_000_000


class Routed(NamedTuple):
    """A batch, and the bucket of each of its rows."""

    batch: pa.RecordBatch
    buckets: Int64s

    @property
    def nbytes(self) -> int:
        """With a pick for each row."""
        return held_bytes(self.batch) + 2 * self.buckets.nbytes


class _Block(NamedTuple):
    offset: int
    length: int
    body_bytes: int
    checksum: int


class Reply(NamedTuple):
    """Some chunks of rows, each as a block for every stream that was asked for."""

    data: bytes
    blocks: Sequence[Sequence[int]]  # The length, body length and checksum of each.
    next_chunk: int | None

    def batches(self, schemas: Sequence[PlainSchema]) -> list[list[pa.RecordBatch]]:
        data, decoded = memoryview(self.data).cast("B"), []
        for index, (length, body_bytes, checksum) in enumerate(self.blocks):
            block, data = data[:length], data[length:]
            if xxhash.xxh3_64_intdigest(block) != checksum:
                raise CorruptDataError("a block was damaged on a worker's disk, or on its way")
            decoded.append(read_block(block, schemas[index % len(schemas)], body_bytes, False))
        return [decoded[at : at + len(schemas)] for at in range(0, len(decoded), len(schemas))]


class MapOutput:
    def __init__(
        self, file: SpillFile, index_memory: Reservation, tasks: int, streams: int
    ) -> None:
        self.file, self._index_memory, self._streams = file, index_memory, streams
        # For each task, the fields of its blocks, chunk after chunk.
        self._index = [array.array("Q") for _ in range(tasks)]
        self.rows, self.body_bytes = np.zeros((2, tasks), np.int64)
        self.largest_chunk_bytes = 0
        self._index_bytes = sum(map(sys.getsizeof, self._index))

    def add(self, task: int, rows: int, blocks: Sequence[_Block]) -> None:
        """A chunk that has just been written."""
        index = self._index[task]
        self._index_bytes -= sys.getsizeof(index)
        index.extend(itertools.chain.from_iterable(blocks))
        self._index_bytes += sys.getsizeof(index)
        self.rows[task] += rows
        self.body_bytes[task] += (size := sum(block.body_bytes for block in blocks))
        self.largest_chunk_bytes = max(self.largest_chunk_bytes, size)

    def count_index(self) -> None:
        """Not in `add`, which may run to free memory, and so cannot ask for any."""
        if (more_bytes := self._index_bytes - self._index_memory.held_bytes) > 0:
            self._index_memory.grow(more_bytes)

    def read(self, task: int, first: int, streams: Sequence[int], memory: Reservation) -> Reply:
        fields = np.frombuffer(self._index[task], np.uint64)
        chunks, stop, size = fields.reshape(-1, self._streams, len(_Block._fields)), first, 0
        blocks: list[_Block] = []
        pieces = []
        while stop < len(chunks) and size < REPLY_BYTES // 2:
            blocks += (own := [_Block(*chunks[stop, stream].tolist()) for stream in streams])
            stop, size = stop + 1, size + sum(block.body_bytes for block in own)
            pieces.append(self._stored(own, memory))
        data = b"".join(pieces)
        return Reply(data, [block[1:] for block in blocks], stop if stop < len(chunks) else None)

    def close(self) -> None:
        self.file.close()
        self._index_memory.close()

    def _stored(self, blocks: list[_Block], memory: Reservation) -> bytes:
        """Some blocks of one chunk, through a single window."""
        start, last = blocks[0].offset, blocks[-1]
        window = self.file.map(start, last.offset + last.length - start, memory)
        return b"".join([window[block.offset - start :][: block.length] for block in blocks])


class BlockWriter:
    """Holds rows until each task's share makes a fair block, or until memory is wanted."""

    def __init__(
        self,
        job: Job,
        schema: pa.Schema,
        streams: Sequence[Sequence[int]],
        codec: str,
        output: MapOutput,
    ) -> None:
        self._job, self._tree, self._output = job, TypeTree(schema), output
        self._streams = [
            (own, PlainSchema(schema_at(schema, own)), Compressor(codec)) for own in streams
        ]
        self._memory = job.reserve("exchange", 4 * job.batch_bytes, self._write)
        job.reserve("exchange scratch", 3 * self._chunk_bytes)
        self._held: list[Routed] = []

    @property
    def _chunk_bytes(self) -> int:
        return min(self._job.batch_bytes, REPLY_BYTES // 2)

    def add(self, routed: Routed) -> None:
        self._memory.grow(routed.nbytes)
        with self._memory.guard():
            self._held.append(routed)
            if self._memory.held_bytes > 2 * self._chunk_bytes * len(self._output.rows):
                self._write()
        self._output.count_index()

    def finish(self) -> None:
        with self._memory.guard():
            self._write()
        self._output.count_index()

    def _write(self, wanted_bytes: int = 0) -> None:
        held, self._held = self._held, []
        picks, starts = picks_by_bucket([each.buckets for each in held], len(self._output.rows))
        sources = [self._tree.bind(each.batch) for each in held]
        for task in np.flatnonzero(np.diff(starts)).tolist():
            own = picks[starts[task] : starts[task + 1]]
            for batch in self._job.checked(
                Picked(Sources.of(sources), own).batches(self._chunk_bytes)
            ):
                self._append(task, batch)
        self._memory.shrink(sum(each.nbytes for each in held))

    def _append(self, task: int, batch: pa.RecordBatch) -> None:
        output, pieces, blocks = self._output, [], []
        offset = output.file.size
        for columns, schema, compressor in self._streams:
            body = write_body(batch.select(columns), schema)
            pieces += (block := framed(len(columns), *compressor.compress(body)))
            checksum = xxhash.xxh3_64()
            for piece in block:
                checksum.update(piece)
            length = sum(map(len, block))
            blocks.append(_Block(offset, length, sum(map(len, body)), checksum.intdigest()))
            offset += length
        output.file.append(pieces)
        output.add(task, batch.num_rows, blocks)
