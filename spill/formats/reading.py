"""The contract of a file format: groups of rows, their bounds, and cursors over their columns."""

import collections
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa

from spill.batches.row_sets import Rows
from spill.expressions.pruning import Bounds
from spill.io.files import InputFile, OpenFile
from spill.runtime.job import Job
from spill_kernels import Int64s
from spill_rowformat.plain import Converter, PlainSchema

# From this many files, groups or batches on, what each costs to set up matters.
MANY_PIECES = 16
# A value that is left in its file. One that has no address there travels as a lazy row.
ADDRESSED = pa.struct({"address": pa.int64(), "size": pa.int64(), "row": pa.large_binary()})


class Wanted(NamedTuple):
    """A column to read."""

    position: int
    field: pa.Field
    converter: Converter
    is_lazy: bool = False
    """Whether to hand on its stored lazy rows as they are."""
    is_left: bool = False
    """Whether to hand on only where its values are. No format is asked for such a column."""

    @property
    def plain_field(self) -> pa.Field:
        if self.is_left:
            return pa.field(self.field.name, ADDRESSED)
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
    skips_rows: bool = False
    """Whether it may be asked for only some of its group's rows."""
    sharers: int = 1
    """How many cursors divide the memory of one, as they each read some of its columns."""

    @property
    def batch_bytes(self) -> int:
        """An assembled batch has rows of both phases, and must not be much larger than either."""
        return self.job.batch_bytes // (2 if self.phase == "probe" else 1) // self.sharers

    @property
    def pages_bytes(self) -> int:
        return self.job.policy.pages_bytes // self.sharers

    def shared_by(self, cursors: int) -> "Context":
        return replace(self, sharers=self.sharers * cursors)

    def open(self, file: InputFile) -> OpenFile:
        return file.open(self.job.sparse_file)

    def growing(self, purpose: str) -> Callable[[int], None]:
        """For readers that may each find that they need more than the task was given."""
        total_bytes = 0

        def grow(nbytes: int) -> None:
            nonlocal total_bytes
            self.job.check()
            if nbytes:
                self.job.make_room(total_bytes + nbytes, purpose)
            total_bytes += nbytes

        return grow

    def count_input(self, rows: int) -> None:
        """Rows that the scan is done with, whether it read them or not."""
        self.job.count("read", rows)
        self.job.count("read_again", rows * self.is_repeated)

    def count(self, *, stored_bytes: int = 0, rows: int = 0) -> None:
        self.meter.add(f"{self.phase}_bytes", stored_bytes)
        self.meter.add(f"{self.phase}_rows", rows)
        self.job.count("input_bytes", int(stored_bytes))


class Reading:
    """The memory that reading some columns of one group takes."""

    working_bytes = 0
    room_bytes = 0
    """The part of that which a large row may use."""
    decoded_bytes = 0
    """An estimate, for the whole group."""
    purpose = "scan"
    """What its memory is for, in case there is not enough."""

    def weigh_like(self, *cursors: "Reading") -> None:
        """For one that reads through these."""
        self.working_bytes = sum(cursor.working_bytes for cursor in cursors)
        self.room_bytes = max(cursor.room_bytes for cursor in cursors)
        self.decoded_bytes = sum(cursor.decoded_bytes for cursor in cursors)
        self.purpose = max(cursors, key=lambda cursor: cursor.working_bytes).purpose


class Cursor(Reading):
    """It goes only forwards. Until the first `take` it holds nothing."""

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        """These rows of the group, all after any taken before, in plain batches of bounded size."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Locator:
    """Finds the values of one column of one group: a string's bytes, or a list's numbers."""

    working_bytes = 0

    def locate(self, file: OpenFile, rows: Rows) -> tuple[Int64s, Int64s]:
        """The offset and size of each, checked as far as the format allows.

        The size is 0 for a row that is more than one stretch of the file, as a null is.
        """
        raise NotImplementedError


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

    def page_bounds(self, group: int, column: int) -> tuple[Int64s, Bounds] | None:
        """The same for stretches of a group, with the first row of each."""
        return None

    def joinable_groups(self, first: int, context: Context) -> int:
        """How many from this one on are so small that one cursor should read them together."""
        return 1

    def cursor(self, groups: range, columns: Sequence[Wanted], context: Context) -> Cursor:
        """For one group or some joinable ones, and one or more columns in ascending order."""
        raise NotImplementedError

    def addressed_bytes(self, group: int, column: Wanted) -> int:
        """The size of a group's values, if a locator would find most of them, and otherwise 0."""
        return 0

    def locator(self, group: int, column: Wanted, context: Context) -> Locator | None:
        return None

    def stored_parts(self) -> Iterator[StoredPart]:
        raise NotImplementedError

    def verify(self) -> None:
        """Check whatever a scan of all its rows would not."""
