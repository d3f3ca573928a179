"""The lazy-column detector: which columns travel as arrays, and which inside lazy rows.

Readers travel down a plan: each node tells its input who will next read each column. A
`PartialPlan` travels up: the operators so far, and where each column is in their batches. Just
before an operator that holds rows, the columns that it only carries are packed, together with those
that have the same reader.
"""

import collections
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import pyarrow as pa

from spill.execution.fetching import Fetch
from spill.execution.operator import Operator
from spill.execution.packing import LazyFields, Pack, Select, Unpack
from spill.execution.sort import RestoreOrder
from spill.formats.spill.table import is_stored_lazily
from spill.sources.payload import Payload
from spill_rowformat.plain import Converter

LAZY_MODES = "auto", "always", "never"
ROOMY = "roomy"
"""What "auto" becomes when no row is likely to be spilled."""

# For each column: anything that identifies its next reader.
Readers: TypeAlias = Sequence[Hashable]
# The last reader of a plan's columns: an output that takes arrays, or one that stores lazy rows.
OUTPUT, STORAGE = "the output", "storage"

_NEVER = "not packed, as lazy is never"

# Up to this many scalar columns move faster one by one than they encode and decode.
_FEW_SCALARS = 12


@dataclass(eq=False)
class Column:
    """A column's values from their making to their last use, whatever its names."""

    name: str
    converter: Converter
    story: list[str] = field(default_factory=list)
    was_packed: bool = False
    was_left: bool = False

    @property
    def plain_field(self) -> pa.Field:
        return pa.field(self.name, self.converter.plain_type)

    @property
    def converters(self) -> list[Converter]:
        """All that have learnt something of its values."""
        return [self.converter]

    def note(self, event: str) -> None:
        if event not in self.story:
            self.story.append(event)


def helper_column(field: pa.Field) -> Column:
    """One that operators add for their own use."""
    return Column(field.name, Converter(field.type))


@dataclass(eq=False)
class Bundle:
    """A column of lazy rows. Of the `contents` encoded in it, only `live` are still wanted."""

    contents: list[Column]
    live: list[Column]


@dataclass(eq=False)
class Left:
    """The addresses of a column that is still in its files."""

    column: Column
    payload: Payload
    fetched: "Slot"


Slot: TypeAlias = Column | Bundle | Left


def columns_in(slot: Slot) -> list[Column]:
    if isinstance(slot, Bundle):
        return slot.live
    return [slot.column if isinstance(slot, Left) else slot]


