"""What every output format offers to the sink."""

import io
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

import pyarrow as pa

from spill.io.staging import OutputFile
from spill.runtime.tail import Shelf
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.plain import Converter, PlainSchema

Label: TypeAlias = int | str
"""Of a part of the output: its number, or its folder."""


@dataclass
class Piece:
    """Rows that are ready to go into any file of their format."""

    rows: int
    nbytes: int
    """At least what it will add to a file."""
    contents: Any
    partition: Label = 0


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    compression: str | None = None
    compression_level: int | None = None
    group_rows: int | None = None
    delimiter: str | None = None
    guard_formulas: bool = False
    sorted_by: Sequence[tuple[int, bool]] = ()
    """Columns by which the rows are known to be sorted, each with whether it descends."""

    def codec(self, name: str) -> pa.Codec | None:
        """At the level that was asked for, by Arrow's name for it."""
        if (level := self.compression_level) is None:
            return None if name == "none" else pa.Codec(name)
        if name == "none" or not pa.Codec.supports_compression_level(name):
            raise ValueError(
                f"the compression {name!r} has no levels: choose another, such as zstd"
            )
        least, most = pa.Codec.minimum_compression_level, pa.Codec.maximum_compression_level
        if not least(name) <= operator.index(level) <= most(name):
            raise ValueError(
                f"the levels of {self.compression} go from {least(name)} to {most(name)}, "
                f"not to {level}"
            )
        return pa.Codec(name, level)


_DEFAULTS = FileOptions()


class Writes(io.RawIOBase):
    """What one of pyarrow's writers writes, as a list.

    One growing buffer would fragment the heap, and a file's errors would lose their types.
    """

    def __init__(self, kept: Callable[[Any], Any] = lambda data: data) -> None:
        """`kept` copies what the writer would go on to reuse."""
        self._kept, self._pending = kept, list[Any]()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if len(data):
            self._pending.append(self._kept(data))
        return len(data)

    def take(self) -> list[Any]:
        pending, self._pending = self._pending, []
        return pending


class FileWriter(Protocol):
    @property
    def footer_bytes(self) -> int:
        """`finish` writes no more than this."""

    @property
    def held_bytes(self) -> int:
        """What it keeps in memory until then."""

    def add(self, piece: Piece) -> None: ...

    def finish(self) -> None: ...


class Encoder:
    """Turns batches into the pieces of one format's files."""

    # How many batches go well into one piece, and how much memory encoding takes for each byte.
    batches_per_piece = 1
    working_factor: ClassVar[float] = 2
    # The most that an encoder's look-up tables take on top of that.
    table_bytes: ClassVar[int] = 0
    # And how many copies of an ordered dictionary it makes, since each piece has all of it.
    dictionary_copies: ClassVar[int] = 0
    # Or, as it joins the pieces of a group, with an offset for each entry.
    joined_dictionary_copies: ClassVar[int] = 0
    # What it takes for each array of the schema, however few the rows.
    column_bytes: ClassVar[int] = 1000
    is_file: ClassVar[bool] = True
    # Whether its pieces may be far larger than their batches, and so must be handed on one by one.
    expands: ClassVar[bool] = False
    # Whether it takes each nested column as lazy rows.
    stores_lazy_rows: ClassVar[bool] = False

    has_compression_levels: ClassVar[bool] = False
    has_row_groups: ClassVar[bool] = False
    has_delimiter: ClassVar[bool] = False
    # What follows the extension in the names of a folder's files.
    suffix = ""

    def __init__(self, schema: PlainSchema, options: FileOptions = _DEFAULTS) -> None:
        if options.compression_level is not None and not self.has_compression_levels:
            raise ValueError("only Parquet, Arrow and text outputs have a compression level")
        if options.group_rows is not None and not self.has_row_groups:
            raise ValueError("only a Parquet output has a row group size")
        if (options.delimiter or options.guard_formulas) and not self.has_delimiter:
            raise ValueError("only a CSV output has a delimiter, or formulas to guard against")
        self.schema, self.group_rows = schema, options.group_rows
        # A sink sets these three.
        self.new_shelf: Callable[[], Shelf] = Shelf
        self.make_room_for_row: Callable[[int, str, int], None] = lambda *_: None
        self.piece_bytes = 1 << 20

    def _check_storable(
        self, name: str, can_store: Callable[[pa.Field], bool], *, needs_items: bool = True
    ) -> None:
        pairs = zip(self.schema.original, self.schema.converters, strict=True)
        # Of thousands of columns, few have types of their own.
        firsts: dict[tuple[str, bool], tuple[pa.Field, Converter]] = {}
        for field, converter in pairs:
            firsts.setdefault((str(field.type), field.nullable), (field, converter))
        for field, converter in firsts.values():
            # pyarrow takes fixed-size lists of no items, then aborts or writes a damaged file.
            has_no_items = any(
                getattr(each.type, "list_size", None) == 0 for each in converter.walk()
            )
            try:
                if not (has_no_items and needs_items) and can_store(field):
                    continue
            except (pa.ArrowException, OSError, TypeError):  # An extension type may raise it.
                pass
            raise UnsupportedTypeError(
                f"{name} cannot store column {field.name!r} of type {field.type}: "
                "choose another format"
            )

    def encode(
        self, batches: list[pa.RecordBatch], trim_heap: Callable[[], None]
    ) -> Iterator[Piece]:
        """Takes plain batches, on any thread. Long work calls `trim_heap` often."""
        raise NotImplementedError

    def in_groups(
        self, pieces: Iterator[Piece], most_bytes: float, hold: Callable[[int], None]
    ) -> Iterator[Piece]:
        """With `group_rows`, it joins the pieces of each group. `hold` is told what that takes."""
        raise NotImplementedError

    def open(self, file: OutputFile) -> FileWriter:
        raise NotImplementedError
