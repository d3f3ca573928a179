"""Rows chosen by their position: a limit, a shard, or what is left after resuming."""

import operator
import sys

from spill import metadata
from spill.errors import PlanError
from spill.operators.rows import Slice
from spill.plan.flow import Flow, Uses
from spill.plan.node import Lowering, Node
from spill.plan.sort import ShuffleNode


class SliceNode(Node):
    def __init__(self, source: Node, rows: range) -> None:
        super().__init__(metadata.of_some_rows(source.schema), source)
        self.rows = rows

    @property
    def row_count(self) -> int | None:
        count, rows = self.inputs[0].row_count, self.rows
        return None if count is None else len(range(rows.start, min(rows.stop, count), rows.step))

    def describe(self) -> str:
        start, stop, step = self.rows.start, self.rows.stop, self.rows.step
        if (start, step) == (0, 1):
            return f"limit {stop:,}"
        return f"rows from {start:,}{f' to {stop:,}' * (stop < sys.maxsize)}, in steps of {step:,}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        flow = self.inputs[0].lower_in_order(lowering, uses)
        flow.operator = Slice(flow.operator, self.rows)
        return flow


def sliced(node: Node, rows: range) -> Node:
    """As far down the plan as the choice can be made."""
    if rows.step == 1 and (within_scan := node.sliced(rows)):
        return within_scan
    if rows.stop < sys.maxsize and (limited := node.limited(rows.stop)):
        return limited if (rows.start, rows.step) == (0, 1) else SliceNode(limited, rows)
    return SliceNode(node, rows)


def sharded(node: Node, shard: tuple[int, int] | None, skip_rows: int) -> Node:
    """Where the rows can be counted beforehand a shard is a stretch, so others need not be read."""
    rank, world = map(operator.index, (0, 1) if shard is None else shard)
    if not 0 <= rank < world:
        raise PlanError(f"a shard is (rank, world) with 0 <= rank < world, not {shard}")
    if (skip_rows := operator.index(skip_rows)) < 0:
        raise PlanError(f"skip_rows cannot be negative: {skip_rows}")
    if (world, skip_rows) == (1, 0):
        return node
    if any(isinstance(each, ShuffleNode) and not each.has_own_seed for _, each in node.walk()):
        raise PlanError(
            "to shard or resume a shuffle, give it a seed: each process would draw another"
        )
    if (count := node.row_count) is None or world == 1:
        return sliced(node, range(rank + skip_rows * world, sys.maxsize, world))
    start, stop = count * rank // world, count * (rank + 1) // world
    return sliced(node, range(min(start + skip_rows, stop), stop))
