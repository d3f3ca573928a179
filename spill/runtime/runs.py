"""Batches spilled to a temporary container, to be read back in the same order."""

import array
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator

import pyarrow as pa

from spill.batches.sizing import concat
from spill.blocks.container import BlockEntry, ContainerReader, ContainerWriter
from spill_compression import Compressor
from spill_memory import Reservation, SpillFile
from spill_memory.account import Account
from spill_memory.window import whole_pages
from spill_rowformat.parts import batch_of, schema_at

# Temporary files are read whole, so one checksum can cover a block.
_RANGE_BYTES = 1 << 30
# A window may start and end in mid-page.
_WINDOW_OVERHEAD_BYTES = 2 * whole_pages(1)
_MAX_LAZY_STREAMS = 8


class RunFormat:
    """How one operator spills batches of one schema. It learns across runs which codec pays."""

    def __init__(self, schema: pa.Schema, account: Account, codec: str) -> None:
        self.schema, self._account = schema, account
        # Lazy rows compress unlike their neighbours, and are read without a copy when apart.
        lazy = [i for i, field in enumerate(schema) if pa.types.is_large_binary(field.type)]
        lazy = lazy[-_MAX_LAZY_STREAMS:]
        eager = [index for index in range(len(schema)) if index not in lazy]
        self.streams = [eager] * bool(eager or not lazy) + [[index] for index in lazy]
        self.compressors = [Compressor(codec) for _ in self.streams]
        schemas = [schema_at(schema, stream) for stream in self.streams]
        self.container = ContainerWriter(schemas, _RANGE_BYTES)

    def create(self) -> "Run":
        return Run(self, self._account.create_file())

    def write(self, batches: Iterable[pa.RecordBatch]) -> "Run":
        run = self.create()
        try:
            for batch in batches:
                run.append(batch)
            run.finish()
        except BaseException:
            run.close()
            raise
        return run


class Run:
    def __init__(self, run_format: RunFormat, file: SpillFile) -> None:
        self._format, self._file = run_format, file
        self._container = run_format.container.start(file)
        self.rows = self.nbytes = self.batch_count = self.largest_batch_bytes = 0
        self.read_bytes = 0  # The most memory that one batch takes while it is read back.
        self._batch_ends = array.array("Q")

    def append(self, batch: pa.RecordBatch) -> None:
        if not batch.num_rows:
            return
        parts = [batch.select(stream) for stream in self._format.streams]
        segment = self._format.container.encode(parts, self._format.compressors)
        seconds = self._container.append(segment)
        for compressor in self._format.compressors:
            compressor.record_write(segment.nbytes, seconds)
        copied_bytes = sum(map(self._copied_bytes, self._format.streams, segment.entries))
        window_bytes = segment.nbytes + _WINDOW_OVERHEAD_BYTES
        self.read_bytes = max(self.read_bytes, window_bytes + copied_bytes)
        batch_bytes = sum(entry.body_bytes for entry in segment.entries)
        self.largest_batch_bytes = max(self.largest_batch_bytes, batch_bytes)
        self.nbytes += batch_bytes
        self.rows += batch.num_rows
        self.batch_count += 1
        self._batch_ends.append(self._file.size)

    def finish(self) -> None:
        self._container.finish()
        del self._container

    def batches(self, reservation: Reservation, start: int = 0) -> Iterator[pa.RecordBatch]:
        """The batches point into the file. Copy whatever has to outlive `close`."""
        window = functools.partial(self._file.map, reservation=reservation)
        reader = ContainerReader(window, self._file.size, "a spill file")
        streams = self._format.streams
        places = sorted((index, place) for place, index in enumerate(itertools.chain(*streams)))
        for segment in range(start, self.batch_count):
            if segment + 1 < self.batch_count:  # The system cannot follow hundreds of runs itself.
                end, next_end = self._batch_ends[segment : segment + 2]
                self._file.will_need(end, next_end - end)
            entries = reader.entries(segment)
            copied_bytes = sum(map(self._copied_bytes, streams, entries))
            reservation.grow(copied_bytes)
            try:
                parts = reader.read(segment, validate=False)
                columns = [column for part in parts for column in part.columns]
                batch = batch_of(
                    self._format.schema, [columns[p] for _, p in places], entries[0].rows
                )
                del parts, columns
                yield batch
                del batch
            finally:
                reservation.shrink(copied_bytes)

    def drained(self, reservation: Reservation) -> Generator[pa.RecordBatch, None, None]:
        """Copies of the batches, for one last reading that frees the disk behind it."""
        for index, batch in enumerate(self.batches(reservation)):
            batch = concat([batch])
            self._file.discard_before(self._batch_ends[index])
            yield batch

    def close(self) -> None:
        self._file.close()

    def _copied_bytes(self, stream: list[int], entry: BlockEntry) -> int:
        """Decompressing copies a block, and so may aligning its buffers."""
        is_lazy = len(stream) == 1 and pa.types.is_large_binary(
            self._format.schema.field(stream[0]).type
        )
        return entry.body_bytes * entry.is_compressed + (
            8 * entry.rows if is_lazy else entry.body_bytes
        )
