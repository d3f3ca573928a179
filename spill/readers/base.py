"""The contract of a file format: groups of rows, their bounds, and cursors over their columns."""

import collections
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spill.readers.files import InputFile, OpenFile
from spill.readers.rows import Rows
from spill.runtime.job import Job
from spill_memory import Reservation
from spill_rowformat.jit import Int64s
from spill_rowformat.plain import Form, PlainSchema


class Wanted(NamedTuple):
    """A column to read."""

    position: int
    field: pa.Field
    form: Form
    is_lazy: bool = False
    """Whether to hand on its stored lazy rows as they are."""

    @property
    def plain_field(self) -> pa.Field:
        return pa.field(
            self.field.name, pa.large_binary() if self.is_lazy else self.form.plain_type
        )


def schema_of(columns: Sequence[Wanted]) -> pa.Schema:
    return pa.schema([column.plain_field for column in columns])


def forms_of(columns: Sequence[Wanted]) -> PlainSchema:
    return PlainSchema(pa.schema([c.field for c in columns]), [c.form for c in columns])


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
    memory: Reservation
    """Covers the `working_bytes` of every running cursor. Windows on spill files draw on it."""
    meter: Meter
    phase: str = "payload"

    @property
    def batch_bytes(self) -> int:
        """An assembled batch has rows of both phases, and must not be much larger than either."""
        return self.job.batch_bytes // (2 if self.phase == "probe" else 1)

    def open(self, file: InputFile) -> OpenFile:
        return file.open(self.job.sparse_file)

    def count(self, *, stored_bytes: int = 0, rows: int = 0) -> None:
        self.meter.add(f"{self.phase}_bytes", stored_bytes)
        self.meter.add(f"{self.phase}_rows", rows)
        self.job.count("input_bytes", int(stored_bytes))


class Cursor:
    """Reads some columns of one group, forwards. Until the first `take` it holds nothing."""

    working_bytes = 0
    decoded_bytes = 0
    """An estimate, for the whole group."""
    purpose = "scan"
    """What its memory is for, in case there is not enough."""

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        """These rows of the group, all after any taken before, in plain batches of bounded size."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Bounds(NamedTuple):
    """What a column may hold in each group. A null bound is an unknown one."""

    least: pa.Array
    greatest: pa.Array
    has_values: NDArray[np.bool_]
    """Other than null and NaN."""
    has_nulls: NDArray[np.bool_]
    has_nans: NDArray[np.bool_]


class DataFile:
    """An input file whose metadata has been read."""

    format: str
    file: InputFile
    schema: pa.Schema
    group_starts: Int64s
    """The first row of each group, then the number of rows."""
    lazy_columns: frozenset[int] = frozenset()
    """Those that are stored as lazy rows."""
    exceeds_nanoseconds = False
    """Whether it is known to have instants that are out of their range."""

    @property
    def row_count(self) -> int:
        return int(self.group_starts[-1])

    @property
    def heaviest_group(self) -> tuple[int, int]:
        """Roughly the bytes of the group that will be hardest to read, and its number."""
        return 0, 0

    def group_rows(self, group: int) -> int:
        return int(self.group_starts[group + 1] - self.group_starts[group])

    def bounds(self, column: int) -> Bounds | None:
        """In the column's plain type."""
        return None

    def cursor(self, group: int, columns: Sequence[Wanted], context: Context) -> Cursor:
        """For one or more columns, in ascending order."""
        raise NotImplementedError
