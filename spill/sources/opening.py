"""What `scan` reads: files, a table, or a stream."""

import contextlib
import functools
import io
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NoReturn

import pyarrow as pa

from spill.batches.sizing import compact
from spill.errors import InputError, PlanError
from spill.formats.reading import Context
from spill.formats.registry import TextFileError
from spill.formats.text.options import TextOptions
from spill.formats.text.survey import mixed_formats
from spill.formats.windows import PlainRows
from spill.runtime.tasks import Task
from spill.sources import foreign
from spill.sources.dataset import Dataset
from spill.sources.paths import Listing, find_files
from spill.sources.pipes import file_behind, open_pipe
from spill.sources.request import Read, Request, Source
from spill.sources.texts import TextSource

# By id, since some engines give == another meaning.
_spent_streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def open_source(data: Any, filesystem: Any, union_by_name: bool, text: TextOptions) -> Source:
    paths = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        return _open_files(find_files(paths, filesystem), union_by_name, text)
    if filesystem is not None:
        raise TypeError(f"a filesystem goes with paths, not with {type(data).__name__}")
    if isinstance(data, io.IOBase) or hasattr(data, "readinto"):
        source = open_pipe(data, text)
        source.read_by_others = file_behind(data)
        return source
    if text.given:
        raise PlanError(f"{text.given[0]}= is for text files, not for {type(data).__name__}")
    if isinstance(data, pa.Table):
        return TableSource(data)
    if isinstance(data, pa.RecordBatch):
        return TableSource(pa.Table.from_batches([data]))
    if (datasets := sys.modules.get("pyarrow.dataset")) and isinstance(data, datasets.Dataset):
        if files := foreign.as_files(data):
            return files
        source = StreamSource(data, functools.partial(foreign.as_stream, data), is_reusable=True)
        source.read_by_others = foreign.local_files(data)
        return source
    if hasattr(data, "__arrow_c_stream__"):
        # What knows its length holds its rows, or can make them again.
        return StreamSource(data, functools.partial(_export, data), isinstance(data, Sized))
    if hasattr(data, "__arrow_c_array__"):
        return TableSource(pa.Table.from_batches([pa.record_batch(data)]))
    hint = ": pass its collect_batches()" if hasattr(data, "collect_batches") else ""
    raise TypeError(
        f"scan takes paths, or an Arrow table or stream, not {type(data).__name__}{hint}"
    )


def _open_files(listing: Listing, union_by_name: bool, text: TextOptions) -> Source:
    """The first file decides whether they are text."""
    if not text.given:
        try:
            return Dataset(listing, union_by_name=union_by_name)
        except TextFileError as error:
            if error.file != listing.files[0]:
                raise InputError(mixed_formats(listing.files[0], error.file)) from None
    return TextSource(listing, text, union_by_name)


def _export(data: Any) -> pa.RecordBatchReader:
    """Errors keep their types only if they need not cross Arrow's C interface."""
    if isinstance(data, pa.RecordBatchReader):
        return data
    try:
        return pa.RecordBatchReader.from_stream(data)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"the {type(data).__name__} is not one that Arrow can take, as when a column has a "
            f"type of its library's own: {error}"
        ) from error


class TableSource(Source):
    def __init__(self, table: pa.Table) -> None:
        self._table, self.stored_bytes = table, table.get_total_buffer_size()
        self.schema, self.row_count, self.description = table.schema, table.num_rows, "a table"
        firsts = (column.chunk(0) for column in table.columns if column.num_chunks)
        coded = (each for each in firsts if pa.types.is_dictionary(each.type))
        self.dictionary_bytes = sum(each.dictionary.nbytes for each in coded if each.type.ordered)

    @property
    def decoded_bytes(self) -> int | None:
        return self.stored_bytes

    def reads(self, request: Request, context: Context) -> Iterator[Read]:
        row_bytes = self._table.get_total_buffer_size() // max(self._table.num_rows, 1)
        step = max(4 * context.batch_bytes // max(row_bytes, 1), 1)
        for start in range(0, self._table.num_rows, step):
            count = min(step, self._table.num_rows - start)
            batches = _plain(self._table.slice(start, count).to_batches(), request, context)
            yield Task(batches, 0, count * row_bytes, count, "reading a table")


class StreamSource(Source):
    """Read on the plan's own thread, since its producer may be tied to that."""

    is_parallel = False

    def __init__(
        self, data: Any, export: Callable[[], pa.RecordBatchReader], is_reusable: bool
    ) -> None:
        self._data, self._export, self._is_reusable = data, export, is_reusable
        self._check_unspent()
        reader = export()
        self.schema, self.description = reader.schema, "a stream"
        # An engine may let go of a stream at its next query, so it is asked again for each run.
        self._reader = None if is_reusable else reader

    def reads(self, request: Request, context: Context) -> Iterator[Read]:
        yield Task(_plain(self._batches(), request, context), purpose="reading a stream")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a plan that reads a stream cannot be pickled: scan files or a pyarrow Table"
        )

    def _batches(self) -> Iterator[pa.RecordBatch]:
        if self._is_reusable:
            if (reader := self._export()).schema != self.schema:
                raise InputError("the columns of a stream have changed since it was scanned")
        else:
            reader, self._reader = self._reader, None
            self._check_unspent(is_spent=reader is None)
            with contextlib.suppress(TypeError):
                _spent_streams[id(self._data)] = self._data
        yield from reader

    def _check_unspent(self, is_spent: bool = False) -> None:
        if (
            is_spent
            or getattr(self._data, "_has_ended", None) is True
            or id(self._data) in _spent_streams
        ):
            raise InputError(
                "this stream has been read already: scan a table or a file to reuse it"
            )


def _plain(
    batches: Iterable[pa.RecordBatch], request: Request, context: Context
) -> Iterator[pa.RecordBatch]:
    plain_rows = PlainRows(request.columns, context)
    positions = [column.position for column in request.columns]
    for whole in batches:
        for batch in plain_rows.take(whole.select(positions), range(whole.num_rows)):
            context.count_input(batch.num_rows)
            yield compact(batch)  # Or it would be charged for all that it was cut from.
        batch = whole = None
