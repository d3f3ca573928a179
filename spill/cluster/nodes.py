"""The steps that differ from task to task. Each task binds its own copy of a stage's plan."""

from collections.abc import Sequence

import pyarrow as pa

from spill.operators.rows import Number, ShuffleRanks
from spill.plan.flow import Flow, Uses, helper_column
from spill.plan.node import Lowering, Node
from spill.plan.scan import ScanNode

_ROW_BITS = 40


class SplitScanNode(Node):
    """A scan, of which each task reads some consecutive rows."""

    def __init__(self, scan: ScanNode, splits: Sequence[range]) -> None:
        super().__init__(scan.schema, scan)
        self.splits = splits

    def bind(self, task: int) -> None:
        scan = self.inputs[0]
        assert isinstance(scan, ScanNode)
        self.inputs = (scan.within(self.splits[task]),)

    def describe(self) -> str:
        return f"split in {len(self.splits)}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        return self.inputs[0].lower(lowering, uses, ordered)


class NumberNode(Node):
    """Adds a last column that ascends through each task's rows, and from each task to the next."""

    def __init__(self, source: Node, name: str, seed: int | None = None) -> None:
        """With a seed, it is each row's rank in that shuffle, which needs `first_rows`."""
        super().__init__(
            source.schema.append(pa.field(name, pa.int64() if seed is None else pa.uint64())),
            source,
        )
        self.seed, self._first = seed, 0
        self.first_rows: Sequence[int] | None = None

    def bind(self, task: int) -> None:
        self._first = task << _ROW_BITS if self.first_rows is None else self.first_rows[task]

    def describe(self) -> str:
        return "number the rows"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        last = len(self.schema) - 1
        flow = self.inputs[0].lower_in_order(lowering, {p: r for p, r in uses.items() if p < last})
        if last in uses:
            flow.operator = (
                Number(flow.operator, self._first)
                if self.seed is None
                else ShuffleRanks(flow.operator, self.seed, self._first)
            )
            flow.columns[last] = column = helper_column(self.schema[last])
            flow.slots.append(column)
        return flow
