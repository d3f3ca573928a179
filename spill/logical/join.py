"""Joins: which keys can be compared, and what the result's columns are."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa

from spill import metadata
from spill.batches.widening import MismatchError, Widening, in_seconds
from spill.errors import PlanError, check_choice
from spill.execution.join import JOIN_TYPES, KeyTypes
from spill.logical.node import Distribution, Node, Origin, Places, moved
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.plain import converter_of


@dataclass(frozen=True, eq=False)
class Join(Node):
    """All the left's columns, then some of the right's."""

    keys: tuple[Sequence[int], Sequence[int]]
    how: str
    right_names: Mapping[int, str]
    """Of the right's columns that it gives."""
    divided_sides: Sequence[int] = field(default=(), kw_only=True)
    """On a cluster, those of which a hot key's rows may be dealt out among the tasks."""

    holds_rows = may_grow = True

    @classmethod
    def of(
        cls,
        left: Node,
        right: Node,
        keys: tuple[Sequence[int], Sequence[int]],
        how: str,
        suffix: str | None,
    ) -> Self:
        check_choice("how", how, JOIN_TYPES)
        if not keys[0] or len(keys[0]) != len(keys[1]):
            raise PlanError("join needs at least one key, and as many on each side")
        for one, other in zip(*keys, strict=True):
            _key_types(left.schema[one], right.schema[other])
        sides = left.schema.names, right.schema.names
        names = {
            column: _right_name(name, *sides, suffix)
            for column, name in enumerate(sides[1])
            if column not in keys[1] and how not in ("semi", "anti")
        }
        return cls((left, right), keys, how, names)

    @property
    def merges_keys(self) -> bool:
        return self.how in ("right", "full")

    @functools.cached_property
    def _key_fields(self) -> list[tuple[pa.Field, pa.Field]]:
        left, right = (node.schema for node in self.inputs)
        return [(left[i], right[j]) for i, j in zip(*self.keys, strict=True)]

    @functools.cached_property
    def key_types(self) -> list[KeyTypes]:
        return [_key_types(*pair) for pair in self._key_fields]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        left, right = (node.schema for node in self.inputs)
        fields = [each.with_nullable(each.nullable or self.merges_keys) for each in left]
        for column, (one, other), types in zip(
            self.keys[0], self._key_fields, self.key_types, strict=True
        ):
            if self.merges_keys:
                merged = one if one.type == other.type else one.with_type(types.merged)
                fields[column] = merged.with_nullable(one.nullable or other.nullable)
        for column, name in self.right_names.items():
            is_nullable = right[column].nullable or self.how in ("left", "full")
            fields.append(right[column].with_name(name).with_nullable(is_nullable))
        partners = dict(zip(*self.keys, strict=True)) if self.merges_keys else {}
        from_right = [*map(partners.get, range(len(left))), *self.right_names]
        origins = metadata.Origin.whole(left), metadata.Origin(right, from_right)
        return metadata.of_some_rows(metadata.described(fields, *origins))

    @property
    def origins(self) -> Sequence[Origin | None]:
        merged = self.keys[0] if self.merges_keys else ()
        left = [None if c in merged else Origin(0, c) for c in range(len(self.inputs[0].schema))]
        return [*left, *(Origin(1, column) for column in self.right_names)]

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return self.keys

    @property
    def shows_order(self) -> Sequence[bool]:
        return [self.is_order_seen, self.is_order_seen and self.how not in ("semi", "anti")]

    @property
    def divisible_sides(self) -> Sequence[int]:
        """Those whose rows give the same whichever of them meet all the other side together."""
        return {"inner": (0, 1), "right": (1,), "full": ()}.get(self.how, (0,))

    @property
    def distribution(self) -> Distribution:
        left = self.inputs[0].distribution
        return Distribution(left.tasks) if self.divided_sides else left

    def describe(self) -> str:
        names = (
            a.name if a.name == b.name else f"{a.name} = {b.name}" for a, b in self._key_fields
        )
        return f"{self.how} join on {', '.join(names)}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        left, right = places
        names = {
            right[column]: name for column, name in self.right_names.items() if column in right
        }
        keys = moved(self.keys[0], left), moved(self.keys[1], right)
        return replace(self, keys=keys, right_names=names)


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
    converters = converter_of(left), converter_of(right)
    try:
        if _differ_only_in_meaning(left.type, right.type):
            raise MismatchError
        common = Widening(prefers_large_lists=True).common_type(*(f.plain_type for f in converters))
    except MismatchError:
        raise UnsupportedTypeError(
            f"cannot join {left.name!r} ({left.type}) to {right.name!r} ({right.type})"
        ) from None
    units = {
        getattr(each.type, "unit", None) for converter in converters for each in converter.walk()
    } - {None}
    may_overflow = len(units) > 1 and converters[0].plain_type != converters[1].plain_type
    return KeyTypes(in_seconds(common) if may_overflow else common, common)


def _differ_only_in_meaning(one: pa.DataType, other: pa.DataType) -> bool:
    """As pandas' periods of a month and of a day do, which are both stored as counts."""
    if not (isinstance(one, pa.BaseExtensionType) and isinstance(other, pa.BaseExtensionType)):
        return False
    is_alike = (one.extension_name, one.storage_type) == (other.extension_name, other.storage_type)
    return is_alike and bool(one != other)
