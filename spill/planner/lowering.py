"""The choice of operators for each node."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import pyarrow as pa

from spill.execution import distinct, group_head, join, partition, picking, rows, scan, sort
from spill.execution.exchange.routing import Broadcast, ByRange
from spill.execution.exchange.stages import Count, Sample, Send, Stage
from spill.execution.join import asof
from spill.execution.operator import Operator
from spill.execution.packing import Select
from spill.execution.text_scan import TextScan
from spill.formats.reading import Meter, Wanted
from spill.logical.asof import AsofJoin
from spill.logical.computing import Extension, MapBatches
from spill.logical.concat import Concat
from spill.logical.exploding import Explode
from spill.logical.grouping import Aggregate, Distinct, GroupHead
from spill.logical.join import Join
from spill.logical.node import Node, Origin
from spill.logical.ordering import Shuffle, Sort
from spill.logical.rows import Filter, Project, Slice
from spill.logical.scan import Scan
from spill.logical.sharing import Counted, Share
from spill.logical.spreading import Exchange, InOrder, Number, Partition, PartitionByValue
from spill.planner import reshaping
from spill.planner.aggregation import lower_aggregate
from spill.planner.detector import (
    Bundle,
    Column,
    Left,
    PartialPlan,
    Readers,
    Slot,
    helper_column,
)
from spill.planner.receiving import received, share_hot_keys
from spill.planner.unused import only
from spill.sources.request import Request
from spill.sources.texts import TextSource
from spill_rowformat.parts import schema_at
from spill_rowformat.plain import PlainSchema, converter_of
from spill_rowformat.plain.repeats import OrderedDictionaryConverter

_NOBODY = "nobody"

_Keys = Sequence[tuple[int, bool]]


class Lowering:
    """One pass over a plan, and what it finds. It numbers stages the same way every time."""

    def __init__(self, lazy: str) -> None:
        self._lazy = lazy
        self.columns: list[Column] = []
        self.unread: list[str] = []
        self.stages: list[Stage] = []
        """Those that must run before the last."""
        self._sent: dict[Node, tuple[Send, PartialPlan]] = {}

    def in_order(self, node: Node, readers: Readers) -> PartialPlan:
        (plan := self._lowered(node, readers)).restore_order()
        return plan

    def _lowered(self, node: Node, readers: Readers) -> PartialPlan:
        match node:
            case Scan():
                return self._scan(node)
            case Project():
                return self._project(node, readers)
            case Filter():
                plan = self._lowered(node.input, _readers_below(node, readers))
                columns = plan.read(node.predicate.columns, "filter")
                plan.add(rows.Filter(plan.operator, node.predicate, columns), node.describe())
            case Slice():
                plan = self.in_order(node.input, readers)
                plan.add(rows.Slice(plan.operator, node.rows), node.describe())
            case Sort():
                return self._sort(node, readers)
            case Shuffle():
                plan = self._held(node, readers, "shuffle")
                ranked = rows.Number(plan.operator, node.seed)
                key = len(plan.slots), False
                plan.add(_sorted(ranked, [key], node.limit, "shuffle"), node.describe())
                plan.slots.append(helper_column(ranked.schema[-1]))
                plan.keep(plan.columns)
            case Distinct():
                return self._distinct(node, readers)
            case Aggregate():
                # Each carried column is aggregated by itself, so each gets lazy rows of its own.
                below = [
                    node if c in node.reads[0] else (node, c) for c in range(len(node.input.schema))
                ]
                plan = self._lowered(node.input, below)
                plan.fetch(plan.columns)
                if not _groups_in_any_order(node):
                    plan.restore_order()
                plan.pack_carried(below, node.reads[0], self._lazy, "group")
                plan = lower_aggregate(node, plan)
                self.columns += plan.columns[len(node.keys) :]
            case GroupHead():
                return self._group_head(node, readers)
            case AsofJoin():
                return self._asof(node, readers)
            case Join():
                return self._join(node, readers)
            case Partition():
                plan = self._held(node, readers, "partition")
                keys = plan.read(node.keys, "partition")
                plan.add(partition.Partition(plan.operator, keys, node.partitions), node.describe())
            case PartitionByValue():
                return self._partition_by_value(node, readers)
            case Extension():
                plan = self._lowered(node.input, _readers_below(node, readers))
                plan = reshaping.lower_extension(node, plan)
                self.columns += plan.columns[len(node.input.schema) :]
            case MapBatches():
                plan = self.in_order(node.input, _readers_below(node, readers))
                self.columns += (plan := reshaping.lower_map(node, plan)).columns
            case Explode():
                plan = self.in_order(node.input, _readers_below(node, readers))
                self.columns.append(reshaping.lower_explode(node, plan).columns[node.column])
            case Concat():
                return self._concat(node, readers)
            case Number():
                return self._number(node, readers)
            case Counted():
                return self._lowered(node.input, readers)
            case InOrder():
                return self.in_order(node.input, readers)
            case Share():
                plan, count = self.in_order(node.input, readers[:-1]), node.input.row_count or 0
                own = picking.shuffled_to(plan.operator, node.seed, count, node.places)
                plan.add(own, node.describe())
                plan.columns.append(rank := helper_column(node.schema[-1]))
                plan.slots.append(rank)
            case _:
                assert isinstance(node, Exchange)
                return self._exchange(node, readers)
        return plan

    def _held(self, node: Node, readers: Readers, name: str, side: int = 0) -> PartialPlan:
        """An input of an operator that holds rows."""
        below = _readers_below(node, readers, side)
        plan = self.in_order(node.inputs[side], below)
        plan.fetch([] if node.takes_addresses else plan.columns)
        plan.pack_carried(below, node.reads[side], self._lazy, name)
        return plan

    def _aside(self, node: Node, columns: Sequence[int]) -> PartialPlan:
        """Some columns of a node that also runs whole, as arrays. The plan's story omits them."""
        aside = Lowering(self._lazy)
        aside.stages, aside._sent = self.stages, self._sent
        plan = aside.in_order(only(node, columns), [node] * len(columns))
        plan.arrange_output(())
        return plan

    def _scan(self, node: Scan) -> PartialPlan:
        source, stored_count = node.source, len(node.source.schema)
        fields = [*source.schema, node.number_field]
        probed = {position for condition in node.conditions for position in condition.columns}
        needed = sorted({*node.columns, *probed})
        source.check_readable(needed)
        columns = {p: Column(fields[p].name, converter_of(fields[p])) for p in needed}
        self.columns += columns.values()
        self.unread += [fields[p].name for p in range(stored_count) if p not in columns]
        is_eager = self._lazy == "never" or (node.conditions and not node.is_late)
        lazy = frozenset() if is_eager else source.lazy_columns - probed
        for position, column in columns.items():
            if position in probed:
                column.note("read by the scan's filter")
            elif node.conditions and node.is_late:
                column.note("read only where the filter matches")
            if position in lazy:
                column.was_packed = True
                column.note("stored as lazy rows")

        wanted = {
            p: Wanted(p, fields[p], column.converter, p in lazy, p in node.left)
            for p, column in columns.items()
        }
        request = Request(
            [wanted[position] for position in node.columns if position < stored_count],
            [wanted[position] for position in probed],
            node.conditions,
            node.rows,
            node.is_late,
            is_numbered=stored_count in columns,
            ranks=node.ranks,
            meter=node.meter or Meter(),
        )
        given = [columns[position] for position in node.columns]
        slots: list[Slot] = [Bundle([c], [c]) if c.was_packed else c for c in given]
        for place, (position, column) in enumerate(zip(node.columns, given, strict=True)):
            if position in node.left:
                slots[place] = Left(column, source.payload(wanted[position]), slots[place])
                column.was_left = True
                column.note("left in the file, and fetched by its address")
        if isinstance(source, TextSource):
            plan = PartialPlan(TextScan(source, request), slots, given)
        else:
            plan = PartialPlan(scan.Scan(source, request, node.splits), slots, given)
        plan.operator.label = node.describe()
        return plan

    def _project(self, node: Project, readers: Readers) -> PartialPlan:
        plan = self._lowered(node.input, _readers_below(node, readers))
        plan.keep([plan.columns[column] for column in node.columns])
        if list(node.names) != node.input.schema.names:
            plan.add(Select(plan.operator, range(len(plan.slots))), node.describe())
        return plan

    def _sort(self, node: Sort, readers: Readers) -> PartialPlan:
        return self._in_key_order(
            node, readers, "sort", lambda source, keys: _sorted(source, keys, node.limit, "sort")
        )

    def _group_head(self, node: GroupHead, readers: Readers) -> PartialPlan:
        def head(source: Operator, keys: _Keys) -> Operator:
            groups, order = [c for c, _ in keys[: len(node.keys)]], keys[len(node.keys) :]
            return group_head.GroupHead(source, groups, order, node.count)

        return self._in_key_order(node, readers, "head", head)

    def _in_key_order(
        self, node: Node, readers: Readers, name: str, make: Callable[[Operator, _Keys], Operator]
    ) -> PartialPlan:
        plan = self._lowered(node.input, below := _readers_below(node, readers))
        plan.pack_carried(below, node.reads[0], self._lazy, name)
        descending = [key.descending for key in node.order]
        keys = list(zip(plan.read(node.reads[0], name), descending, strict=True))
        if plan.position is not None:  # Breaking ties by it saves a sort of its own.
            keys.append((plan.index(plan.position), False))
        plan.add(make(plan.operator, keys), node.describe())
        plan.position = None
        plan.keep(plan.columns)
        return plan

    def _distinct(self, node: Distinct, readers: Readers) -> PartialPlan:
        read, key_count = node.reads[0], len(node.keys)
        if can_read_again(node.input) and len(set(read)) < len(node.schema):
            once = sorted(set(read))
            first, plan = self._aside(node.input, once), self.in_order(node.input, readers)
            columns, second = list(map(once.index, read)), plan.operator
            for position, column in enumerate(plan.columns):
                column.note("read by distinct" if position in read else "read after distinct")
        else:
            first = plan = self._held(node, readers, "distinct")
            columns, second = plan.read(read, "distinct"), None
        order = list(
            zip(columns[key_count:], (key.descending for key in node.order_by), strict=True)
        )
        keys, keeps_last = columns[:key_count], node.keep == "last"
        plan.add(
            distinct.Distinct(first.operator, keys, order, keeps_last, rows=second), node.describe()
        )
        return plan

    def _join(self, node: Join, readers: Readers) -> PartialPlan:
        left, right = (self._held(node, readers, "join", side) for side in (0, 1))
        share_hot_keys(node, (left, right))
        operator = join.Join(
            keys=(left.read(node.keys[0], "join"), right.read(node.keys[1], "join")),
            inputs=(left.operator, right.operator),
            key_types=node.key_types,
            how=node.how,
            ordered=node.is_order_seen,
            expected_bytes=(node.inputs[0].expected_bytes, node.inputs[1].expected_bytes),
        )
        operator.label = node.describe()
        slots = left.slots + ([] if node.how in ("semi", "anti") else right.slots)
        columns = left.columns + [right.columns[column] for column in node.right_names]
        for own, other in zip(*node.keys, strict=True) if node.merges_keys else ():
            columns[own] = _merged(left.columns[own], right.columns[other], node.schema[own])
            slots.append(columns[own])
        plan = PartialPlan(operator, slots, columns, in_order_below=lambda: operator.in_order_below)
        if node.is_order_seen:
            plan.position = helper_column(rows.POSITION)
            slots.append(plan.position)
        plan.keep(columns)
        return plan

    def _asof(self, node: AsofJoin, readers: Readers) -> PartialPlan:
        left, right = (self._held(node, readers, "join", side) for side in (0, 1))
        share_hot_keys(node, (left, right))
        keys = left.read(node.keys[0], "join"), right.read(node.keys[1], "join")
        types, is_forward = [each.compared for each in node.key_types], node.direction == "forward"
        operator = asof.AsofJoin(
            (left.operator, right.operator), keys, types, is_forward, node.tolerance
        )
        operator.label, position = node.describe(), helper_column(rows.POSITION)
        columns = left.columns + [right.columns[column] for column in node.right_names]
        plan = PartialPlan(operator, [*left.slots, position, *right.slots], columns)
        plan.position = position if node.is_order_seen else None
        plan.keep(columns)
        return plan

    def _partition_by_value(self, node: PartitionByValue, readers: Readers) -> PartialPlan:
        if is_grouped := node.is_grouped_already:
            plan = self.in_order(node.input, _readers_below(node, readers))
            plan.fetch(plan.columns)
        else:
            plan = self._held(node, readers, "partition")
        plan.read(node.keys, "partition")
        keys = [plan.columns[key] for key in node.keys]
        plan.arrange([*(others := [slot for slot in plan.slots if slot not in keys]), *keys])
        schema = PlainSchema(schema_at(node.input.schema, node.keys), [k.converter for k in keys])
        plan.add(partition.PartitionByValue(plan.operator, schema, is_grouped), node.describe())
        plan.slots, plan.columns = others, [plan.columns[column] for column in node.columns]
        return plan

    def _concat(self, node: Concat, readers: Readers) -> PartialPlan:
        parts = []
        for side, places in zip(node.inputs, node.places, strict=True):
            own = dict(zip(places, readers, strict=True))
            parts.append(self.in_order(side, [own[column] for column in range(len(side.schema))]))
        self.columns += (plan := reshaping.lower_concat(node, parts)).columns
        return plan

    def _number(self, node: Number, readers: Readers) -> PartialPlan:
        plan, count = self.in_order(node.input, readers[:-1]), None
        # A row's place in a shuffle depends on its position among the rows of all tasks.
        if node.seed is not None and (tasks := node.distribution.tasks) > 1:
            counted = self._aside(node.input, []).operator
            self.stages.append(count := Count(len(self.stages), counted, tasks))
        numbered = rows.NumberOnward(plan.operator, node.seed, count.number if count else None)
        plan.add(numbered, node.describe())
        plan.columns.append(column := helper_column(node.schema[-1]))
        plan.slots.append(column)
        return plan

    def _exchange(self, node: Exchange, readers: Readers) -> PartialPlan:
        is_first = node.input not in self._sent
        if is_first:
            self._sent[node.input] = self._send(node, readers)
        return received(node, *self._sent[node.input], is_first)

    def _send(self, node: Exchange, readers: Readers) -> tuple[Send, PartialPlan]:
        plan = self._held(node, readers, "exchange")
        senders = node.input.distribution.tasks
        sample = None
        if isinstance(node.routing, ByRange) and node.tasks > 1:
            keys = self._aside(node.input, node.keys).operator
            self.stages.append(sample := Sample(len(self.stages), keys, senders, node.routing))
        places = plan.read(node.keys, "exchange")
        lazy = [place for place, slot in enumerate(plan.slots) if isinstance(slot, Bundle)]
        converters = [converter for column in plan.columns for converter in column.converters]
        send = Send(
            len(self.stages),
            plan.operator,
            senders,
            places,
            node.routing,
            1 if isinstance(node.routing, Broadcast) else node.tasks,
            lazy,
            converters,
            sample,
        )
        self.stages.append(send)
        return send, plan


