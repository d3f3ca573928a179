"""Puts exchanges into a plan, so that each node can run as many tasks.

Rows keep their order within a task, but a hash exchange loses it between tasks. Where that will
show, rows are numbered first, and the numbers travel as hidden last columns until a sort uses them.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from spill.execution.exchange.routing import ByHash, ByRange, Routing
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
from spill.logical.spreading import Exchange, Number, Partition, PartitionByValue
from spill.planner.pushdown import sliced
from spill.sources.texts import TextSource
from spill_rowformat.plain import PlainSchema

# Tasks spill for themselves, so their number follows the size of the cluster and not of the data.
TASKS_PER_WORKER = 4
LEAST_TASK_BYTES = 32_000_000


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
                return self._grouped(node, node.keys).under(node)
            case Aggregate():
                rows = self._grouped(node, node.keys)
                firsts = [Aggregation("first", c, rows.node.schema[c]) for c, _ in rows.order]
                return rows.under(replace(node, aggregations=[*node.aggregations, *firsts]))
            case GroupHead():
                return self._group_head(node)
            case AsofJoin():
                return self._asof(node)
            case Join():
                return self._join(node)
        assert isinstance(node, Partition | PartitionByValue)
        routing = ByHash()
        if isinstance(node, Partition):
            types = hashed_types(PlainSchema(node.schema).plain, node.keys)
            routing = ByHash(types, node.partitions)
        before = self._rows(node.input)
        rows = _sorted_in_each_task(before.exchanged(node.keys, routing, self._tasks))
        return rows.without_hidden().under(node)

    def _splits(self, scan: Scan) -> list[range]:
        """Stretches of its source that can be read apart, if there are several."""
        if not scan.source.can_filter or not (rows := scan.stretch):
            return []
        count, near = (
            self._cluster.task_count(scan.expected_bytes or 0),
            scan.source.group_start_near,
        )
        cuts = {near(rows[len(rows) * task // count]) for task in range(1, count)}
        edges = sorted({rows.start, *(cut for cut in cuts if cut in rows), rows.stop})
        return list(itertools.starmap(range, itertools.pairwise(edges))) if len(edges) > 2 else []

    def _grouped(self, node: Node, keys: Sequence[int]) -> _Rows:
        """Its input, with equal keys in one task; and in order there, if that will show."""
        before = self._rows(node.input)
        rows = before.numbered() if node.is_order_seen else before
        if not (together := before.node.distribution.keys) or not together <= set(keys):
            rows = rows.exchanged(keys, ByHash(), self._tasks)
        rows = _sorted_in_each_task(rows) if before.hidden else rows
        return rows if node.is_order_seen else rows.without_hidden()

    def _join(self, node: Join) -> _Rows:
        routing, sides = ByHash([each.compared for each in node.key_types]), []
        for side, keys, is_seen in zip(node.inputs, node.keys, node.shows_order, strict=True):
            rows = self._rows(side).numbered() if is_seen else self._rows(side).without_hidden()
            sides.append(rows.exchanged(keys, routing, self._tasks))
        left, right = sides
        names = {**node.right_names, **{column: "position" for column, _ in right.order}}
        joined = replace(node, inputs=(left.node, right.node), right_names=names)
        # The left's hidden columns are now in the middle.
        hidden, visible = [key.column for key in left.order], len(node.schema)
        others = [column for column in range(len(joined.schema)) if column not in hidden]
        moved = Project.of(joined, others[:visible] + hidden + others[visible:])
        return _Rows(moved, len(joined.schema) - visible)

    def _asof(self, node: AsofJoin) -> _Rows:
        routing, sides = ByHash([each.compared for each in node.key_types[:-1]]), []
        for side, (*by, _), is_seen in zip(
            node.inputs, node.keys, (node.is_order_seen, False), strict=True
        ):
            rows = self._rows(side).numbered() if is_seen else self._rows(side)
            sides.append(rows.exchanged(by, routing, self._tasks) if by else rows.gathered())
        left, right = sides[0], _sorted_in_each_task(sides[1]).without_hidden()
        joined = _Rows(replace(node, inputs=(left.node, right.node)), left.hidden)
        return joined.with_hidden_last(len(left.visible))

    def _group_head(self, node: GroupHead) -> _Rows:
        """Each task first drops what it can. Ranges of keys then put the groups in order."""
        rows = self._rows(node.input)
        head = replace(node, order_by=[*node.order_by, *rows.order])
        if rows.node.distribution.tasks > 1:
            routing = ByRange([False] * len(node.keys))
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
