"""Puts exchanges into a plan, so that each node can run as many tasks.

Rows keep their order within a task, but a hash exchange loses it between tasks. Where that will
show, rows are numbered first, and the numbers travel as hidden last columns until a sort uses them.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from spill.execution.exchange.routing import Broadcast, ByHash, ByRange, Routing
from spill.execution.partition import hashed_types
from spill.logical.aggregates import Aggregation
from spill.logical.asof import AsofJoin
from spill.logical.computing import Extension, MapBatches
from spill.logical.concat import Concat
from spill.logical.exploding import Explode
from spill.logical.grouping import Aggregate, Distinct, GroupHead
from spill.logical.join import Join
from spill.logical.names import SortKey
from spill.logical.node import Node
from spill.logical.ordering import Shuffle, Sort
from spill.logical.rows import Filter, Project, Slice
from spill.logical.scan import Scan
from spill.logical.spreading import Exchange, InOrder, Number, Partition, PartitionByValue
from spill.planner.partials import halves_of
from spill.planner.pushdown import sliced
from spill.sources.texts import TextSource
from spill_rowformat.plain import PlainSchema

# Tasks spill for themselves, so their number follows the size of the cluster and not of the data.
TASKS_PER_WORKER = 4
LEAST_TASK_BYTES = 32_000_000
# Every task reads all of a side that is broadcast, so it must cost little beside a task's own rows.
MAX_BROADCAST_BYTES = 16_000_000


class Cluster(NamedTuple):
    workers: int
    writes_one_file: bool = False

    def task_count(self, nbytes: int) -> int:
        count = min(nbytes // LEAST_TASK_BYTES + 1, TASKS_PER_WORKER * self.workers)
        return count - count % self.workers if count > self.workers else count


class _Rows(NamedTuple):
    node: Node
    hidden: int = 0
    """How many of its last columns give the rows' order. With none, they are in order."""

    @property
    def visible(self) -> range:
        return range(len(self.node.schema) - self.hidden)

    @property
    def order(self) -> list[SortKey]:
        return [
            SortKey(column, False) for column in range(len(self.visible), len(self.node.schema))
        ]

    def without_hidden(self) -> "_Rows":
        return _Rows(Project.of(self.node, self.visible)) if self.hidden else self

    def with_hidden_last(self, start: int) -> "_Rows":
        """For those that are still at this place, before the columns that a node has added."""
        count, stop = len(self.node.schema), start + self.hidden
        columns = [*range(start), *range(stop, count), *range(start, stop)]
        return self._replace(node=Project.of(self.node, columns)) if self.hidden else self

    def numbered(self) -> "_Rows":
        return self if self.hidden else _Rows(Number((self.node,)), 1)

    def under(self, node: Node) -> "_Rows":
        return self._replace(node=node.over(self.node))

    def exchanged(self, keys: Sequence[int], routing: Routing, tasks: int) -> "_Rows":
        if tasks == self.node.distribution.tasks == 1:
            return self
        return self._replace(node=Exchange((self.node,), keys, routing, tasks))

    def broadcast_to(self, other: "_Rows") -> "_Rows":
        return self.exchanged((), Broadcast(), other.node.distribution.tasks)

    def aggregated(self, node: Aggregate) -> "_Rows":
        """Each group takes its place from its first row."""
        firsts = [Aggregation("first", c, self.node.schema[c]) for c, _ in self.order]
        return self.under(replace(node, aggregations=[*node.aggregations, *firsts]))

    def gathered(self) -> "_Rows":
        return self.exchanged((), Routing(), 1)


def distribute(root: Node, cluster: Cluster) -> Node:
    """The tasks of the result have its rows in order, so far as that is seen."""
    distributor = _Distributor(root, cluster)
    rows = distributor.in_order(root)
    return (rows.gathered() if cluster.writes_one_file else rows).node


