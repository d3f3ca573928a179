"""Arrow IPC files and streams. A batch of any size is read some rows at a time."""

import bisect
import collections
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.row_sets import Rows, shifted, split
from spill.formats.ipc.arrays import ArrayReader
from spill.formats.ipc.body import Body, StoredArray
from spill.formats.ipc.layout import Layout, Message
from spill.formats.ipc.locating import IpcLocator, can_locate
from spill.formats.ipc.tiny import TinyBatchesCursor, are_tiny
from spill.formats.reading import Context, Cursor, DataFile, Locator, StoredPart, Wanted
from spill.formats.spans import Spans
from spill.formats.steps import SLACK, Spend, Steps
from spill.formats.windows import PlainRows
from spill.io.files import InputFile, OpenFile
from spill_kernels.raw import POOL
from spill_memory import format_size
from spill_rowformat.parts import batch_of
from spill_rowformat.plain.converter import running_totals

_GROUP_BYTES = 16_000_000
_MESSAGE_BYTES = 300
_SAMPLED_ROWS = 1000


class IpcFile(DataFile):
    """A group is some consecutive batches."""

    has_checksums = False

    def __init__(self, file: InputFile, is_stream: bool) -> None:
        self.file = file
        self.title = "Arrow IPC stream" if is_stream else "Arrow IPC file"
        with file.open() as opened:
            self.layout = Layout(opened, is_stream)
        self.schema, messages = self.layout.schema, self.layout.messages
        self.held_bytes = _MESSAGE_BYTES * len(messages)
        self._batches = [i for i, message in enumerate(messages) if message.dictionary_id is None]
        self._dictionaries = collections.defaultdict(list)
        for place, message in enumerate(messages):
            if message.dictionary_id is not None:
                self._dictionaries[message.dictionary_id].append(place)
        # In a file, any dictionary may come before those that its own entries use.
        self._is_in_order = is_stream
        self._first_batches = [0, *self._group_ends()]
        rows = np.array([messages[place].rows for place in self._batches], np.int64)
        self.group_starts = running_totals(rows)[self._first_batches]

    @property
    def heaviest_group(self) -> tuple[int, int]:
        sizes = [self.layout.messages[place].decompressed_bytes for place in self._batches]
        return max(sizes), bisect.bisect(self._first_batches, sizes.index(max(sizes))) - 1

    def cursor(self, groups: range, columns: Sequence[Wanted], context: Context) -> Cursor:
        places = self.batches_of(groups.start)
        if are_tiny(self.layout, places, context.batch_bytes):
            return TinyBatchesCursor(self.file, self.layout, places, columns, context)
        return _IpcCursor(self, places, columns, context)

    def addressed_bytes(self, group: int, column: Wanted) -> int:
        """Going by the first rows of its first batch."""
        messages = [self.layout.messages[place] for place in self.batches_of(group)]
        if not (can_locate(self.layout, messages, column) and messages[0].rows):
            return 0
        rows = np.arange(min(messages[0].rows, _SAMPLED_ROWS))
        with self.file.open() as opened:
            _, sizes = IpcLocator(self.layout, messages, column.position).locate(opened, rows)
        return int(sizes.mean() * self.group_rows(group))

    def locator(self, group: int, column: Wanted, context: Context) -> Locator | None:
        places = self.batches_of(group)
        messages = [self.layout.messages[place] for place in places]
        if are_tiny(self.layout, places, context.batch_bytes):
            return None
        is_possible = can_locate(self.layout, messages, column)
        return IpcLocator(self.layout, messages, column.position) if is_possible else None

    @property
    def decoded_bytes(self) -> int:
        return sum(message.decoded_bytes for message in self.layout.messages)

    def stored_parts(self) -> Iterator[StoredPart]:
        for group in range(len(self.group_starts) - 1):
            for batch in (self.layout.messages[place] for place in self.batches_of(group)):
                codec = "compressed" if batch.decompressed_bytes else "none"
                yield StoredPart(group, None, codec, batch.stored_bytes, batch.decoded_bytes)

    def batches_of(self, group: int) -> list[int]:
        """As places among the messages."""
        return self._batches[self._first_batches[group] : self._first_batches[group + 1]]

    def dictionary_parts(self, dictionary_id: int, user: int) -> list[int]:
        """The messages whose entries it has for the message at this place."""
        places = self._dictionaries.get(dictionary_id, [])
        first = stop = bisect.bisect(places, user) if self._is_in_order else len(places)
        while (first := first - 1) >= 0:
            if not self.layout.messages[places[first]].is_delta:
                return places[first:stop]
        return []

    @functools.cached_property
    def dictionary_bytes(self) -> int:
        """The most that its dictionaries take at once. Adding to one copies it."""
        total = 0
        for places in self._dictionaries.values():
            size = largest = 0
            for message in map(self.layout.messages.__getitem__, places):
                size = size * message.is_delta + message.decoded_bytes
                largest = max(largest, size * (1 + message.is_delta) + _held_bytes(message))
            total += largest
        return total

    def _group_ends(self) -> Iterator[int]:
        size, least_bytes = 0, max(_GROUP_BYTES, 4 * self.dictionary_bytes)
        for stop, place in enumerate(self._batches, 1):
            size += self.layout.messages[place].decoded_bytes
            if size >= least_bytes or stop == len(self._batches):
                yield stop
                size = 0


