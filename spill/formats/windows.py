"""From batches as an input has them to the plain, bounded ones that operators take."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence

import pyarrow as pa

from spill.batches.gather import keep_rows
from spill.batches.row_sets import Rows, as_array, shifted, split
from spill.batches.sizing import cut, side_by_side
from spill.formats.reading import Context, Cursor, Wanted, converters_of, schema_of
from spill_memory import format_size
from spill_rowformat.parts import with_schema
from spill_rowformat.plain import plain_schema


def admit_row(context: Context, names: Sequence[str], sizes: Sequence[int]) -> None:
    """Make room for a row that is larger than a batch, before any copy of it is made."""
    if sum(sizes) > 1.5 * context.job.batch_bytes:
        size, name = max(zip(sizes, names, strict=True))
        purpose = f"a row with {format_size(size)} in column {name!r}"
        context.job.make_room_for_row(sum(sizes), purpose)


@contextlib.contextmanager
def through_disk(
    context: Context, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> Iterator[Iterator[pa.RecordBatch]]:
    """Reads them all at once, so that their reader's memory is free for that of other columns."""
    run = context.job.run_format(schema).write(batches)
    with contextlib.closing(run), contextlib.closing(run.drained()) as drained:
        yield drained


class PlainRows:
    def __init__(self, columns: Sequence[Wanted], context: Context) -> None:
        self.schema = schema_of(columns)
        is_plain = all(column.converter.is_plain and not column.is_lazy for column in columns)
        self._converters = plain_schema(self.schema) if is_plain else converters_of(columns)
        self._context = context

    def take(self, batch: pa.RecordBatch, rows: Rows) -> Iterator[pa.RecordBatch]:
        if not len(rows):
            return
        start = int(rows[0])
        stretch = batch.slice(start, int(rows[-1]) + 1 - start)
        for part in cut(stretch, self._converters, self._context.batch_bytes):
            own, rows = split(rows, start + part.num_rows)
            if len(own):
                yield self._plain(part, shifted(own, -start))
            start += part.num_rows

    def _plain(self, batch: pa.RecordBatch, rows: Rows) -> pa.RecordBatch:
        if batch.num_rows == 1:
            pairs = zip(self._converters.converters, batch.columns, strict=True)
            sizes = [int(converter.plain_sizes(column)[0]) for converter, column in pairs]
            admit_row(self._context, self.schema.names, sizes)
        plain = with_schema(self.schema, self._converters.to_plain(batch))
        if len(rows) < batch.num_rows:
            return keep_rows(self._converters.tree, plain, as_array(rows))
        return plain


class StreamCursor(Cursor):
    """For formats that can only give all their rows, in turn and in their own Arrow types."""

    def __init__(self, columns: Sequence[Wanted], context: Context) -> None:
        self._columns, self._context = columns, context
        self._plain_rows = PlainRows(columns, context)
        self._batches: Generator[pa.RecordBatch, None, None] | None = None
        self._start, self._batch = 0, None

    def _read(self) -> Generator[pa.RecordBatch, None, None]:
        raise NotImplementedError

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        self._batches = self._batches or self._read()
        while len(rows):
            while self._batch is None or rows[0] >= self._start + self._batch.num_rows:
                self._start += 0 if self._batch is None else self._batch.num_rows
                self._batch = None
                self._batch = next(self._batches)
            inside, rows = split(rows, self._start + self._batch.num_rows)
            yield from self._plain_rows.take(self._batch, shifted(inside, -self._start))

    def close(self) -> None:
        self._batch = None
        if self._batches is not None:
            self._batches.close()


class CursorsBeside(Cursor):
    """Several that each read some of the columns."""

    @classmethod
    def of(cls, cursors: Sequence[tuple[Cursor, Sequence[Wanted]]]) -> Cursor:
        return cls(cursors) if len(cursors) > 1 else cursors[0][0]

    def __init__(self, cursors: Sequence[tuple[Cursor, Sequence[Wanted]]]) -> None:
        self._cursors = [cursor for cursor, _ in cursors]
        positions = [column.position for _, columns in cursors for column in columns]
        self._places = sorted(range(len(positions)), key=positions.__getitem__)
        self.weigh_like(*self._cursors)

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        for batch in side_by_side([cursor.take(rows) for cursor in self._cursors]):
            yield batch.select(self._places)
            del batch

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:
            for cursor in self._cursors:
                cleanup.callback(cursor.close)
