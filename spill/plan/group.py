"""Grouping."""

from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from spill import metadata
from spill.errors import PlanError
from spill.operators.distinct import Distinct
from spill.operators.group import Group
from spill.operators.group.reduction import Aggregate
from spill.operators.group.summing import Count
from spill.operators.rows import POSITION
from spill.plan.aggregates import Call
from spill.plan.flow import Bundle, Column, Flow, Slot, Uses, helper_column
from spill.plan.node import Lowering, Node, listed
from spill_rowformat.parts import schema_at
from spill_rowformat.plain import form_of


class GroupNode(Node):
    def __init__(self, source: Node, keys: Sequence[int], aggregates: Mapping[str, object]) -> None:
        if not keys:
            raise PlanError("group_by needs at least one key")
        key_schema = schema_at(source.schema, keys)
        if taken := set(key_schema.names) & set(aggregates):
            raise PlanError(f"the aggregate {min(taken)!r} has the name of a key")
        calls = [Call.parse(source.schema, name, spec) for name, spec in aggregates.items()]
        picked = [call.column if call.picks_a_value else None for call in calls]
        schema = metadata.described(
            [*key_schema, *(call.result for call in calls)],
            metadata.Origin(source.schema, keys),
            metadata.Origin(source.schema, [*[None] * len(keys), *picked]),
        )
        super().__init__(metadata.of_some_rows(schema), source)
        self.keys, self._calls = keys, dict(enumerate(calls, len(keys)))
        self.aggregates = dict(aggregates)

    @property
    def unique_columns(self) -> set[int]:
        return set(range(len(self.keys)))

    @property
    def compared_columns(self) -> list[int]:
        calls = (call for call in self._calls.values() if call.function in ("min", "max"))
        return [call.column for call in calls if call.column is not None]

    def describe(self) -> str:
        source = self.inputs[0].schema
        calls = (
            f"{c.result.name} = {c.function}({'' if c.column is None else source.names[c.column]})"
            for c in self._calls.values()
        )
        return f"group by {listed(source, self.keys)}: {', '.join(calls)}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        calls = {position: call for position, call in self._calls.items() if position in uses}
        inputs = [(call.column, call) for call in calls.values() if call.column is not None]
        read = [*self.keys, *(column for column, call in inputs if not call.only_carries)]
        # Each is aggregated by itself, so each gets lazy rows of its own.
        carried = {column: (self, column) for column, _ in inputs if column not in read}
        below = {**carried, **dict.fromkeys(read, self)}
        flow = self.inputs[0].lower_in_order(
            lowering, below, ordered or self.shows_order(calls.values())
        )
        flow.pack_carried(carried, read, lowering.lazy, "group")
        flow.read(read, "group")
        keys = [flow.columns[key] for key in self.keys]

        marks = {}
        for column in {column for column, call in inputs if call.function == "count_distinct"}:
            pairs = [flow.index(each) for each in (*keys, flow.columns[column])]
            flow.operator, marks[column] = (
                Distinct(flow.operator, pairs, marks=True),
                len(flow.slots),
            )
            flow.slots.append(helper_column(flow.operator.schema[-1]))

        result = Flow(flow.operator, list(keys), dict(enumerate(keys)))
        aggregates = []
        for position, call in calls.items():
            aggregate, made, slot = self._lower_call(lowering, flow, call, marks)
            aggregates.append(aggregate)
            result.columns[position] = made
            result.slots.append(slot)
        group = Group(
            flow.operator, list(map(flow.index, keys)), aggregates, ordered, self._describe_key
        )
        result.operator, result.is_in_order = group, lambda: group.is_in_order
        if ordered:
            result.position = helper_column(POSITION)
            result.slots.append(result.position)
        result.keep(uses)
        return result

    def _lower_call(
        self, lowering: Lowering, flow: Flow, call: Call, marks: dict[int, int]
    ) -> tuple[Aggregate, Column, Slot]:
        source = None if call.column is None else flow.columns[call.column]
        column = lowering.new_column(call.result, call.result_form(source.form if source else None))
        column.note("made by group")
        if source is None or call.column is None:
            return Count(), column, column
        slot = flow.slot_of(source)
        index, column.was_packed = flow.index(slot), isinstance(slot, Bundle)
        if call.function == "count_distinct":
            return Count(index, marks[call.column]), column, column
        field = flow.operator.schema[index].with_name(source.name)
        aggregate = call.aggregate(index, field, column.form.plain_type, column.was_packed)
        return aggregate, column, Bundle([column], [column]) if column.was_packed else column

    def shows_order(self, calls: Iterable[Call] | None = None) -> bool:
        """Besides first, last and list: which of two equal zeros or NaNs stands for both."""
        calls = self._calls.values() if calls is None else calls
        inputs = [(call.column, call) for call in calls if call.column is not None]
        chosen = [
            *self.keys,
            *(column for column, call in inputs if call.function in ("min", "max")),
        ]
        forms = (form for index in chosen for form in form_of(self.inputs[0].schema[index]).walk())
        return any(call.only_carries for _, call in inputs) or any(
            pa.types.is_floating(f.type) for f in forms
        )

    def _describe_key(self, key: pa.RecordBatch) -> str:
        pairs = zip(self.schema.names, key.columns, strict=False)
        return "the group " + ", ".join(f"{name}={values[0]!s:.80}" for name, values in pairs)