def _sorted(
    source: Operator, keys: Sequence[tuple[int, bool]], limit: int | None, name: str
) -> Operator:
    operator = sort.Sort(source, keys, limit, name)
    return operator if limit is None else rows.Slice(operator, range(limit))


def _readers_below(node: Node, readers: Readers, side: int = 0) -> Readers:
    below: list[Hashable] = [_NOBODY] * len(node.inputs[side].schema)
    for origin, reader in zip(node.origins, readers, strict=True):
        if origin and origin.input == side:
            below[origin.column] = reader
    for column in node.reads[side]:
        below[column] = node
    return below


def can_read_again(node: Node) -> bool:
    """Whether some columns can be read now and others later, for just the same rows."""
    if isinstance(node, Project | Filter):
        return can_read_again(node.input)
    return isinstance(node, Scan) and node.source.can_filter


def _groups_in_any_order(node: Aggregate) -> bool:
    """Whether the positions of its input's rows are all that it needs of their order."""
    below, keys = node.input, [Origin(0, key) for key in node.keys]
    while isinstance(below, Project | Filter | Extension):
        keys, below = list(filter(None, (below.origins[c] for _, c in keys))), below.input
    # A left row's matches share its position, so they must all be in one group.
    from_left = [key for key in keys if (own := below.origins[key.column]) and own.input == 0]
    if isinstance(below, Join) and len(from_left) < len(node.keys):
        return False
    return not replace(node, is_order_seen=False).shows_order[0]


def _merged(left: Column, right: Column, field: pa.Field) -> Column:
    if left.converter.type != right.converter.type:
        return Column(left.name, converter_of(field))
    for one, other in zip(left.converter.walk(), right.converter.walk(), strict=True):
        if isinstance(one, OrderedDictionaryConverter) and isinstance(
            other, OrderedDictionaryConverter
        ):
            other.share_order_with(one)
    return Column(left.name, left.converter)
