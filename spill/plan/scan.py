"""The leaves of a plan."""

import copy
import itertools
from collections.abc import Sequence

from spill import metadata
from spill.operators.scan import Scan
from spill.plan.flow import Bundle, Column, Flow, Slot, Uses
from spill.plan.node import Lowering, Node
from spill.predicates import Predicate
from spill.readers.base import Meter, Wanted
from spill.readers.request import ROW_NUMBER, Condition, Request, Source
from spill.readers.rows import EVERY_ROW, RowChoice


class ScanNode(Node):
    def __init__(
        self,
        source: Source,
        is_late: bool,
        *,
        rows: RowChoice = EVERY_ROW,
        is_numbered: bool = False,
        meter: Meter | None = None,
    ) -> None:
        super().__init__(source.schema.append(ROW_NUMBER) if is_numbered else source.schema)
        self.source, self._is_late, self._rows, self._meter = source, is_late, rows, meter
        self._conditions: list[Condition] = []

    @property
    def row_count(self) -> int | None:
        return None if self._conditions or (rows := self._stretch) is None else len(rows)

    @property
    def can_repeat(self) -> bool:
        """Whether some columns can be read now and others later, for just the same rows."""
        return self.source.can_filter and not self._conditions

    @property
    def _stretch(self) -> range | None:
        count = self.source.row_count
        return None if count is None else self._rows.stretch(count)

    @property
    def expected_bytes(self) -> int | None:
        return self.source.stored_bytes

    def within(self, rows: range) -> "ScanNode":
        """Reading only these rows of its source."""
        node = copy.copy(self)
        node._rows, node.schema = self._rows.clipped(rows), metadata.of_some_rows(self.schema)
        return node

    def split(self, count: int) -> list[range]:
        """Up to this many stretches of its source that can be read apart, if it can be split."""
        if not self.source.can_filter or not (rows := self._stretch):
            return []
        cuts = {self.source.group_start_near(rows[len(rows) * i // count]) for i in range(1, count)}
        edges = sorted({rows.start, *(cut for cut in cuts if cut in rows), rows.stop})
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def sliced(self, rows: range) -> Node | None:
        if not self.source.can_filter or self._conditions or (own := self._stretch) is None:
            return None
        return self.within(own[rows.start : rows.stop])

    def filtered(self, predicate: Predicate, columns: Sequence[int]) -> Node | None:
        if not self.source.can_filter:
            return None
        node = copy.copy(self)
        node.schema = metadata.of_some_rows(self.schema)
        node._conditions = [*self._conditions, Condition(predicate, columns)]
        return node

    def describe(self) -> str:
        rows = "" if self.source.row_count is None else f" ({self.source.row_count:,} rows)"
        if self._rows is not EVERY_ROW and (own := self._stretch) is not None:
            rows = f" (rows {own.start:,} to {own.stop:,} of {self.source.row_count:,})"
        conditions = "".join(f", where {each.predicate.expression}" for each in self._conditions)
        return f"scan {self.source.description}{rows}{conditions}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        probed = {position for condition in self._conditions for position in condition.positions}
        needed = sorted({*uses, *probed})
        self.source.check_readable(needed)
        lowering.dropped += [name for i, name in enumerate(self.schema.names) if i not in needed]
        columns = {position: lowering.new_column(self.schema[position]) for position in needed}
        lazy = self._lazy_columns(lowering) - probed
        for position, column in columns.items():
            self._note_reading(column, position in probed, position in lazy)

        wanted = {p: Wanted(p, self.schema[p], c.form, p in lazy) for p, c in columns.items()}
        stored = [position for position in sorted(uses) if position < len(self.source.schema)]
        request = Request(
            [wanted[position] for position in stored],
            [wanted[position] for position in probed],
            self._conditions,
            self._rows,
            self._is_late,
            is_numbered=len(stored) < len(uses),
            meter=self._meter or Meter(),
        )
        kept = {position: columns[position] for position in sorted(uses)}
        slots: list[Slot] = [Bundle([c], [c]) if p in lazy else c for p, c in kept.items()]
        return Flow(Scan(self.source, request), slots, kept)

    def _lazy_columns(self, lowering: Lowering) -> frozenset[int]:
        is_eager = lowering.lazy == "never" or (self._conditions and not self._is_late)
        return frozenset() if is_eager else self.source.lazy_columns

    def _note_reading(self, column: Column, is_probed: bool, is_lazy: bool) -> None:
        if is_probed:
            column.note("read by the scan's filter")
        elif self._conditions and self._is_late:
            column.note("read only where the filter matches")
        if is_lazy:
            column.was_packed = True
            column.note("stored as lazy rows")
