"""The last step of a plan whose output is split by hash."""

from collections.abc import Sequence

from spill import metadata
from spill.errors import PlanError
from spill.operators.partition import Partition
from spill.plan.flow import Flow, Uses
from spill.plan.node import Lowering, Node, listed

_MAX_PARTITIONS = 1_000_000


class PartitionNode(Node):
    def __init__(self, source: Node, keys: Sequence[int], partitions: int | None) -> None:
        if not keys or partitions is None:
            raise PlanError("partition_by and partitions go together")
        if not 1 <= partitions <= _MAX_PARTITIONS:
            raise PlanError(f"partitions must be from 1 to {_MAX_PARTITIONS:,}, not {partitions}")
        super().__init__(metadata.of_some_rows(source.schema), source)
        self.keys, self.partitions = keys, partitions

    @property
    def row_count(self) -> int | None:
        return self.inputs[0].row_count

    def describe(self) -> str:
        return f"partition by {listed(self.schema, self.keys)} into {self.partitions:,}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        flow = self.inputs[0].lower_in_order(
            lowering, {**uses, **dict.fromkeys(self.keys, self)}, ordered
        )
        flow.pack_carried(uses, self.keys, lowering.lazy, "partition")
        keys = flow.read(self.keys, "partition")
        flow.operator = Partition(flow.operator, keys, self.partitions)
        return flow