@dataclass
class PartialPlan:
    operator: Operator
    slots: list[Slot]
    """What each column of the operator's batches holds."""
    columns: list[Column]
    """Those of the node's schema."""
    position: Column | None = None
    """If set, the rows may be out of order, and a stable sort on this restores it."""
    in_order_below: Callable[[], int] | None = None
    """Asked as the plan runs: up to which position the rows have been in order after all."""

    def add(self, operator: Operator, label: str) -> None:
        operator.label, self.operator = label, operator

    def index(self, slot: Slot) -> int:
        return self.slots.index(slot)

    def read(self, positions: Iterable[int], reader: str) -> list[int]:
        """Have these columns as arrays, and return where they are in each batch."""
        self.fetch(wanted := [self.columns[position] for position in positions])
        packed = (column for bundle in self._bundles() for column in bundle.live)
        if decoded := list(filter(set(wanted).__contains__, packed)):
            self._unpack(decoded)
        for column in decoded:
            column.note(f"decoded for {reader}")
        for column in wanted:
            if not column.was_packed and reader != OUTPUT:
                column.note(f"read by {reader}")
        return self._indices(wanted)

    def fetch(self, columns: Collection[Column]) -> None:
        """Those of these that were left in their files."""
        for left in [s for s in self.slots if isinstance(s, Left) and s.column in columns]:
            self.restore_order()  # While the rows are narrow.
            fetch = Fetch(self.operator, self.index(left), left.payload)
            self.add(fetch, f"fetch {left.column.name} from the input")
            self.slots = [*(slot for slot in self.slots if slot is not left), left.fetched]

    def pack_carried(
        self, readers: Readers, read: Collection[int], mode: str, carrier: str
    ) -> None:
        """Pack, where it pays, the columns that `carrier` will hold but not read."""
        needed_now = {self.columns[position] for position in read}
        by_reader: dict[Hashable, list[Column]] = collections.defaultdict(list)
        arrays = set(self.slots)
        for column, reader in zip(self.columns, readers, strict=True):
            if column in arrays and column not in needed_now:
                by_reader[reader].append(column)
        bundles = []
        for column in by_reader.pop(STORAGE, []):
            if mode != "never" and is_stored_lazily(column.converter):
                column.note(f"packed before {carrier}, as it will be stored")
                bundles.append([column])
            else:
                column.note("not packed, as the output stores it so" if mode != "never" else _NEVER)
        for columns in by_reader.values():
            scalar_count = sum(not _is_nested(column) for column in columns)
            reasons = {c: _reason_to_stay_eager(c, scalar_count, mode) for c in columns}
            for column, reason in reasons.items():
                column.note(reason or f"packed before {carrier}")
            if packed := [column for column in columns if not reasons[column]]:
                bundles.append(packed)
        self._pack(bundles)

    def arrange_output(self, stored_lazily: Collection[int]) -> None:
        """Have some columns each as lazy rows of its own, and the others as arrays."""
        lazy = [self.columns[position] for position in stored_lazily]
        alone = {bundle.contents[0] for bundle in self._bundles() if len(bundle.contents) == 1}
        ready = alone & {*lazy}
        self.read([p for p, column in enumerate(self.columns) if column not in ready], OUTPUT)
        for column in (unpacked := [column for column in lazy if column in self.slots]):
            column.note("packed for the output")
        self._pack([[column] for column in dict.fromkeys(unpacked)])
        bundles = {column: bundle for bundle in self._bundles() for column in bundle.live}
        self.arrange([bundles.get(column, column) for column in self.columns])

    def keep(self, columns: list[Column]) -> None:
        """Let go of all others."""
        self.columns, needed = columns, {*columns, self.position}
        for bundle in self._bundles():
            bundle.live = [column for column in bundle.live if column in needed]
        self.arrange([slot for slot in self.slots if needed.intersection(columns_in(slot))])

    def restore_order(self) -> None:
        if self.position is not None:
            restore = RestoreOrder(self.operator, self.index(self.position), self.in_order_below)
            self.add(restore, "restore the order, if a spill has lost it")
            self.position = None
            self.keep(self.columns)

    def slot_of(self, column: Column) -> Slot:
        return next(slot for slot in self.slots if column in columns_in(slot))

    def arrange(self, slots: list[Slot]) -> None:
        if slots != self.slots:
            self.operator = Select(self.operator, self._indices(slots))
            self.slots = slots

    def _indices(self, slots: Iterable[Slot]) -> list[int]:
        places = {slot: index for index, slot in reversed(list(enumerate(self.slots)))}
        return [places[slot] for slot in slots]

    def _bundles(self) -> list[Bundle]:
        return [slot for slot in self.slots if isinstance(slot, Bundle)]

    def _pack(self, bundles: Sequence[list[Column]]) -> None:
        if not bundles:
            return
        pack = Pack(self.operator, list(map(self._indices, bundles)))
        self.add(pack, f"pack {'; '.join(map(_names, bundles))}")
        packed = {column for columns in bundles for column in columns}
        self.slots = [slot for slot in self.slots if slot not in packed]
        self.slots += [Bundle(columns, list(columns)) for columns in bundles]
        for column in packed:
            column.was_packed = True

    def _unpack(self, columns: list[Column]) -> None:
        """All in one step, so that their batches are bounded together."""
        wanted, chosen = [], set(columns)
        for bundle in self._bundles():
            places = {column: index for index, column in enumerate(bundle.contents)}
            if fields := [places[column] for column in bundle.live if column in chosen]:
                contents = pa.schema([column.plain_field for column in bundle.contents])
                bundle.live = [column for column in bundle.live if column not in chosen]
                wanted.append(LazyFields(self.index(bundle), contents, fields, bool(bundle.live)))
        self.add(Unpack(self.operator, wanted), f"decode {_names(columns)}")
        spent = {each.column for each in wanted if not each.keep_rows}
        self.slots = [*(slot for i, slot in enumerate(self.slots) if i not in spent), *columns]


def _names(columns: Iterable[Column]) -> str:
    return ", ".join(column.name for column in columns)


def _is_nested(column: Column) -> bool:
    return bool(pa.types.is_nested(column.converter.plain_type))


def _reason_to_stay_eager(column: Column, scalar_count: int, mode: str) -> str | None:
    if mode == "never":
        return _NEVER
    if mode == ROOMY:
        return "not packed, as the rows fit in memory"
    if column.was_packed:
        return "not packed a second time"
    if mode == "auto" and not _is_nested(column) and scalar_count <= _FEW_SCALARS:
        return "not packed, as a few scalars move faster than they encode"
    return None