class _IpcCursor(Cursor):
    def __init__(
        self, file: IpcFile, places: list[int], columns: Sequence[Wanted], context: Context
    ) -> None:
        self._file, self._places, self._columns, self._context = file, places, columns, context
        self._messages = messages = [file.layout.messages[place] for place in places]
        self._starts = list(itertools.accumulate((each.rows for each in messages), initial=0))
        self._plain_rows = PlainRows(columns, context)
        self._schema = pa.schema([column.field for column in columns])
        self._opened: OpenFile | None = None
        self._body: tuple[int, Body] | None = None
        self._dictionaries: dict[int, tuple[list[int], pa.Array]] = {}

        held_bytes = max(map(_held_bytes, messages))
        self.decoded_bytes = sum(message.decoded_bytes for message in messages)
        self.working_bytes = file.dictionary_bytes + held_bytes + context.batch_bytes
        self.working_bytes += min(SLACK * context.batch_bytes, self.decoded_bytes)
        self.purpose = f"reading {str(file.file)!r}"
        if held_bytes:
            self.purpose += f", which has a compressed batch of {format_size(held_bytes)},"

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        while len(rows):
            index = bisect.bisect(self._starts, rows[0]) - 1
            inside, _ = split(rows, self._starts[index + 1])
            batch = self._read_first(index, shifted(inside, -self._starts[index]))
            rows = rows[batch.num_rows :]
            yield from self._plain_rows.take(batch, range(batch.num_rows))
            del batch

    def close(self) -> None:
        self._body = None
        self._dictionaries.clear()
        if self._opened is not None:
            self._opened.close()

    def _read_first(self, index: int, rows: Rows) -> pa.RecordBatch:
        """As many of these rows of a batch as make about one of ours."""
        message, layout = self._messages[index], self._file.layout
        if self._body is None or self._body[0] != index:
            self._body = None
            self._body = index, Body(self._open(), message, layout.schema.types, layout.ids)
            self._steps = Steps(self._context, message.rows, message.decoded_bytes)
        body, bytes_before = self._body[1], self._body[1].bytes_read
        batch = self._steps.first(rows, functools.partial(self._read, body, self._places[index]))
        self._context.count(stored_bytes=body.bytes_read - bytes_before, rows=len(batch))
        return batch

    def _read(self, body: Body, place: int, rows: Rows) -> pa.RecordBatch:
        spans, arrays = Spans.of_rows(rows), []
        for column in self._columns:
            spend = functools.partial(self._steps.spend, column.field.name)
            arrays.append(
                self._reader(body, place, spend).read(body.columns[column.position], spans)
            )
        return batch_of(self._schema, arrays, len(rows))

    def _reader(self, body: Body, place: int, spend: Spend) -> ArrayReader:
        dictionary_of = functools.partial(self._dictionary, user=place)
        return ArrayReader(body, self._file.layout.is_big_endian, dictionary_of, spend)

    def _dictionary(self, stored: StoredArray, user: int) -> pa.Array:
        key, value_type = stored.ids.dictionary, stored.type.value_type
        parts = self._file.dictionary_parts(key, user)
        known, entries = self._dictionaries.pop(key, ([], None))
        if known != parts[: len(known)] or entries is None or entries.type != value_type:
            known, entries = [], pa.nulls(0, value_type)
        pieces = [entries] if known or not parts else []
        for place in parts[len(known) :]:
            body = Body(self._open(), self._file.layout.messages[place], [value_type], [stored.ids])
            everything = Spans.of_rows(range(body.columns[0].length))
            pieces.append(
                self._reader(body, place, lambda _: None).read(body.columns[0], everything)
            )
        entries = pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces, POOL)
        self._dictionaries[key] = parts, entries
        return entries

    def _open(self) -> OpenFile:
        self._opened = self._opened or self._context.open(self._file.file)
        return self._opened


def _held_bytes(message: Message) -> int:
    return message.decompressed_bytes and message.stored_bytes + message.decompressed_bytes
