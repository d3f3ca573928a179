"""Cuts a plan into stages, each a local plan that many tasks run, with exchanges between them.

A task reads its exchange map task by map task, so rows keep their order within it. A hash exchange
loses the order between tasks. Where that will show, rows are numbered first, and the numbers travel
as hidden last columns until a sort uses them.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from spill.cluster.exchange import ExchangeSource, Layout
from spill.cluster.nodes import NumberNode, SplitScanNode
from spill.cluster.partitioning import ByHash, ByRange, Partitioning
from spill.operators.partition import hashed_types
from spill.operators.scan import Scan
from spill.plan import execution
from spill.plan.distinct import DistinctNode
from spill.plan.group import GroupNode
from spill.plan.join import JoinNode
from spill.plan.node import Node
from spill.plan.partition import PartitionNode
from spill.plan.rows import FilterNode, ProjectNode
from spill.plan.scan import ScanNode
from spill.plan.slices import SliceNode, sliced
from spill.plan.sort import ShuffleNode, SortKey, SortNode
from spill.storage.table import is_stored_lazily
from spill_rowformat.plain import PlainSchema, form_of

# Tasks spill for themselves, so their number follows the size of the cluster and not of the data.
TASKS_PER_WORKER = 4
LEAST_TASK_BYTES = 32_000_000


@dataclass(frozen=True)
class Stage:
    root: Node
    tasks: int
    inputs: tuple["Exchange", ...] = ()
    hidden: int = 0
    """How many of its last columns give the rows' order. With none, they are in order."""

    @property
    def visible(self) -> range:
        return range(len(self.root.schema) - self.hidden)

    @property
    def order(self) -> list[SortKey]:
        return [
            SortKey(column, False) for column in range(len(self.visible), len(self.root.schema))
        ]

    def select(self, columns: Sequence[int], hidden: int = 0) -> "Stage":
        names = [self.root.schema.names[column] for column in columns]
        return replace(self, root=ProjectNode(self.root, columns, names), hidden=hidden)


@dataclass(eq=False)
class Exchange:
    stage: Stage
    partitioning: Partitioning
    tasks: int
    layout: Layout = field(repr=False)


