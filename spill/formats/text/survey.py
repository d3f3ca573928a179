"""The columns of some text files and their types, from the first rows of each."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from spill.errors import InputError, PlanError
from spill.formats.format import Format
from spill.formats.text.csv_dialect import Dialect, find_dialect
from spill.formats.text.csv_reader import split_fields
from spill.formats.text.evidence import Evidence, Habits
from spill.formats.text.json_paths import Shape
from spill.formats.text.numbers import DecimalMark
from spill.formats.text.options import CSV, JSONL, NOT_UTF8, TextOptions, option
from spill.formats.text.quotes import Marks
from spill.formats.text.records import MAX_RECORD_BYTES, Records, cut_records
from spill.formats.text.sniffing import UTF16_MARKS, text_format
from spill.formats.text.streams import Origin, Text, open_text
from spill.formats.text.values import Spelling
from spill.io.files import InputFile, reading
from spill_rowformat.parts import child_fields, storage_of

logger = logging.getLogger("spill")

_SAMPLE_BYTES, _HEAD_BYTES, _CHUNK_BYTES = 8 << 20, 1 << 16, 1 << 19
_CHUNK_ROWS, _HEAD_LINES, _LONG_HEAD_LINES = 1 << 14, 4, 2
_LONGEST_SPELLING_BYTES = 10_000
_NOT_TEXT_ADVICE = "decompress it if it is compressed, and give no option for text"
_CSV_OPTIONS = ("delimiter", "quote", "escape", "header", "decimal_mark")


@dataclass(frozen=True)
class TextFile:
    origin: Origin
    first_line: int
    text_bytes: int
    """An estimate, for a compressed file, and 0 for a pipe."""
    stream_bytes: int
    """What it holds while it is open."""
    dialect: Dialect | None = None
    places: dict[str, int] = field(default_factory=dict)
    """Of the table's columns in a CSV file. Files with the same header share this."""

    @property
    def marks(self) -> Marks:
        return self.dialect.marks if self.dialect else Marks()


class _Rewound:
    """A text from its start, though its head has been read."""

    def __init__(self, head: bytes, text: Text) -> None:
        self._head, self._text, self.given_bytes = io.BytesIO(head), text, 0

    def read(self, size: int) -> bytes:
        data = self._head.read(size)
        data += self._text.read(size - len(data)) if len(data) < size else b""
        self.given_bytes += len(data)
        return data


