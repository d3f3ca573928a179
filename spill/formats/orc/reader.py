"""ORC as an input. A group is a stripe, of which pyarrow decodes a column only whole."""

import contextlib
import io
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from spill.batches.sizing import cut, side_by_side
from spill.expressions.pruning import Bounds
from spill.formats.orc.statistics import column_bounds, column_sizes, has_null_key, types_in
from spill.formats.orc.tail import Footer
from spill.formats.reading import Context, Cursor, DataFile, StoredPart, Wanted, converters_of
from spill.formats.windows import StreamCursor, through_disk
from spill.io.files import InputFile, OpenFile
from spill_kernels.raw import POOL
from spill_memory import format_size
from spill_rowformat.plain.converter import running_totals

# A column is in a builder that doubles, and as it is stored.
_COPIES_OF_A_COLUMN = 3
# Each type has a few streams, and each of those a block as it is stored and as it is inflated.
_BLOCKS_PER_TYPE = 4


class OrcFile(DataFile):
    title, has_checksums = "ORC", False

    def __init__(self, file: InputFile) -> None:
        self.file = file
        with file.open() as opened:
            self.tail = Footer(opened)
            with _Source(opened).for_pyarrow() as reader:
                self.schema = reader.schema()
        counts = [len(list(types_in(each))) for each in self.schema.types]
        *self._type_numbers, type_count = itertools.accumulate(counts, initial=1)
        if type_count != self.tail.type_count:
            raise ValueError("its schema is damaged")
        self.group_starts = running_totals(np.array([s.rows for s in self.tail.stripes], np.int64))
        self.held_bytes = sum(200 + len(stripe.statistics) for stripe in self.tail.stripes)

    @property
    def heaviest_group(self) -> tuple[int, int]:
        sizes = [stripe.stored_bytes for stripe in self.tail.stripes]
        group = sizes.index(max(sizes))
        return sum(self.column_sizes(group)), group

    @property
    def decoded_bytes(self) -> int:
        """Going by its heaviest stripe."""
        nbytes, group = self.heaviest_group
        return nbytes * self.file.size // max(self.tail.stripes[group].stored_bytes, 1)

    def column_sizes(self, group: int) -> list[int]:
        return column_sizes(self.tail.stripes[group], self.schema)

    def bounds(self, column: int) -> Bounds | None:
        return column_bounds(
            self.tail.stripes, self._type_numbers[column], self.schema[column].type
        )

    def cursor(self, groups: range, columns: Sequence[Wanted], context: Context) -> Cursor:
        stripe = self.tail.stripes[groups.start]
        for column in columns:
            if has_null_key(stripe, self._type_numbers[column.position], column.field.type):
                raise ValueError(f"a map in column {column.field.name!r} has a null key")
        return _StripeCursor(self, groups.start, columns, context)

    def stored_parts(self) -> Iterator[StoredPart]:
        for group, stripe in enumerate(self.tail.stripes):
            sizes = stripe.stored_bytes, sum(self.column_sizes(group))
            yield StoredPart(group, None, self.tail.codec, *sizes)


class _StripeCursor(StreamCursor):
    """Columns that do not fit together are read in sets, all but the last of them to disk."""

    def __init__(self, file: OrcFile, group: int, columns: Sequence[Wanted], context: Context):
        super().__init__(columns, context)
        self._file, self._group, sizes = file, group, file.column_sizes(group)
        self._sets: list[list[Wanted]] = []
        set_bytes, costs = list[int](), []
        for column in columns:
            nbytes, types = sizes[column.position], len(list(types_in(column.field.type)))
            block_bytes = _BLOCKS_PER_TYPE * file.tail.block_bytes * types
            costs.append(cost := _COPIES_OF_A_COLUMN * nbytes + block_bytes)
            if not set_bytes or set_bytes[-1] + cost > context.pages_bytes:
                self._sets.append([])
                set_bytes.append(0)
            self._sets[-1].append(column)
            set_bytes[-1] += cost
        self.decoded_bytes = sum(sizes[column.position] for column in columns)
        self.working_bytes = max(set_bytes) + (1 + 2 * (len(self._sets) > 1)) * context.batch_bytes
        widest = columns[costs.index(max(costs))]
        self.purpose = (
            f"reading {str(file.file)!r}, whose column {widest.field.name!r} takes "
            f"{format_size(sizes[widest.position])} in one stripe,"
        )

    def _read(self) -> Generator[pa.RecordBatch, None, None]:
        job, (*earlier, last) = self._context.job, self._sets
        with contextlib.ExitStack() as cleanup:
            streams: list[Iterator[pa.RecordBatch]] = []
            for columns in earlier:
                plain = converters_of(columns)
                parts = cut(
                    self._decoded(columns), plain, self._context.batch_bytes // len(earlier)
                )
                spooled = through_disk(self._context, plain.plain, job.checked(parts))
                streams.append(cleanup.enter_context(spooled))
                del parts
            self._context.count(rows=self._file.group_rows(self._group))
            yield from side_by_side([*streams, iter([self._decoded(last)])])

    def _decoded(self, columns: Sequence[Wanted]) -> pa.RecordBatch:
        names = [self._file.schema.field(column.position).name for column in columns]
        with self._context.open(self._file.file) as opened:
            with (source := _Source(opened)).for_pyarrow() as reader:
                batch = reader.read_stripe(self._group, names)
            self._context.count(stored_bytes=source.read_bytes)
        if batch.schema.names != names:
            raise ValueError(f"pyarrow cannot tell its columns {names} from others by their names")
        if len(batch) != self._file.group_rows(self._group):
            raise ValueError("a stripe does not have the rows that its footer says")
        batch.validate(full=True)
        return batch


class _Source(io.RawIOBase):
    """Lets pyarrow read through us, so that a store is asked for just the wanted streams."""

    def __init__(self, file: OpenFile) -> None:
        self._file, self._position, self.read_bytes = file, 0, 0
        self._failure: BaseException | None = None

    @contextlib.contextmanager
    def for_pyarrow(self) -> Iterator[Any]:
        """Our own errors come back from it as text, so they are kept."""
        from pyarrow import _orc  # Few jobs need it. Only this door takes a memory pool.

        try:
            (reader := _orc.ORCReader(POOL)).open(pa.PythonFile(self, "r"), use_memory_map=False)
            yield reader
        except (OSError, pa.ArrowException) as error:
            raise self._failure or error from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        try:
            data = self._file.read(self._position, size)
        except BaseException as failure:
            self._failure = failure
            raise
        self._position, self.read_bytes = self._position + size, self.read_bytes + size
        return data