class Planner:
    def __init__(self, root: Node, workers: int, lazy: str) -> None:
        scans = (node for _, node in root.walk() if isinstance(node, ScanNode))
        self._workers, self._lazy = workers, lazy
        self._tasks = self._task_count(sum(scan.expected_bytes or 0 for scan in scans))
        self._names = (f"\0order {number}" for number in itertools.count())

    def final_stage(self, root: Node, ordered: bool, is_one_file: bool) -> Stage:
        stage = self._in_order(self._stage(root, ordered))
        stage = (
            self._exchanged(stage, Partitioning(), 1) if is_one_file and stage.tasks > 1 else stage
        )
        self._choose_columns(stage)
        return stage

    def _task_count(self, nbytes: int) -> int:
        count = min(nbytes // LEAST_TASK_BYTES + 1, TASKS_PER_WORKER * self._workers)
        return count - count % self._workers if count > self._workers else count

    def _stage(self, node: Node, ordered: bool) -> Stage:
        match node:
            case ScanNode():
                splits = node.split(self._task_count(node.expected_bytes or 0))
                return Stage(
                    SplitScanNode(node, splits) if len(splits) > 1 else node, max(len(splits), 1)
                )
            case JoinNode():
                return self._join(node, ordered)
            case ProjectNode():
                stage = self._stage(node.inputs[0], ordered)
                hidden = [key.column for key in stage.order]
                names = node.schema.names + [stage.root.schema.names[each] for each in hidden]
                return replace(stage, root=ProjectNode(stage.root, node.columns + hidden, names))
            case FilterNode():
                stage = self._stage(node.inputs[0], ordered)
                return replace(stage, root=FilterNode(stage.root, node.predicate))
            case SliceNode():
                stage = self._in_order(self._stage(node.inputs[0], True))
                stage = replace(stage, root=sliced(stage.root, range(node.rows.stop)))
                stage = self._exchanged(stage, Partitioning(), 1)
                return replace(stage, root=sliced(stage.root, node.rows))
            case SortNode():
                stage = self._stage(node.inputs[0], ordered or node.limit is not None)
                return self._sorted(stage, node.keys, node.limit)
            case ShuffleNode():
                stage = self._in_order(self._stage(node.inputs[0], True))
                ranked = NumberNode(stage.root, next(self._names), node.seed)
                return self._sorted(replace(stage, root=ranked, hidden=1), [], node.limit)
            case DistinctNode():
                stage = self._grouped(node.inputs[0], ByHash(node.keys), True, ordered)
                return replace(
                    stage, root=DistinctNode(stage.root, node.keys, node.order, node.keep)
                )
            case GroupNode():
                shows_order = ordered or node.shows_order()
                stage = self._grouped(node.inputs[0], ByHash(node.keys), shows_order, ordered)
                names = stage.root.schema.names[len(stage.visible) :]
                aggregates = {**node.aggregates, **{name: ("first", name) for name in names}}
                return replace(stage, root=GroupNode(stage.root, node.keys, aggregates))
        assert isinstance(node, PartitionNode)
        types = hashed_types(PlainSchema(node.schema).plain, node.keys)
        stage = self._grouped(
            node.inputs[0], ByHash(node.keys, types, node.partitions), ordered, False
        )
        return replace(stage, root=PartitionNode(stage.root, node.keys, node.partitions))

    def _grouped(self, node: Node, by: ByHash, is_in_order: bool, is_numbered: bool) -> Stage:
        """Equal keys in one task; perhaps in order there, and perhaps with their global order."""
        before = self._stage(node, is_in_order)
        stage = self._exchanged(self._numbered(before) if is_numbered else before, by, self._tasks)
        if before.hidden:
            stage = replace(stage, root=SortNode(stage.root, stage.order))
        return stage if is_numbered else stage.select(stage.visible)

    def _join(self, node: JoinNode, ordered: bool) -> Stage:
        sides = []
        shows_order = ordered, ordered and node.how not in ("semi", "anti")
        for source, keys, is_ordered in zip(node.inputs, node.keys, shows_order, strict=True):
            stage = self._stage(source, is_ordered)
            stage = self._numbered(stage) if is_ordered else stage.select(stage.visible)
            by = ByHash(keys, [each.compared for each in node.key_types])
            sides.append(self._exchanged(stage, by, self._tasks))
        left, right = sides
        joined = JoinNode(left.root, right.root, *node.keys, node.how, node.suffix)
        # The left's hidden columns are now in the middle.
        hidden = [key.column for key in left.order]
        others = [column for column in range(len(joined.schema)) if column not in hidden]
        visible = len(node.schema)
        stage = Stage(joined, self._tasks, left.inputs + right.inputs)
        return stage.select(
            others[:visible] + hidden + others[visible:], len(joined.schema) - visible
        )

    def _numbered(self, stage: Stage) -> Stage:
        if stage.hidden:
            return stage
        return replace(stage, root=NumberNode(stage.root, next(self._names)), hidden=1)

    def _in_order(self, stage: Stage) -> Stage:
        return self._sorted(stage, [], None) if stage.hidden else stage

    def _sorted(self, stage: Stage, keys: Sequence[SortKey], limit: int | None) -> Stage:
        keys = [*keys, *stage.order]
        if limit is not None:
            stage = replace(stage, root=SortNode(stage.root, keys).limited(limit))
            stage = self._exchanged(stage, Partitioning(), 1)
            return replace(stage, root=SortNode(stage.root, keys).limited(limit)).select(
                stage.visible
            )
        by = ByRange([key.column for key in keys], [key.descending for key in keys])
        stage = self._exchanged(stage, by, self._tasks)
        return replace(stage, root=SortNode(stage.root, keys)).select(stage.visible)

    def _exchanged(self, stage: Stage, by: Partitioning, tasks: int) -> Stage:
        schema: pa.Schema = stage.root.schema
        carried = (i for i in range(len(schema)) if i not in by.keys and self._lazy != "never")
        lazy = frozenset(column for column in carried if is_stored_lazily(form_of(schema[column])))
        exchange = Exchange(stage, by, tasks, Layout(schema, lazy=lazy))
        scan = ScanNode(ExchangeSource(exchange.layout), is_late=True)
        return Stage(scan, tasks, (exchange,), stage.hidden)

    def _choose_columns(self, stage: Stage) -> None:
        """An exchange carries only what the stage after it would read."""
        operators = execution.lower(stage.root, self._lazy, ordered=False).operator.walk()
        read = {
            scan.source.layout.name: [column.position for column in scan.request.columns]
            for scan in operators
            if isinstance(scan, Scan) and isinstance(scan.source, ExchangeSource)
        }
        for exchange in stage.inputs:
            layout = exchange.layout
            layout.columns = sorted({*read[layout.name], *exchange.partitioning.keys})
            self._choose_columns(exchange.stage.select(layout.columns))
