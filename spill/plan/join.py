"""Joins: which keys can be compared, and what the result's columns are."""

from collections.abc import Sequence

import pyarrow as pa

from spill import metadata
from spill.batches.widening import MismatchError, Widening, in_seconds
from spill.errors import PlanError
from spill.operators.join import JOIN_TYPES, Join, KeyTypes
from spill.operators.rows import POSITION
from spill.plan.flow import Column, Flow, Uses, helper_column
from spill.plan.node import Lowering, Node
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.plain import form_of
from spill_rowformat.plain.repeats import OrderedDictionaryForm


class JoinNode(Node):
    def __init__(
        self,
        left: Node,
        right: Node,
        left_keys: Sequence[int],
        right_keys: Sequence[int],
        how: str,
        suffix: str | None,
    ) -> None:
        if how not in JOIN_TYPES:
            raise PlanError(f"how must be one of {', '.join(JOIN_TYPES)}, not {how!r}")
        if not left_keys or len(left_keys) != len(right_keys):
            raise PlanError("join needs at least one key, and as many on each side")
        self.keys, self.how, self.suffix = (left_keys, right_keys), how, suffix
        self._pairs = [
            (left.schema[i], right.schema[j]) for i, j in zip(left_keys, right_keys, strict=True)
        ]
        self.key_types = [_key_types(*pair) for pair in self._pairs]
        self._merges_keys = how in ("right", "full")
        others = [index for index in range(len(right.schema)) if index not in right_keys]
        self._right_columns = [] if how in ("semi", "anti") else others

        fields = [field.with_nullable(field.nullable or self._merges_keys) for field in left.schema]
        for index, (one, other), key_type in zip(
            left_keys, self._pairs, self.key_types, strict=True
        ):
            if self._merges_keys:
                merged = one if one.type == other.type else one.with_type(key_type.merged)
                fields[index] = merged.with_nullable(one.nullable or other.nullable)
        for field in (right.schema[index] for index in self._right_columns):
            name = _right_name(field.name, left.schema.names, right.schema.names, suffix)
            fields.append(
                field.with_name(name).with_nullable(field.nullable or how in ("left", "full"))
            )
        partners = dict(zip(left_keys, right_keys, strict=True)) if self._merges_keys else {}
        schema = metadata.described(
            fields,
            metadata.Origin.whole(left.schema),
            metadata.Origin(
                right.schema, [*map(partners.get, range(len(left.schema))), *self._right_columns]
            ),
        )
        super().__init__(metadata.of_some_rows(schema), left, right)

    def describe(self) -> str:
        names = (a.name if a.name == b.name else f"{a.name} = {b.name}" for a, b in self._pairs)
        return f"{self.how} join on {', '.join(names)}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        left_count = len(self.inputs[0].schema)
        right_positions = {p: self._right_columns[p - left_count] for p in uses if p >= left_count}
        carried = (
            {position: reader for position, reader in uses.items() if position < left_count},
            {below: uses[position] for position, below in right_positions.items()},
        )
        shows_order = ordered, ordered and self.how not in ("semi", "anti")
        flows, keys = [], []
        for node, own_keys, own_uses, in_order in zip(
            self.inputs, self.keys, carried, shows_order, strict=True
        ):
            flow = node.lower_in_order(
                lowering, {**own_uses, **dict.fromkeys(own_keys, self)}, in_order
            )
            flow.pack_carried(own_uses, own_keys, lowering.lazy, "join")
            keys.append(flow.read(own_keys, "join"))
            flows.append(flow)

        left, right = flows
        sizes = self.inputs[0].expected_bytes, self.inputs[1].expected_bytes
        join = Join(
            (left.operator, right.operator),
            (keys[0], keys[1]),
            self.key_types,
            self.how,
            ordered,
            sizes,
        )
        slots = left.slots + ([] if self.how in ("semi", "anti") else right.slots)
        columns = left.columns | {p: right.columns[below] for p, below in right_positions.items()}
        for left_key, right_key in zip(*self.keys, strict=True) if self._merges_keys else ():
            columns[left_key] = self._merged(
                left_key, left.columns[left_key], right.columns[right_key]
            )
            slots.append(columns[left_key])
        flow = Flow(join, slots, columns, is_in_order=lambda: join.is_in_order)
        if ordered:
            flow.position = helper_column(POSITION)
            slots.append(flow.position)
        flow.keep(uses)
        return flow

    def _merged(self, position: int, left: Column, right: Column) -> Column:
        if left.form.type != right.form.type:
            return Column(left.name, form_of(self.schema[position]))
        for one, other in zip(left.form.walk(), right.form.walk(), strict=True):
            if isinstance(one, OrderedDictionaryForm) and isinstance(other, OrderedDictionaryForm):
                other.share_order_with(one)
        return Column(left.name, left.form)


def _right_name(
    name: str, left_names: list[str], right_names: list[str], suffix: str | None
) -> str:
    if name not in left_names:
        return name
    if not suffix:
        raise PlanError(
            f"both sides have a column {name!r}: give a suffix for the right one, or drop one"
        )
    if name + suffix in (*left_names, *right_names):
        raise PlanError(f"there is already a column {name + suffix!r}: give another suffix")
    return name + suffix


def _key_types(left: pa.Field, right: pa.Field) -> KeyTypes:
    forms = form_of(left), form_of(right)
    try:
        common = Widening(prefers_large_lists=True).common_type(*(f.plain_type for f in forms))
    except MismatchError:
        raise UnsupportedTypeError(
            f"cannot join {left.name!r} ({left.type}) to {right.name!r} ({right.type})"
        ) from None
    units = {getattr(each.type, "unit", None) for form in forms for each in form.walk()} - {None}
    may_overflow = len(units) > 1 and forms[0].plain_type != forms[1].plain_type
    return KeyTypes(in_seconds(common) if may_overflow else common, common)
