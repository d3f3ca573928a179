"""The operators of the steps that make columns or rows as they pass: compute, explode, concat."""

from collections.abc import Sequence

import pyarrow as pa

from spill.execution import concat, exploding
from spill.execution.computing import AddColumns, Formulas, Maker, ReplaceBatches
from spill.execution.functions import Caller, Function
from spill.logical.computing import Compute, Extension, MapBatches, MapColumns
from spill.logical.concat import Concat
from spill.logical.exploding import Explode
from spill.planner.detector import Bundle, Column, PartialPlan, Slot
from spill.sources.member import share_orders
from spill_rowformat.parts import schema_at
from spill_rowformat.plain import PlainSchema, converter_of

# For each column in some lazy rows: its place in a concat's schema, if it is wanted, and its type.
_Layout = tuple[tuple[int | None, pa.DataType], ...]


def lower_extension(node: Extension, plan: PartialPlan) -> PartialPlan:
    maker: Maker
    if isinstance(node, Compute):
        reader, places = "compute", {column: at for at, column in enumerate(node.reads[0])}
        maker = Formulas([each.moved(places) for each in node.formulas])
    else:
        assert isinstance(node, MapColumns)
        reader = str(node.function)
        maker = _caller(node.function, node.input.schema, node.columns, plan)
    given = plan.read(node.reads[0], reader)
    plan.add(AddColumns(plan.operator, given, maker), node.describe())
    made = _made_by(maker, reader)
    plan.columns, plan.slots = [*plan.columns, *made], [*plan.slots, *made]
    return plan


def lower_map(node: MapBatches, plan: PartialPlan) -> PartialPlan:
    plan.read(node.reads[0], str(node.function))
    plan.arrange(list(plan.columns))
    maker = _caller(node.function, node.input.schema, node.reads[0], plan)
    plan.add(ReplaceBatches(plan.operator, maker), node.describe())
    made = _made_by(maker, str(node.function))
    return PartialPlan(plan.operator, list(made), made)


def _caller(
    function: Function, schema: pa.Schema, columns: Sequence[int], plan: PartialPlan
) -> Caller:
    converters = [plan.columns[column].converter for column in columns]
    return Caller(function, PlainSchema(schema_at(schema, columns), converters))


def _made_by(maker: Maker, name: str) -> list[Column]:
    pairs = zip(maker.made.original.names, maker.made.converters, strict=True)
    return [Column(*pair, [f"made by {name}"]) for pair in pairs]


def lower_explode(node: Explode, plan: PartialPlan) -> PartialPlan:
    (index,), lists = plan.read([node.column], "explode"), plan.columns[node.column]
    plan.add(exploding.Explode(plan.operator, index, node.keeps_empty), node.describe())
    items = Column(lists.name, lists.converter.children[0], ["made by explode"])
    plan.slots[index] = plan.columns[node.column] = items
    return plan


def lower_concat(node: Concat, parts: Sequence[PartialPlan]) -> PartialPlan:
    """Lazy rows stay as they are if every input has them alike."""
    columns = [Column(field.name, converter_of(field), ["made by concat"]) for field in node.schema]
    for part in parts:
        part.fetch(part.columns)
    bundles = [_bundles_of(part, node.unchanged(side)) for side, part in enumerate(parts)]
    layouts = [layout for layout in bundles[0] if all(layout in own for own in bundles)]
    lazy = {position for layout in layouts for position, _ in layout}
    eager = [position for position in range(len(columns)) if position not in lazy]
    lazy_fields = [pa.field("lazy", pa.large_binary())] * len(layouts)
    schema = pa.schema([*(columns[position].plain_field for position in eager), *lazy_fields])

    inputs = []
    for part, places, own in zip(parts, node.places, bundles, strict=True):
        for place, column in zip(places, columns, strict=True):
            if place is not None:
                share_orders(part.columns[place].converter, column.converter)
        present = {p: place for p in eager if (place := places[p]) is not None}
        indices = dict(zip(present, part.read(present.values(), "concat"), strict=True))
        sources = [*map(indices.get, eager), *(part.index(own[layout]) for layout in layouts)]
        inputs.append(concat.Conform(part.operator, schema, sources))

    slots: list[Slot] = [columns[position] for position in eager]
    for layout in layouts:
        pairs = zip(layout, bundles[0][layout].contents, strict=True)
        contents = [first if p is None else columns[p] for (p, _), first in pairs]
        slots.append(Bundle(contents, [columns[p] for p, _ in layout if p is not None]))
        for column in contents:
            column.was_packed = True
    operator = concat.Concat(inputs, [each.distribution.tasks for each in node.inputs])
    operator.label = node.describe()
    return PartialPlan(operator, slots, columns)


def _bundles_of(part: PartialPlan, unchanged: dict[int, int]) -> dict[_Layout, Bundle]:
    positions = {part.columns[place]: position for position, place in unchanged.items()}
    return {
        tuple(
            (positions[column] if column in slot.live else None, column.converter.plain_type)
            for column in slot.contents
        ): slot
        for slot in part.slots
        if isinstance(slot, Bundle) and all(column in positions for column in slot.live)
    }
