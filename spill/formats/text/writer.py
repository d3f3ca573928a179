"""CSV and JSON Lines files. Each piece is compressed by itself, as both codecs allow."""

from collections.abc import Callable, Iterator
from typing import ClassVar

import pyarrow as pa
import pyarrow.compute as pc
from zlib_ng import gzip_ng

from spill.errors import PlanError, check_choice
from spill.formats.text import rendering
from spill.formats.text.csv_dialect import DELIMITERS
from spill.formats.text.escaping import csv_escaper
from spill.formats.text.options import check_delimiter
from spill.formats.text.streams import GZIP, SUFFIXES
from spill.formats.writing import Encoder, FileOptions, Piece
from spill.io.staging import OutputFile
from spill.runtime.tasks import drained
from spill_kernels.raw import POOL
from spill_rowformat.parts import offsets_of
from spill_rowformat.plain import PlainSchema

_GZIP_LEVEL = 4
# A value's text is held by itself, in its list or its object, in its line, and compressed.
_TEXT_COPIES = 4
_FORMULA = r"^([=+\-@\t\r])"


class _TextEncoder(Encoder):
    working_factor = 1 + _TEXT_COPIES
    table_bytes = 2 << 20
    expands = has_compression_levels = True
    name: ClassVar[str]
    may_nest: ClassVar[bool]

    def __init__(self, schema: PlainSchema, options: FileOptions) -> None:
        super().__init__(schema, options)
        self._options, self._codec = options, options.compression or "none"
        check_choice(f"the compression of {self.name}", self._codec, ["none", *SUFFIXES])
        options.codec(self._codec)
        self.suffix = SUFFIXES.get(self._codec, "")
        self._check_storable(
            self.name,
            lambda field: rendering.has_text(field.type, self.may_nest),
            needs_items=False,
        )

    def encode(
        self, batches: list[pa.RecordBatch], trim_heap: Callable[[], None]
    ) -> Iterator[Piece]:
        for batch in drained(batches):
            yield from self._pieces(batch)
            trim_heap()

    def _pieces(self, batch: pa.RecordBatch) -> Iterator[Piece]:
        """Text can be a hundred times the size of its values, so it is made a little at a time."""
        pairs = zip(self.schema.original.names, batch.columns, strict=True)
        nbytes = sum(len(name) * len(batch) + rendering.text_bytes(each) for name, each in pairs)
        if nbytes > self.piece_bytes and len(batch) > 1:
            step = max(len(batch) // (nbytes // self.piece_bytes + 1), 1)
            for start in range(0, len(batch), step):
                yield from self._pieces(batch.slice(start, step))
            return
        if nbytes > self.piece_bytes:
            self.make_room_for_row(nbytes, "writing a row as text", _TEXT_COPIES * nbytes)
        lines = self._lines(self.schema.from_plain(batch))
        contents = self._compressed(lines.buffers()[2].slice(*offsets_of(lines)[1:]))
        del lines
        yield Piece(len(batch), len(contents), contents)

    def _lines(self, batch: pa.RecordBatch) -> pa.Array:
        raise NotImplementedError

    def _header(self) -> bytes:
        return b""

    def _compressed(self, text: pa.Buffer | bytes) -> pa.Buffer | bytes:
        level = self._options.compression_level
        if self._codec == GZIP:
            return gzip_ng.compress(text, level or _GZIP_LEVEL, mtime=0)  # type: ignore[no-untyped-call]
        if codec := self._options.codec(self._codec):
            return codec.compress(text, memory_pool=POOL).to_pybytes()
        return text

    def open(self, file: OutputFile) -> "_TextFile":
        return _TextFile(file, self._header(), self._compressed)


class _TextFile:
    footer_bytes = held_bytes = 0

    def __init__(
        self, file: OutputFile, header: bytes, compressed: Callable[[bytes], object]
    ) -> None:
        self._file, self._compressed = file, compressed
        if header:
            file.append([compressed(header)])

    def add(self, piece: Piece) -> None:
        self._file.append([piece.contents])

    def finish(self) -> None:
        if not self._file.size:  # Nothing, once compressed, is still something.
            self._file.append([self._compressed(b"")])


class JsonEncoder(_TextEncoder):
    name, may_nest = "JSON Lines", True

    def _lines(self, batch: pa.RecordBatch) -> pa.Array:
        return rendering.json_objects(batch.schema.names, batch.columns, len(batch), "}\n")


class CsvEncoder(_TextEncoder):
    name, may_nest, has_delimiter = "CSV", False, True
    default_delimiter = ","

    def __init__(self, schema: PlainSchema, options: FileOptions) -> None:
        super().__init__(schema, options)
        if not len(schema.original):
            raise PlanError("CSV needs at least one column")
        self._delimiter = options.delimiter or self.default_delimiter
        check_delimiter(self._delimiter)
        if self._delimiter.isalnum() or self._delimiter in "+-.: ":
            raise PlanError(f"the delimiter cannot be {self._delimiter!r}, which values hold")
        # With any delimiter quoted, a reader cannot take the wrong one.
        self._escaped = csv_escaper(DELIMITERS + self._delimiter)

    def _header(self) -> bytes:
        names = self._cells(pa.array(self.schema.original.names)).to_pylist()
        return f"{self._delimiter.join(names)}\n".encode()

    def _cells(self, column: pa.Array) -> pa.Array:
        text = rendering.scalar_text(column)
        if not rendering.is_string(column.type):
            return text
        if self._options.guard_formulas:
            text = pc.replace_substring_regex(text, _FORMULA, r"'\1")
        return self._escaped(text)

    def _lines(self, batch: pa.RecordBatch) -> pa.Array:
        columns = list(map(rendering.decoded, batch.columns))
        cells = list(map(self._cells, columns))
        if all(each.null_count for each in cells):
            # Readers skip a line with nothing on it. Outside text, "" is null too.
            place = min(range(len(cells)), key=lambda at: rendering.is_string(columns[at].type))
            cells[place] = pc.if_else(pc.coalesce(*cells).is_null(), '""', cells[place])
        parts = [part for each in cells for part in (each, self._delimiter)]
        return rendering.joined(*parts[:-1], "\n")


class TsvEncoder(CsvEncoder):
    default_delimiter = "\t"
