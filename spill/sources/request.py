"""What a scan asks of a source, and the reads with which the source answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from spill.batches.ranks import RANK, RankRange
from spill.batches.row_sets import EVERY_ROW, RowChoice
from spill.expressions.predicate import Predicate
from spill.formats.reading import Context, Meter, Wanted, schema_of
from spill.runtime.tasks import Task
from spill.sources.paths import Listing
from spill.sources.payload import Payload

ROW_NUMBER = pa.field("row number", pa.int64())


class ValueRange(NamedTuple):
    column: int
    least: pa.Scalar
    greatest: pa.Scalar


@dataclass(frozen=True)
class Request:
    """What to read of an input."""

    columns: Sequence[Wanted]
    """In the order that batches have them."""
    probed: Sequence[Wanted] = ()
    """Those that the conditions read."""
    conditions: Sequence[Predicate] = ()
    rows: RowChoice = EVERY_ROW
    is_late: bool = True
    is_numbered: bool = False
    """Whether batches end with each row's number in the input."""
    ranks: RankRange | None = None
    """With these, only their rows are read, and each is numbered by its rank."""
    meter: Meter = field(default_factory=Meter)
    useful_ranges: list[ValueRange] = field(default_factory=list)
    """Rows outside any of these may be left out. They are learnt as the plan runs."""

    @property
    def is_whole(self) -> bool:
        """Whether every group of rows is sure to be read."""
        return not self.conditions and self.rows is EVERY_ROW

    @property
    def schema(self) -> pa.Schema:
        number = RANK if self.ranks else ROW_NUMBER
        return pa.schema([*schema_of(self.columns), *[number] * self.is_numbered])


Read: TypeAlias = Task[pa.RecordBatch]
"""Some consecutive rows of a source, as plain batches. Its sizes are from before any filter."""


class Source:
    schema: pa.Schema
    description: str
    row_count: int | None = None
    stored_bytes: int | None = None
    dictionary_bytes = 0
    """The most that any one file's dictionaries take, where its format tells."""
    listing: Listing | None = None
    read_by_others: Listing | None = None
    """The files behind an open file or a library's stream, which an output must not replace."""
    file_types: frozenset[type] = frozenset()
    """The classes that read its files."""
    lazy_columns: frozenset[int] = frozenset()
    """Those that it can give as lazy rows at no cost."""
    can_filter = False
    """Whether it heeds a request's conditions and choice of rows."""
    is_parallel = True
    """Whether its reads may run on other threads, several at once."""

    @property
    def metadata_bytes(self) -> int:
        """What reading it keeps in memory, besides its reads."""
        return 0

    @property
    def decoded_bytes(self) -> int | None:
        """Roughly, of all its rows and columns, if it can tell."""
        return None

    def addressed_bytes(self, column: Wanted) -> int:
        """Roughly the size of a column, if it would be cheap to leave it where it is, or else 0."""
        return 0

    def payload(self, column: Wanted) -> Payload:
        """For a column that is left."""
        raise NotImplementedError

    def check_readable(self, columns: Sequence[int]) -> None:
        """Raises InputError for a column whose type in `schema` does not hold throughout."""

    def reads(self, request: Request, context: Context) -> Iterator[Read]:
        raise NotImplementedError

    def group_start_near(self, row: int) -> int:
        """For one that `can_filter`: a row from which it is cheap to start reading."""
        return row

    def hardest_read(self, request: Request, context: Context) -> Read | None:
        """The one likely to need most memory, only to be weighed."""
        return None
