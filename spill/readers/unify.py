"""One schema for files whose columns differ in ways that lose nothing."""

import pyarrow as pa

from spill.errors import InputError
from spill_rowformat.parts import child_fields, same_schema

_TYPES = pa.types
# The second of each family holds any of them.
_FLAVOURS = [
    (pa.string(), pa.large_string(), pa.string_view()),
    (pa.binary(), pa.large_binary(), pa.binary_view()),
]


class _MismatchError(Exception):
    pass


def unified(schema: pa.Schema, other: pa.Schema, first_name: str, other_name: str) -> pa.Schema:
    """`schema`, widened to hold `other` too. It keeps its order of columns and its metadata."""
    if same_schema(schema, other):
        return schema
    for name in schema.names + other.names:
        ours, theirs = (len(each.get_all_field_indices(name)) for each in (schema, other))
        if ours != theirs:
            has, it_has = ("has", "lacks") if theirs > ours else ("lacks", "has")
            raise InputError(
                f"{other_name!r} {has} a column {name!r}, which {first_name!r} {it_has}"
            )
    fields = []
    for field, place in zip(schema, matching_columns(schema, other), strict=True):
        try:
            fields.append(_common_field(field, other.field(place)))
        except _MismatchError:
            raise InputError(
                f"column {field.name!r} is {other.field(place).type} in {other_name!r}, "
                f"but {field.type} in the files before it"
            ) from None
    return pa.schema(fields, schema.metadata)


def matching_columns(schema: pa.Schema, other: pa.Schema) -> list[int]:
    """Where each column of `schema` is in `other`. Those of one name match in order."""
    if schema.names == other.names:
        return list(range(len(schema)))
    places = {name: iter(sorted(other.get_all_field_indices(name))) for name in schema.names}
    return [next(places[name]) for name in schema.names]


def _common_field(one: pa.Field, other: pa.Field) -> pa.Field:
    kept = other if _TYPES.is_null(one.type) else one
    is_nullable = one.nullable or other.nullable
    return kept.with_type(_common_type(one.type, other.type)).with_nullable(is_nullable)


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if _TYPES.is_null(other) or (one == other and not _TYPES.is_dictionary(one)):
        return one
    if _TYPES.is_null(one):
        return other
    if _TYPES.is_dictionary(one) and _TYPES.is_dictionary(other) and one.ordered == other.ordered:
        index = max(one.index_type, other.index_type, key=lambda each: each.bit_width)
        return pa.dictionary(index, _common_type(one.value_type, other.value_type), one.ordered)
    if any(_TYPES.is_dictionary(each) and not each.ordered for each in (one, other)):
        return _common_type(*map(_without_dictionary, (one, other)))
    if family := next((each for each in _FLAVOURS if one in each and other in each), None):
        return family[1]
    return _common_nested_type(one, other)


def _without_dictionary(data_type: pa.DataType) -> pa.DataType:
    is_unordered = _TYPES.is_dictionary(data_type) and not data_type.ordered
    return data_type.value_type if is_unordered else data_type


def _common_nested_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    both = one, other
    if all(_TYPES.is_list(each) or _TYPES.is_large_list(each) for each in both):
        make = pa.list_ if all(map(_TYPES.is_list, both)) else pa.large_list
        return make(_common_field(one.value_field, other.value_field))
    if all(map(_TYPES.is_fixed_size_list, both)) and one.list_size == other.list_size:
        return pa.list_(_common_field(one.value_field, other.value_field), one.list_size)
    if all(map(_TYPES.is_map, both)):
        keys = _common_field(one.key_field, other.key_field)
        items = _common_field(one.item_field, other.item_field)
        return pa.map_(keys, items, one.keys_sorted and other.keys_sorted)
    if all(map(_TYPES.is_struct, both)) and one.names == other.names:
        return pa.struct(map(_common_field, child_fields(one), child_fields(other)))
    raise _MismatchError
