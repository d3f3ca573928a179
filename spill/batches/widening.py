"""One type for two that differ in ways that lose nothing, and arrays converted to it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spill_kernels.raw import POOL
from spill_rowformat.parts import (
    assemble,
    child_fields,
    is_list,
    offset_dtype,
    offsets_of,
    split_nested,
)
from spill_rowformat.plain.nested import with_child_types
from spill_rowformat.type_tree import Kind, kind_and_width

_TYPES = pa.types
_TEXT = pa.string(), pa.large_string(), pa.string_view()
_UNIT_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_INT64_DIGITS = 19
_SECONDS = pa.decimal128(_INT64_DIGITS + 9, 9)


class MismatchError(Exception):
    """No type holds the values of both."""


class MissingFieldError(MismatchError):
    """One would, if fields that are missing were taken to be null."""


@dataclass(frozen=True)
class Widening:
    fills_missing_fields: bool = False
    prefers_large_lists: bool = False
    avoids_nanoseconds: bool = False
    """For when some instants are known to lie beyond their range."""

    def common_field(self, one: pa.Field, other: pa.Field) -> pa.Field:
        kept = other if _TYPES.is_null(one.type) else one
        is_nullable = one.nullable or other.nullable
        return kept.with_type(self.common_type(one.type, other.type)).with_nullable(is_nullable)

    def common_type(self, one: pa.DataType, other: pa.DataType) -> pa.DataType:
        both = one, other
        if _TYPES.is_null(other) or (one == other and not _TYPES.is_dictionary(one)):
            return one
        if _TYPES.is_null(one):
            return other
        if any(map(_TYPES.is_dictionary, both)):
            return self._common_dictionary(one, other)
        if all(each in _TEXT for each in both):
            return pa.large_string()
        if all(map(_is_bytes, both)):
            return pa.large_binary()
        if all(map(_is_number, both)):
            return _common_number(one, other)
        if all(map(_TYPES.is_temporal, both)):
            return self._common_time(one, other)
        return self._common_nested(one, other)

    def _common_dictionary(self, one: pa.DataType, other: pa.DataType) -> pa.DataType:
        both = one, other
        orders = [each.ordered for each in both if _TYPES.is_dictionary(each)]
        own = [each.value_type if _TYPES.is_dictionary(each) else each for each in both]
        values = self.common_type(*own)
        if len(orders) == 1 and not orders[0]:
            return values
        # An order is remembered as lazy rows, which text has in common, but numbers do not.
        keeps_rows = not (_is_number(values) or _TYPES.is_temporal(values)) or own[0] == own[1]
        if orders == [False, False] or (orders == [True, True] and keeps_rows):
            index = max(one.index_type, other.index_type, key=lambda each: each.bit_width)
            return pa.dictionary(index, values, one.ordered)
        raise MismatchError

    def _common_time(self, one: pa.DataType, other: pa.DataType) -> pa.DataType:
        both = one, other
        if all(map(_TYPES.is_date, both)):
            return pa.date64()
        if all(map(_TYPES.is_time, both)) or all(map(_TYPES.is_duration, both)):
            return max(both, key=lambda each: _UNIT_DIGITS[each.unit])
        # A time without a zone is no instant, so it does not compare with one that has a zone.
        if all(map(_TYPES.is_timestamp, both)) and (one.tz is None) == (other.tz is None):
            unit = max(one.unit, other.unit, key=_UNIT_DIGITS.__getitem__)
            unit = "us" if unit == "ns" and self.avoids_nanoseconds else unit
            return pa.timestamp(unit, one.tz if one.tz == other.tz else "UTC")
        raise MismatchError

    def _common_nested(self, one: pa.DataType, other: pa.DataType) -> pa.DataType:
        both = one, other
        if all(map(is_list, both)):
            items = self.common_field(one.value_field, other.value_field)
            if all(map(_TYPES.is_fixed_size_list, both)) and one.list_size == other.list_size:
                return pa.list_(items, one.list_size)
            is_small = all(_TYPES.is_list(t) or _TYPES.is_fixed_size_list(t) for t in both)
            return (pa.list_ if is_small and not self.prefers_large_lists else pa.large_list)(items)
        if all(map(_TYPES.is_map, both)):
            keys = self.common_field(one.key_field, other.key_field)
            items = self.common_field(one.item_field, other.item_field)
            return pa.map_(keys, items, one.keys_sorted and other.keys_sorted)
        if all(map(_TYPES.is_struct, both)):
            return self._common_struct(one, other)
        raise MismatchError

    def _common_struct(self, one: pa.StructType, other: pa.StructType) -> pa.DataType:
        places = matching_names(one.names, other.names)
        extra = [field for place, field in enumerate(other) if place not in places]
        fields = [
            field.with_nullable(True) if place is None else self.common_field(field, other[place])
            for field, place in zip(one, places, strict=True)
        ]
        if (extra or None in places) and not self.fills_missing_fields:
            raise MissingFieldError
        return pa.struct([*fields, *(field.with_nullable(True) for field in extra)])


def matching_names(names: list[str], others: list[str]) -> list[int | None]:
    """Where each name is among the others, if it is. Those that repeat match in order."""
    if names == others:
        return list(range(len(names)))
    places: dict[str, list[int]] = {}
    for place, name in enumerate(others):
        places.setdefault(name, []).append(place)
    return [places[name].pop(0) if places.get(name) else None for name in names]


def _is_number(data_type: pa.DataType) -> bool:
    kinds = _TYPES.is_integer, _TYPES.is_floating, _TYPES.is_decimal
    return any(is_kind(data_type) for is_kind in kinds)


def _is_bytes(data_type: pa.DataType) -> bool:
    flavours = pa.binary(), pa.large_binary(), pa.binary_view()
    return data_type in flavours or data_type.id == pa.binary(1).id


def _common_number(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    both = one, other
    if not any(map(_TYPES.is_decimal, both)):
        common = np.promote_types(*(each.to_pandas_dtype() for each in both))
        if common.kind != "f" or all(_TYPES.is_floating(t) or t.bit_width < 64 for t in both):
            return pa.from_numpy_dtype(common)
    if any(map(_TYPES.is_floating, both)):
        raise MismatchError
    decimals = list(map(_as_decimal, both))
    scale = max(each.scale for each in decimals)
    precision = scale + max(each.precision - each.scale for each in decimals)
    if precision > 76:
        raise MismatchError
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def _as_decimal(data_type: pa.DataType) -> pa.DataType:
    if _TYPES.is_decimal(data_type):
        return data_type
    return pa.decimal128(len(str(np.iinfo(data_type.to_pandas_dtype()).max)))


def in_seconds(data_type: pa.DataType) -> pa.DataType:
    """With a decimal for each instant or duration, since no unit has the range of all."""
    if _TYPES.is_timestamp(data_type) or _TYPES.is_duration(data_type):
        return _SECONDS
    children = [in_seconds(field.type) for field in child_fields(data_type)]
    return with_child_types(data_type, children) if children else data_type


def widened(array: pa.Array, data_type: pa.DataType, *, by_name: bool = True) -> pa.Array:
    """Between plain types. Raises ArrowInvalid if a time does not fit in its new unit."""
    if array.type == data_type:
        return array
    if _TYPES.is_null(array.type):
        return pa.nulls(len(array), data_type, POOL)
    if (kind := kind_and_width(data_type)[0]) <= Kind.BINARY:
        if _TYPES.is_temporal(array.type) and _TYPES.is_decimal(data_type):
            counts = array.view(pa.int64()).cast(pa.decimal128(_INT64_DIGITS), memory_pool=POOL)
            array = counts.view(pa.decimal128(_INT64_DIGITS, _UNIT_DIGITS[array.type.unit]))
        return array.cast(data_type, memory_pool=POOL)

    buffers, parts = split_nested(array)
    if kind == Kind.LIST:
        is_fixed = _TYPES.is_fixed_size_list(array.type)
        offsets = (
            np.arange(len(array) + 1) * array.type.list_size if is_fixed else offsets_of(array)[0]
        )
        buffers[1:] = [pa.py_buffer(offsets.astype(offset_dtype(data_type), copy=False))]
    elif kind == Kind.STRUCT and by_name:
        places = matching_names(data_type.names, array.type.names)
        parts = [pa.nulls(len(array)) if place is None else parts[place] for place in places]
    children = [
        widened(part, field.type, by_name=kind != Kind.MAP)
        for part, field in zip(parts, child_fields(data_type), strict=True)
    ]
    return assemble(data_type, len(array), buffers, children)
