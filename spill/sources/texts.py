"""CSV or JSON Lines files as one table. Each is cut in turn, and any thread parses the pieces."""

import copy
import itertools
import logging
import re
import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.batches.sizing import compact, least_row_bytes
from spill.errors import InputError, PlanError
from spill.formats.reading import Context
from spill.formats.registry import format_of
from spill.formats.text import long_json
from spill.formats.text.csv_reader import read_columns
from spill.formats.text.json_reader import JsonReader
from spill.formats.text.options import CSV, TextOptions, option
from spill.formats.text.records import Records, cut_records
from spill.formats.text.streams import Origin, Pipe, open_text
from spill.formats.text.survey import Survey, TextFile
from spill.formats.windows import PlainRows
from spill.io.files import InputFile, reading
from spill.runtime.tasks import Task
from spill.sources.long_lines import PARSED_COPIES, LongLines
from spill.sources.partitions import key_in_some_files, partition_columns
from spill.sources.paths import Listing
from spill.sources.request import Request, Source
from spill.sources.unify import UNION_ADVICE
from spill.text import no_such_column
from spill_rowformat.parts import batch_of, child_fields, storage_of

logger = logging.getLogger("spill")

_MAX_CHUNK_BYTES = long_json.ARROWS_LONGEST_LINE_BYTES - 1
_PARSED_VALUE_BYTES = 32
_CHUNK_GROWTH = PARSED_COPIES + _PARSED_VALUE_BYTES // 3
_TOTALS = re.compile(rb'\W*(grand |sub)?(totals?|sum)"?:?\s*[,;\t|]', re.IGNORECASE)


