"""Very many very small batches, which pyarrow sets up a hundred times faster than we do."""

from collections.abc import Generator, Sequence

import pyarrow as pa

from spill.formats.ipc.layout import Layout
from spill.formats.reading import MANY_PIECES, Context, Wanted
from spill.formats.windows import StreamCursor
from spill.io.files import InputFile, OpenFile
from spill_kernels.raw import POOL

# Until they are joined, batches take several times their size.
_READS_PER_BATCH = 8


def are_tiny(layout: Layout, places: Sequence[int], batch_bytes: int) -> bool:
    """And plain enough for their size in the file to bound that in memory."""
    messages = (layout.messages[place] for place in places)
    most_bytes = batch_bytes // _READS_PER_BATCH // MANY_PIECES
    return (
        len(places) >= MANY_PIECES
        and layout.is_plain
        and all(m.stored_bytes <= most_bytes and not m.decompressed_bytes for m in messages)
    )


class TinyBatchesCursor(StreamCursor):
    def __init__(
        self,
        file: InputFile,
        layout: Layout,
        places: Sequence[int],
        columns: Sequence[Wanted],
        context: Context,
    ) -> None:
        super().__init__(columns, context)
        self._file, self._schema = file, layout.schema
        self._unread = [layout.messages[place] for place in reversed(places)]
        self.decoded_bytes = sum(message.stored_bytes for message in self._unread)
        self.working_bytes, self.purpose = 2 * context.batch_bytes, f"reading {str(file)!r}"

    def _read(self) -> Generator[pa.RecordBatch, None, None]:
        with self._context.open(self._file) as opened:
            while self._unread:
                yield from self._read_some(opened)

    def _read_some(self, opened: OpenFile) -> list[pa.RecordBatch]:
        messages, most_bytes = [self._unread.pop()], self._context.batch_bytes // _READS_PER_BATCH
        start, stop = messages[0].offset, messages[0].offset + messages[0].stored_bytes
        while self._unread and self._unread[-1].offset == stop < start + most_bytes:
            messages.append(self._unread.pop())
            stop += messages[-1].stored_bytes
        stream = pa.py_buffer(
            b"".join([self._schema.serialize(), opened.read(start, stop - start)])
        )
        table = pa.ipc.open_stream(stream, memory_pool=POOL).read_all()
        table = table.select([column.position for column in self._columns])
        table.validate(full=True)
        self._context.count(stored_bytes=stop - start, rows=table.num_rows)
        return list(table.combine_chunks(POOL).to_batches())
