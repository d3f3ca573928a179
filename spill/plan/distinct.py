"""Removing duplicates."""

from collections.abc import Sequence

from spill import metadata
from spill.errors import PlanError
from spill.operators.distinct import Distinct
from spill.plan.flow import Flow, Uses
from spill.plan.node import Lowering, Node, listed
from spill.plan.scan import ScanNode
from spill.plan.sort import SortKey, describe_keys


class DistinctNode(Node):
    def __init__(
        self, source: Node, keys: Sequence[int], order: Sequence[SortKey], keep: str
    ) -> None:
        if not keys:
            raise PlanError("distinct needs at least one column")
        if keep not in ("first", "last"):
            raise PlanError(f"keep must be first or last, not {keep!r}")
        super().__init__(metadata.of_some_rows(source.schema), source)
        self.keys, self.order, self.keep = keys, order, keep

    @property
    def unique_columns(self) -> set[int]:
        return set(self.keys)

    def describe(self) -> str:
        order = f" by {describe_keys(self.schema, self.order)}" if self.order else ""
        return f"distinct on {listed(self.schema, self.keys)}, keeping the {self.keep}{order}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        read = [*self.keys, *(key.column for key in self.order)]
        uses_and_read = {**uses, **dict.fromkeys(read, self)}
        source, rows = self.inputs[0], None
        if isinstance(source, ScanNode) and source.can_repeat and set(uses) - set(read):
            flow = source.lower(Lowering(lowering.lazy), dict.fromkeys(read, self), True)
            rows = source.lower(lowering, uses_and_read, True)
            for position, column in rows.columns.items():
                column.note("read by distinct" if position in read else "read after distinct")
        else:
            flow = source.lower_in_order(lowering, uses_and_read)
            flow.pack_carried(uses, read, lowering.lazy, "distinct")
        columns, key_count = flow.read(read, "distinct"), len(self.keys)
        order = list(zip(columns[key_count:], (key.descending for key in self.order), strict=True))
        distinct = Distinct(
            flow.operator,
            columns[:key_count],
            order,
            self.keep == "last",
            rows=rows.operator if rows else None,
        )
        flow = rows or flow
        flow.operator = distinct
        flow.keep(uses)
        return flow
