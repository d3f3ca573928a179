"""What every output format offers to the sink."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import pyarrow as pa

from spill.io.staging import OutputFile
from spill.runtime.tail import Tail
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.plain import PlainSchema


@dataclass
class Piece:
    """Rows that are ready to go into any file of their format."""

    rows: int
    nbytes: int
    """At least what it will add to a file."""
    contents: Any
    partition: int = 0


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
    # What it takes for each array of the schema, however few the rows.
    column_bytes: ClassVar[int] = 1000
    is_file: ClassVar[bool] = True
    # Whether it takes each nested column as lazy rows.
    stores_lazy_rows: ClassVar[bool] = False

    def __init__(self, schema: PlainSchema, compression: str | None = None) -> None:
        self.schema = schema
        self.new_tail: Callable[[], Tail] = Tail

    def _check_storable(
        self, name: str, can_store: Callable[[pa.Field], bool], *, needs_items: bool = True
    ) -> None:
        pairs = zip(self.schema.original, self.schema.converters, strict=True)
        # Of thousands of columns, few have types of their own.
        for field, converter in {
            (str(f.type), f.nullable): (f, c) for f, c in reversed([*pairs])
        }.values():
            # pyarrow takes fixed-size lists of no items, then aborts or writes a damaged file.
            has_no_items = any(
                getattr(each.type, "list_size", None) == 0 for each in converter.walk()
            )
            try:
                if not (has_no_items and needs_items) and can_store(field):
                    continue
            except (pa.ArrowException, OSError):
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

    def open(self, file: OutputFile) -> FileWriter:
        raise NotImplementedError