class _Distributor:
    def __init__(self, root: Node, cluster: Cluster) -> None:
        scans = (node for node in root.walk() if isinstance(node, Scan))
        self._cluster = cluster
        self._tasks = cluster.task_count(sum(scan.expected_bytes or 0 for scan in scans))

    def in_order(self, node: Node) -> _Rows:
        rows = self._rows(node)
        return self._sorted(rows, [], None) if rows.hidden else rows

    def _rows(self, node: Node) -> _Rows:
        match node:
            case Scan(source=TextSource() as text):
                parts = text.divided(self._cluster.task_count(text.decoded_bytes or 0))
                scans = [replace(node, source=part) for part in parts]
                whole = replace(Concat.of(scans, False), is_spread=True) if parts[1:] else node
                return _Rows(whole)
            case Scan():
                return _Rows(replace(node, splits=self._splits(node)))
            case Project():
                rows = self._rows(node.input)
                hidden = Project.of(rows.node, [key.column for key in rows.order])
                columns, names = [*node.columns, *hidden.columns], [*node.names, *hidden.names]
                return rows._replace(node=Project((rows.node,), columns, names))
            case Filter():
                return self._rows(node.input).under(node)
            case Extension():
                rows = self._rows(node.input).under(node)
                return rows.with_hidden_last(len(node.input.schema))
            case MapBatches() | Explode() | Number():
                return self.in_order(node.input).under(node)
            case Concat():
                inputs = tuple(self.in_order(each).node for each in node.inputs)
                return _Rows(replace(node, inputs=inputs, is_spread=True))
            case Slice():
                first = _Rows(sliced(self.in_order(node.input).node, range(node.rows.stop)))
                return first.gathered().under(node)
            case Sort():
                return self._sorted(self._rows(node.input), node.keys, node.limit)
            case Shuffle():
                ranked = Number((self.in_order(node.input).node,), node.seed)
                return self._sorted(_Rows(ranked, 1), [], node.limit)
            case Distinct():
                return self._distinct(node)
            case Aggregate():
                return self._aggregate(node)
            case GroupHead():
                return self._group_head(node)
            case AsofJoin():
                return self._asof(node)
            case Join():
                return self._join(node)
            case PartitionByValue():
                return self._by_value(node)
        assert isinstance(node, Partition)
        routing = ByHash(hashed_types(PlainSchema(node.schema).plain, node.keys), node.partitions)
        rows = self._rows(node.input).exchanged(node.keys, routing, self._tasks)
        return _sorted_in_each_task(rows).without_hidden().under(node)

    def _by_value(self, node: PartitionByValue) -> _Rows:
        """By ranges, so that the folder of a common value is written by several tasks in turn."""
        rows = self._rows(node.input)
        if rows.hidden or not node.over(rows.node).is_grouped_already:
            keys = [*node.keys, *(key.column for key in rows.order)]
            rows = rows.exchanged(keys, ByRange([False] * len(keys)), self._tasks)
        return _sorted_in_each_task(rows).without_hidden().under(node)

    def _splits(self, scan: Scan) -> list[range]:
        """Stretches of its source that can be read apart, if there are several."""
        if not scan.source.can_filter or not (rows := scan.stretch):
            return []
        count = self._cluster.task_count(scan.expected_bytes or 0)
        near = scan.source.group_start_near
        cuts = {near(rows[len(rows) * task // count]) for task in range(1, count)}
        edges = sorted({rows.start, *(cut for cut in cuts if cut in rows), rows.stop})
        return list(itertools.starmap(range, itertools.pairwise(edges))) if len(edges) > 2 else []

    def _is_scattered(self, rows: _Rows, keys: Sequence[int]) -> bool:
        """Whether equal keys need an exchange to come together."""
        tasks, together = rows.node.distribution
        return max(tasks, self._tasks) > 1 and not (together and together <= set(keys))

    def _grouped(self, before: _Rows, keys: Sequence[int], is_order_seen: bool) -> _Rows:
        """With equal keys in one task; and in order there, if that will show."""
        rows = before.numbered() if is_order_seen else before
        if self._is_scattered(before, keys):
            rows = rows.exchanged(keys, ByHash(), self._tasks)
        rows = _sorted_in_each_task(rows) if before.hidden else rows
        return rows if is_order_seen else rows.without_hidden()

    def _distinct(self, node: Distinct) -> _Rows:
        rows = self._rows(node.input)
        if self._is_scattered(rows, node.keys):
            if node.keep == "first":
                rows = rows.under(replace(node, order_by=[*node.order_by, *rows.order]))
            else:  # As an ordering column, a null position would lose, and not come last.
                rows = _sorted_in_each_task(rows).under(node)
        return self._grouped(rows, node.keys, node.is_order_seen).under(node)

    def _aggregate(self, node: Aggregate) -> _Rows:
        rows = self._rows(node.input)
        rows = rows if node.shows_order[0] else rows.without_hidden()
        halves = halves_of(node, not rows.hidden) if self._is_scattered(rows, node.keys) else None
        if halves is None:
            return self._grouped(rows, node.keys, node.is_order_seen).aggregated(node)
        interleaves = bool(rows.hidden) or (halves.has_more_keys and node.shows_order[0])
        rows = _sorted_in_each_task(rows)
        rows = rows.numbered() if node.is_order_seen or interleaves else rows
        rows = rows.aggregated(halves.partial).exchanged(halves.final.keys, ByHash(), self._tasks)
        rows = _sorted_in_each_task(rows) if interleaves else rows
        return (rows if node.is_order_seen else rows.without_hidden()).aggregated(halves.final)

    def _join(self, node: Join) -> _Rows:
        sides = [
            self._rows(side) if is_seen else self._rows(side).without_hidden()
            for side, is_seen in zip(node.inputs, node.shows_order, strict=True)
        ]
        if _small_side(node) == 1 and node.is_order_seen and not sides[0].hidden:
            small = _sorted_in_each_task(sides[1].broadcast_to(sides[0])).without_hidden()
            return _Rows(InOrder((node.over(sides[0].node, small.node),)))
        pairs = zip(sides, node.shows_order, strict=True)
        sides = [side.numbered() if is_seen else side for side, is_seen in pairs]
        (left, right), divided = self._brought_together(node, sides, len(node.key_types))
        names = {**node.right_names, **{column: "position" for column, _ in right.order}}
        joined = replace(node.over(left.node, right.node), right_names=names, divided_sides=divided)
        # The left's hidden columns are now in the middle.
        hidden, visible = [key.column for key in left.order], len(node.schema)
        others = [column for column in range(len(joined.schema)) if column not in hidden]
        moved = Project.of(joined, others[:visible] + hidden + others[visible:])
        return _Rows(moved, len(joined.schema) - visible)

    def _asof(self, node: AsofJoin) -> _Rows:
        left, right = map(self._rows, node.inputs)
        sides = [left.numbered() if node.is_order_seen else left, right]
        (left, right), divided = self._brought_together(node, sides, len(node.key_types) - 1)
        right = _sorted_in_each_task(right).without_hidden()
        joined = replace(node.over(left.node, right.node), divided_sides=divided)
        return _Rows(joined, left.hidden).with_hidden_last(len(left.visible))

    def _brought_together(
        self, node: Join, sides: Sequence[_Rows], key_count: int
    ) -> tuple[Sequence[_Rows], Sequence[int]]:
        """So that rows meet whose first keys are equal; and the sides that may then be divided."""
        if (small := _small_side(node)) is not None:
            sent = sides[small].broadcast_to(large := sides[1 - small])
            return (large, sent) if small else (sent, large), ()
        if not key_count:
            return [side.gathered() for side in sides], ()
        routing = ByHash([each.compared for each in node.key_types[:key_count]])
        pairs = zip(sides, node.keys, strict=True)
        sides = [side.exchanged(keys[:key_count], routing, self._tasks) for side, keys in pairs]
        return sides, node.divisible_sides if self._tasks > 1 else ()

    def _group_head(self, node: GroupHead) -> _Rows:
        """Each task first drops what it can. Ranges of keys then put the groups in order."""
        rows = self._rows(node.input)
        head = replace(node, order_by=[*node.order_by, *rows.order])
        if rows.node.distribution.tasks > 1:
            routing = ByRange([False] * len(node.keys), splits_ties=False)
            rows = rows.under(head).exchanged(node.keys, routing, self._tasks)
        return rows.under(head).without_hidden()

    def _sorted(self, rows: _Rows, keys: Sequence[SortKey], limit: int | None) -> _Rows:
        sort = Sort((rows.node,), [*keys, *rows.order], limit=limit)
        if limit is None:
            routing = ByRange([key.descending for key in sort.keys])
            rows = rows.exchanged(sort.reads[0], routing, self._tasks)
        elif rows.node.distribution.tasks > 1:
            rows = rows.under(sort).gathered()
        return rows.under(sort).without_hidden()


def _sorted_in_each_task(rows: _Rows) -> _Rows:
    return rows._replace(node=Sort((rows.node,), rows.order)) if rows.hidden else rows


def _small_side(node: Join) -> int | None:
    """One that is better sent whole to every task of the other, which then stays where it is."""
    sizes = [
        math.inf if each.expected_bytes is None else each.expected_bytes for each in node.inputs
    ]
    fitting = [1 - large for large in node.divisible_sides if sizes[1 - large] <= sizes[large]]
    return next((side for side in fitting if sizes[side] <= MAX_BROADCAST_BYTES), None)
