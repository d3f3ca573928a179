"""The contract of a file format: groups of rows, their bounds, and cursors over their columns."""

import collections
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from spill.batches.row_sets import Rows
from spill.expressions.pruning import Bounds
from spill.io.files import InputFile, OpenFile
from spill.runtime.job import Job
from spill_kernels import Int64s
from spill_rowformat.plain import Converter, PlainSchema

# From this many files, groups or batches on, what each costs to set about matters.
MANY_PIECES = 16


class Wanted(NamedTuple):
    """A column to read."""

    position: int
    field: pa.Field
    converter: Converter
    is_lazy: bool = False
    """Whether to hand on its stored lazy rows as they are."""

    @property
    def plain_field(self) -> pa.Field:
        return pa.field(
            self.field.name, pa.large_binary() if self.is_lazy else self.converter.plain_type
        )


def schema_of(columns: Sequence[Wanted]) -> pa.Schema:
    return pa.schema([column.plain_field for column in columns])


def converters_of(columns: Sequence[Wanted]) -> PlainSchema:
    return PlainSchema(pa.schema([c.field for c in columns]), [c.converter for c in columns])


class Meter:
    """Counts the work of some reads, by phase."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def add(self, counter: str, amount: int) -> None:
        with self._lock:
            self._counts[counter] += int(amount)

    def snapshot(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)


@dataclass(frozen=True)
class Context:
    """What a cursor has of its job."""

    job: Job
    meter: Meter
    phase: str = "payload"
    is_repeated: bool = False
    has_many_files: bool = False

    @property
    def batch_bytes(self) -> int:
        """An assembled batch has rows of both phases, and must not be much larger than either."""
        return self.job.batch_bytes // (2 if self.phase == "probe" else 1)

    def open(self, file: InputFile) -> OpenFile:
        return file.open(self.job.sparse_file)

    def count_input(self, rows: int) -> None:
        """Rows that the scan is done with, whether it read them or not."""
        self.job.count("read", rows)
        self.job.count("read_again", rows * self.is_repeated)

    def count(self, *, stored_bytes: int = 0, rows: int = 0) -> None:
        self.meter.add(f"{self.phase}_bytes", stored_bytes)
        self.meter.add(f"{self.phase}_rows", rows)
        self.job.count("input_bytes", int(stored_bytes))


class Cursor:
    """Reads some columns of one group, forwards. Until the first `take` it holds nothing."""

    working_bytes = 0
    room_bytes = 0
    """The part of that which a large row may use."""
    decoded_bytes = 0
    """An estimate, for the whole group."""
    purpose = "scan"
    """What its memory is for, in case there is not enough."""

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        """These rows of the group, all after any taken before, in plain batches of bounded size."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class StoredPart(NamedTuple):
    """Some of a column of a group, or of all its columns."""

    group: int
    column: int | None
    codec: str
    stored_bytes: int
    uncompressed_bytes: int


class DataFile:
    """An input file whose metadata has been read."""

    title: str
    """Its format, for people."""
    has_checksums = True
    file: InputFile
    schema: pa.Schema
    group_starts: Int64s
    """The first row of each group, then the number of rows."""
    lazy_columns: frozenset[int] = frozenset()
    """Those that are stored as lazy rows."""
    held_bytes = 0
    """Its metadata, in memory."""
    exceeds_nanoseconds = False
    """Whether it is known to have instants that are out of their range."""

    @property
    def row_count(self) -> int:
        return int(self.group_starts[-1])

    @property
    def heaviest_group(self) -> tuple[int, int]:
        """Roughly the bytes of the group that will be hardest to read, and its number."""
        return 0, 0

    @property
    def decoded_bytes(self) -> int | None:
        """Roughly, as Arrow arrays, if it can tell."""
        return None

    @property
    def dictionary_bytes(self) -> int:
        return 0

    def group_rows(self, group: int) -> int:
        return int(self.group_starts[group + 1] - self.group_starts[group])

    def bounds(self, column: int) -> Bounds | None:
        """In the column's plain type."""
        return None

    def joinable_groups(self, first: int, context: Context) -> int:
        """How many from this one on are so small that one cursor should read them together."""
        return 1

    def cursor(self, groups: range, columns: Sequence[Wanted], context: Context) -> Cursor:
        """For one group or some joinable ones, and one or more columns in ascending order."""
        raise NotImplementedError

    def stored_parts(self) -> Iterator[StoredPart]:
        raise NotImplementedError

    def verify(self) -> None:
        """Check whatever a scan of all its rows would not."""