class TextSource(Source):
    def __init__(self, given: Listing | Pipe, options: TextOptions, union_by_name: bool) -> None:
        self.options, self.is_parallel = options, isinstance(given, Listing)
        origins: Sequence[Origin] = given.files if isinstance(given, Listing) else [given]
        survey = Survey(origins, options, format_of)
        self.files = survey.files
        self.spellings = survey.spellings
        self._conflicts = survey.conflicts
        self.is_csv = survey.format == CSV
        partitions = given.partitions if isinstance(given, Listing) else []
        self.constants = {
            key: _folder_values(key, values, options.schema.get(key, values.type))
            for key, values in partition_columns(partitions).items()
            if key not in survey.types  # A file's own column beats a folder's key.
        }
        given_types = {n: each for n, each in options.schema.items() if n not in self.constants}
        if options.is_shared and survey.types:
            given_types = {n: each for n, each in given_types.items() if n in survey.types}
        if self.is_csv and survey.types and not union_by_name:
            for name in sorted(given_types.keys() - survey.types.keys()):
                raise PlanError(f"in the schema, {no_such_column(list(survey.types), name)}")
        self.stored_schema = pa.schema(survey.types | given_types)
        if not self.stored_schema.names:
            raise InputError(f"{str(origins[0])!r} is empty, or at least has no columns")
        self._note_lacking_columns(partitions, union_by_name)
        keys = (pa.field(key, values.type) for key, values in self.constants.items())
        self.schema = pa.schema([*self.stored_schema, *keys])
        name = given.files[0].path.name if isinstance(given, Listing) else str(given)
        self.description = repr(name) + (f" and {len(origins) - 1} more" * (len(origins) > 1))
        if isinstance(given, Listing):
            self.listing, self.stored_bytes = given, sum(file.size for file in given.files)

    def _note_lacking_columns(
        self, partitions: Sequence[dict[str, str | None]], union_by_name: bool
    ) -> None:
        for file, partition in zip(self.files, partitions, strict=False):
            lacking = self.spellings.keys() - file.places.keys() if file.places else set()
            for name in lacking & partition.keys():
                self._conflicts[name] = key_in_some_files(name)
            for name in (
                () if union_by_name else lacking | (self.constants.keys() - partition.keys())
            ):
                message = f"{str(file.origin)!r} lacks the column {name!r}, which other files have"
                self._conflicts.setdefault(name, f"{message}: {UNION_ADVICE}")

    @property
    def decoded_bytes(self) -> int | None:
        return sum(file.text_bytes for file in self.files) if self.is_parallel else None

    def check_readable(self, columns: Sequence[int]) -> None:
        for name in map(self.schema.names.__getitem__, columns):
            if name in self._conflicts:
                raise InputError(self._conflicts[name])

    def divided(self, count: int) -> list[Self]:
        """Into at most this many runs of whole files, of about equal size."""
        sizes = np.array([file.text_bytes + 1 for file in self.files])
        shares = (np.cumsum(sizes) - sizes // 2) * count // (sizes.sum() + 1)
        edges = [0, *(np.flatnonzero(np.diff(shares)) + 1).tolist(), len(sizes)]
        return [self._part(slice(start, stop)) for start, stop in itertools.pairwise(edges)]

    def _part(self, files: slice) -> Self:
        part = copy.copy(self)
        part.files = self.files[files]
        part.constants = {key: values[files] for key, values in self.constants.items()}
        part.stored_bytes = (self.stored_bytes or 0) * len(part.files) // len(self.files)
        return part

    def __getstate__(self) -> dict[str, Any]:
        if not self.is_parallel:
            raise TypeError("a plan that reads a pipe cannot be pickled: scan files")
        return vars(self)


class TextReading:
    """One run over a source, in two steps: `cuts`, and then `parse` for each of their results."""

    def __init__(self, source: TextSource, request: Request, context: Context) -> None:
        self._source, self._columns, self._context = source, request.columns, context
        stored, options = source.stored_schema, source.options
        self._read = [each.field.name for each in self._columns if each.position < len(stored)]
        self._json = None
        if not source.is_csv and self._read:
            self._json = JsonReader(stored, self._read, options.schema, options.day_first)
        self._chunk_bytes = min(context.batch_bytes // 2, _MAX_CHUNK_BYTES)
        self.parsing_bytes = _CHUNK_GROWTH * self._chunk_bytes
        # A key that a record leaves out takes as much room as one that it has.
        row_bytes = _PARSED_VALUE_BYTES * _count_leaves(stored) * (not source.is_csv)
        row_bytes += least_row_bytes(pa.struct(request.schema)) + _PARSED_VALUE_BYTES
        self._most_rows = max(self.parsing_bytes // 2 // row_bytes, 1)
        self._item_bytes = _PARSED_VALUE_BYTES * _widest_item(stored)
        self._has_told_of_empty_rows = False

    def cuts(self) -> Iterator[Task[Records]]:
        for number, file in enumerate(self._source.files):
            if isinstance(file.origin, InputFile):
                self._context.job.depend_on(file.origin.check_unchanged)
            working_bytes = file.stream_bytes + 4 * self._chunk_bytes
            purpose = f"reading {str(file.origin)!r}"
            yield Task(self._cut(number, file), working_bytes, file.text_bytes, purpose=purpose)

    def _cut(self, number: int, file: TextFile) -> Generator[Records, None, None]:
        options, job, counted_bytes = self._source.options, self._context.job, 0
        last = None
        with reading(file.origin), open_text(file.origin, options.encoding) as text:
            long_lines = LongLines(job, text, str(file.origin))
            chunks = cut_records(
                text, file.marks, self._chunk_bytes, self._most_rows, long_lines.make_room
            )
            for chunk in job.checked(chunks):
                self._context.count(stored_bytes=text.stored_bytes - counted_bytes)
                counted_bytes = text.stored_bytes
                records = chunk.from_line(file.first_line)
                if len(full := records.without_empty_rows()):
                    last = int(full.lines[-1]), full[-1:].joined[:64].to_pybytes()
                if not options.keep_empty_rows:
                    self._tell_of_empty_rows(file, records)
                    records = full
                long_lines.hand_on(records)
                if len(records):
                    yield replace(records, file=number)
                del chunk, records, full
        if file.dialect and last and _TOTALS.match(last[1]):
            warnings.warn(
                f"line {last[0]:,} of {str(file.origin)!r} looks like a row of totals, "
                "and is read like any other",
                stacklevel=1,
            )

    def _tell_of_empty_rows(self, file: TextFile, records: Records) -> None:
        if file.dialect and records.text.null_count and not self._has_told_of_empty_rows:
            self._has_told_of_empty_rows = True
            line = int(records.lines[pc.index(records.text.is_null(), True).as_py()])
            advice = f"{option('keep_empty_rows', True)} reads them as nulls"
            logger.info(
                "skipping empty rows, such as line %d of %r: %s", line, str(file.origin), advice
            )

    def parse(self, records: Records) -> Iterator[pa.RecordBatch]:
        file = self._source.files[records.file]
        if (needed_bytes := self._needed_bytes(records)) > self.parsing_bytes:
            if len(records) > 1:
                yield from self.parse(records[: len(records) // 2])
                yield from self.parse(records[len(records) // 2 :])
                return
            purpose = f"line {int(records.lines[0]):,} of {str(file.origin)!r}"
            self._context.job.make_room_for_row(records.nbytes, purpose, needed_bytes)
        with reading(file.origin):
            batch = self._batch(records, file)
        self._context.count(rows=len(records))
        for plain in PlainRows(self._columns, self._context).take(batch, range(len(records))):
            self._context.count_input(plain.num_rows)
            yield compact(plain)

    def _needed_bytes(self, records: Records) -> int:
        """Only a long line, or a list of wide and sparse objects, needs more than was planned."""
        text = np.frombuffer(records.joined, np.uint8)
        needed_bytes = 0
        if len(text) > self._chunk_bytes + 1:
            value_count = int(np.count_nonzero(text == ord(","))) if self._json else 0
            needed_bytes = PARSED_COPIES * len(text) + _PARSED_VALUE_BYTES * value_count
            if self._json and len(text) > long_json.ARROWS_LONGEST_LINE_BYTES:
                needed_bytes = long_json.PYTHON_COPIES * len(text)
                needed_bytes += long_json.PYTHON_VALUE_BYTES * value_count
        if self._item_bytes > _PARSED_VALUE_BYTES:
            items = int(np.count_nonzero(text == ord("{")))
            items += pc.sum(pc.count_substring(records.text, "null"), min_count=0).as_py()
            needed_bytes += items * self._item_bytes // 2
        return needed_bytes

    def _batch(self, records: Records, file: TextFile) -> pa.RecordBatch:
        source, full = self._source, records.without_empty_rows()
        names, columns = self._read, self._json.columns(full) if self._json else []
        if file.dialect:
            names = [name for name in self._read if name in file.places]
            wanted = [(name, file.places[name]) for name in names]
            columns = read_columns(full, file.dialect, wanted, source.spellings)
        if len(full) < len(records):
            is_empty = records.text.is_null().to_numpy(zero_copy_only=False)
            rows = pa.array(np.cumsum(~is_empty) - 1, mask=is_empty)
            columns = [column.take(rows) for column in columns]
        found = dict(zip(names, columns, strict=True))
        for field in (schema := pa.schema([each.field for each in self._columns])):
            if field.name in source.constants:
                found[field.name] = pa.repeat(
                    source.constants[field.name][records.file], len(records)
                )
            elif field.name not in found:
                found[field.name] = pa.nulls(len(records), field.type)
        return batch_of(schema, [found[name] for name in schema.names], len(records))


def _count_leaves(fields: Sequence[pa.Field]) -> int:
    """Outside lists."""
    types = (storage_of(each.type) for each in fields)
    return sum(_count_leaves(child_fields(t)) if pa.types.is_struct(t) else 1 for t in types)


def _widest_item(fields: Sequence[pa.Field]) -> int:
    """The most leaves that an item of any list has."""
    widest = 0
    for data_type in (storage_of(each.type) for each in fields):
        children = child_fields(data_type)
        own = 0 if pa.types.is_struct(data_type) else _count_leaves(children)
        widest = max(widest, own, _widest_item(children))
    return widest


def _folder_values(key: str, values: pa.Array, data_type: pa.DataType) -> pa.Array:
    try:
        return values.cast(data_type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"the folders named {key}=… do not hold {data_type}: {error}") from None