class Survey:
    def __init__(
        self,
        origins: Sequence[Origin],
        options: TextOptions,
        binary_format_of: Callable[[bytes], Format | None],
    ) -> None:
        self._binary_format_of = binary_format_of
        self._options, self._shape = options, Shape()
        self._sample_bytes = max(_SAMPLE_BYTES // len(origins), _HEAD_BYTES)
        self._evidence: dict[str, Evidence] = {}
        self._places: dict[tuple[str, ...], dict[str, int]] = {}
        self._waiting: dict[tuple[str, DecimalMark], list[pa.Array]] = {}
        self._waiting_bytes, self._has_rows = 0, False
        self._first = origins[0]
        self.format = options.format
        self.files: list[TextFile] = []
        self.conflicts: dict[str, str] = {}
        """Why a column cannot be read."""
        for origin in origins:
            with reading(origin), open_text(origin, options.encoding, is_sample=True) as text:
                self.files.append(self._add(origin, text))
        self._weigh()
        self.spellings = self._spellings()
        self.types = self._shape.fields | {name: s.type for name, s in self.spellings.items()}

    def _add(self, origin: Origin, text: Text) -> TextFile:
        head, is_whole = _head_of(text)
        self._check_format(origin, head)
        file = TextFile(origin, (self._options.skip_lines or 0) + 1, 0, text.held_bytes)
        if self.format == CSV:
            dialect = find_dialect(head, is_whole, self._options)
            if not dialect.names and not is_whole:
                raise ValueError(f"its first {len(head):,} bytes have no row")
            if count := dialect.title_lines:
                logger.info("skipping %d line(s) above the header of %r", count, str(origin))
            places = self._places_of(dialect.names)
            file = replace(file, first_line=dialect.first_line, dialect=dialect, places=places)
        stream = _Rewound(head, text)
        for records in self._sample(stream, file):
            if file.dialect:
                self._add_rows(records, file.dialect, file.places)
            else:
                self._shape.add(records)
        size = origin.size if isinstance(origin, InputFile) else 0
        if text.codec:
            size = size * stream.given_bytes // max(text.stored_bytes, 1)
        return replace(file, text_bytes=size)

    def _check_format(self, origin: Origin, head: bytes) -> None:
        if binary := self._binary_format_of(head):
            if origin is not self._first:
                raise InputError(mixed_formats(self._first, origin))
            raise InputError(
                f"{str(origin)!r} holds {binary.name}, and not text: {_NOT_TEXT_ADVICE}"
            )
        if head.startswith(UTF16_MARKS) or head[:64].count(0) > 16:
            raise InputError(f"{str(origin)!r} {NOT_UTF8}")
        found = self._options.format or text_format(str(origin), head)
        if not head.strip():
            found = self.format or found or JSONL
        if found is None:
            raise InputError(
                f"{str(origin)!r} is not a Parquet, Arrow, ORC, .spill, CSV or JSON Lines file: "
                "if it is text, give --input-format (format=)"
            )
        if self.format not in (None, found):
            raise InputError(mixed_formats(self._first, origin))
        self.format = found
        if found == JSONL and (unfit := [n for n in self._options.given if n in _CSV_OPTIONS]):
            raise PlanError(f"{option(unfit[0])} is for CSV, and {str(origin)!r} is JSON Lines")

    def _sample(self, stream: _Rewound, file: TextFile) -> Iterator[Records]:
        chunk_bytes = min(_CHUNK_BYTES, self._sample_bytes)
        for records in cut_records(stream, file.marks, chunk_bytes, _CHUNK_ROWS):
            if len(rows := records.from_line(file.first_line).without_empty_rows()):
                yield rows
            is_enough = stream.given_bytes >= self._sample_bytes and len(records) < _CHUNK_ROWS
            if is_enough and not self._options.infer_all:
                return

    def _places_of(self, names: tuple[str, ...]) -> dict[str, int]:
        """A name that differs from an earlier file's only in case is the same column's."""
        if names not in self._places:
            own = set(names)
            others = {known.casefold(): known for known in self._evidence if known not in own}
            places = self._places[names] = {}
            for place, name in enumerate(filter(None, names)):
                known = name if name in self._evidence else others.pop(name.casefold(), name)
                places[known] = place
                self._evidence.setdefault(known, Evidence())
        return self._places[names]

    def _add_rows(self, records: Records, dialect: Dialect, places: dict[str, int]) -> None:
        """Small files are weighed together, as a few rows cost as much to weigh as many."""
        given, self._has_rows = self._options.schema, True
        names = [name for name in places if self._evidence[name].spellings]
        names = [name for name in names if name not in given or pa.types.is_temporal(given[name])]
        columns = split_fields(records, dialect, [places[name] for name in names])
        for name, column in zip(names, columns, strict=True):
            # Each try at a type would copy a long value, which can only be text.
            is_long = pc.greater(pc.binary_length(column), _LONGEST_SPELLING_BYTES)
            short = pc.if_else(is_long, pa.scalar("text", column.type), column)
            self._waiting.setdefault((name, dialect.decimal_mark), []).append(short)
        self._waiting_bytes += records.nbytes + 1000 * len(names)
        if self._waiting_bytes > 4 * _CHUNK_BYTES:
            self._weigh()

    def _weigh(self) -> None:
        for (name, decimal_mark), parts in self._waiting.items():
            self._evidence[name].add(pa.concat_arrays(parts), decimal_mark)
        self._waiting, self._waiting_bytes = {}, 0

    def _spellings(self) -> dict[str, Spelling]:
        given, is_order_given = self._options.schema, self._options.day_first is not None
        habits = Habits.of(self._evidence.values(), self._options.day_first)
        day_first, spellings = habits.day_first, {}
        for name, evidence in self._evidence.items():
            spelling = spellings[name] = evidence.best(habits, is_order_given)
            if len(evidence.orders) > 1 and day_first is None:
                self.conflicts[name] = (
                    f"the dates in the column {name!r} of {str(self._first)!r} may have the day "
                    f"first or the month: give {option('day_first', True)} or "
                    f"{option('day_first', False)}"
                )
            if not self._has_rows:
                spellings[name] = Spelling(pa.null())
            if name in given:
                if child_fields(storage_of(given[name])):
                    raise PlanError(
                        f"CSV has no nested values, so {name!r} cannot be {given[name]}"
                    )
                order = day_first if spelling.day_first is None else spelling.day_first
                spellings[name] = Spelling(given[name], order, is_lenient=True)
            elif doubt := evidence.doubt(habits):
                warnings.warn(
                    f"the column {name!r} is read as text, though it seems to hold "
                    f"{doubt}: its type can be given with --schema (schema=)",
                    stacklevel=2,
                )
        return spellings


def mixed_formats(first: object, other: object) -> str:
    return (
        f"{str(first)!r} and {str(other)!r} are of formats that cannot be scanned together: "
        "name the files of one with a pattern, or scan them apart and concat them"
    )


def _head_of(text: Text) -> tuple[bytes, bool]:
    """Its first lines, and whether they are all."""
    parts, feeds, returns = [], 0, 0
    while True:
        parts.append(part := text.read(_HEAD_BYTES))
        feeds, returns, size = (
            feeds + part.count(b"\n"),
            returns + part.count(b"\r"),
            len(parts) * _HEAD_BYTES,
        )
        wanted = _HEAD_LINES if size < _CHUNK_BYTES else _LONG_HEAD_LINES
        if len(part) < _HEAD_BYTES or max(feeds, returns) >= wanted or size >= MAX_RECORD_BYTES:
            return b"".join(parts), len(part) < _HEAD_BYTES
