"""The operators of a grouping, and what computes each aggregate function."""

import functools
from dataclasses import dataclass
from typing import cast

import pyarrow as pa

from spill.execution.distinct import Distinct
from spill.execution.group import HashAggregate
from spill.execution.group.choosing import Collect, Earliest, First, Last, Least
from spill.execution.group.halves import Final, Partial
from spill.execution.group.ordered_list import CollectInOrder
from spill.execution.group.reduction import Accumulator
from spill.execution.group.summing import Count, ExactSum, FloatSum, VectorSum
from spill.execution.rows import POSITION, Stamp
from spill.logical.aggregates import Aggregation
from spill.logical.grouping import Aggregate
from spill.planner.detector import Bundle, Column, PartialPlan, Slot, helper_column
from spill_rowformat.plain import Converter, converter_of
from spill_rowformat.plain.nested import NestedConverter


@dataclass(eq=False, kw_only=True)
class State(Column):
    """Of a partial aggregate. It brings the final one all that is needed to finish it."""

    whole: Accumulator
    result: Column

    @property
    def converters(self) -> list[Converter]:
        return [self.converter, self.result.converter]


def lower_aggregate(node: Aggregate, below: PartialPlan) -> PartialPlan:
    below.read(node.reads[0], "group")
    keys, marks = [below.columns[key] for key in node.keys], {}
    for counted in sorted(set(node.columns_of(lambda each: each.function == "count_distinct"))):
        pairs = [below.index(each) for each in (*keys, below.columns[counted])]
        below.add(
            Distinct(below.operator, pairs, marks=True),
            f"mark the first of each {below.columns[counted].name} in a group",
        )
        marks[counted] = len(below.slots)
        below.slots.append(helper_column(below.operator.schema[-1]))

    columns, slots, accumulators = list(keys), list[Slot](keys), []
    for each in node.aggregations:
        accumulator, column = _in_its_phase(each, below, marks)
        column.note("made by group")
        accumulators.append(accumulator)
        columns.append(column)
        slots.append(Bundle([column], [column]) if column.was_packed else column)
    describe_key = functools.partial(_describe_key, node.schema.names)
    source = below.operator
    if node.is_order_seen:
        source = source if below.position else Stamp(source)
        accumulators.append(
            Earliest(below.index(below.position) if below.position else len(below.slots))
        )
    operator = HashAggregate(source, list(map(below.index, keys)), accumulators, describe_key)
    operator.label = node.describe()
    plan = PartialPlan(operator, slots, columns)
    if node.is_order_seen:
        plan.position = helper_column(POSITION)
        slots.append(plan.position)
    return plan


def _in_its_phase(
    each: Aggregation, below: PartialPlan, marks: dict[int, int]
) -> tuple[Accumulator, Column]:
    if each.phase == "final":
        assert each.column is not None
        state = cast(State, below.columns[each.column])
        return Final(state.whole, below.index(state)), state.result
    whole, result = _accumulator(each, below, marks)
    if each.phase == "whole":
        return whole, result
    converter = converter_of(pa.field(result.name, (partial := Partial(whole)).result_types[0]))
    return partial, State(f"{result.name} so far", converter, whole=whole, result=result)


def _accumulator(
    each: Aggregation, below: PartialPlan, marks: dict[int, int]
) -> tuple[Accumulator, Column]:
    if each.column is None:
        return Count(), Column(each.result.name, converter_of(each.result))
    source = below.columns[each.column]
    index = below.index(slot := below.slot_of(source))
    made = Column(each.result.name, _converter(each, source.converter))
    made.was_packed = isinstance(slot, Bundle)
    field, result = below.operator.schema[index].with_name(source.name), made.converter.plain_type
    match each.function:
        case "count" | "count_distinct":
            return Count(index, marks[each.column] if each.function != "count" else None), made
        case "first" | "last":
            return (First if each.function == "first" else Last)([index], [field.type]), made
        case "min" | "max":
            return Least([index], [field.type], [each.function == "max"]), made
        case "list":
            whole = Collect(index, result, made.was_packed)
            if not (each.order_by or each.end):
                return whole, made
            order = [(below.index(below.columns[c]), descends) for c, descends in each.order_by]
            schema, keeps_last = below.operator.schema, each.end == "last"
            return CollectInOrder(whole, schema, order, each.count, keeps_last), made
    if pa.types.is_nested(field.type):
        return VectorSum(index, field.name, result, each.function == "mean"), made
    if pa.types.is_floating(result):
        return FloatSum(index, each.function == "mean"), made
    return ExactSum(index, field, result), made


def _converter(each: Aggregation, source: Converter) -> Converter:
    """Where values pass through, so does their converter, which knows a dictionary's order."""
    if each.picks_a_value:
        return source
    if each.function == "list" and not source.is_plain:
        return NestedConverter(each.result.type, [source])
    return converter_of(each.result)


def _describe_key(names: list[str], key: pa.RecordBatch) -> str:
    pairs = zip(names, key.columns, strict=False)
    return "the group " + ", ".join(f"{name}={values[0]!s:.80}" for name, values in pairs)
