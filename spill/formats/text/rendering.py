"""Arrays as the text of their values."""

import functools
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.errors import OutputError
from spill.expressions.sql import uuids
from spill.expressions.sql.types import UUID
from spill.formats.text.escaping import json_escaper
from spill_rowformat.parts import child_fields, int64s, storage_of

_TEXT = pa.large_string()
_LONGEST_SCALAR_BYTES, _OFFSET_BYTES = 24, 8
_escaped = json_escaper()


def is_string(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def value_type(data_type: pa.DataType) -> pa.DataType:
    """Under any encoding or extension."""
    data_type = storage_of(data_type)
    is_encoded = pa.types.is_dictionary(data_type) or pa.types.is_run_end_encoded(data_type)
    return value_type(data_type.value_type) if is_encoded else data_type


def has_text(data_type: pa.DataType, may_nest: bool) -> bool:
    data_type, types = value_type(data_type), pa.types
    if types.is_nested(data_type) and not types.is_union(data_type):
        return may_nest and all(has_text(each.type, True) for each in child_fields(data_type))
    kinds = (
        *(is_string, types.is_null, types.is_boolean, types.is_integer, types.is_floating),
        *(types.is_decimal, types.is_date, types.is_time, types.is_timestamp),
    )
    return data_type == UUID or any(is_kind(data_type) for is_kind in kinds)


def joined(*parts: pa.Array | str, null: str = "") -> pa.Array:
    texts = [pa.scalar(each, _TEXT) if isinstance(each, str) else each for each in (*parts, "")]
    return pc.binary_join_element_wise(*texts, null_handling="replace", null_replacement=null)


def decoded(array: pa.Array) -> pa.Array:
    if array.type == UUID:
        return uuids.to_text(array)
    if isinstance(array, pa.ExtensionArray):
        return decoded(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return decoded(array.dictionary).take(array.indices)
    if isinstance(array, pa.RunEndEncodedArray):
        return decoded(pc.run_end_decode(array))
    return array.cast(_TEXT) if array.type == pa.string_view() else array


def scalar_text(array: pa.Array, infinity: str = "inf", nan: str = "nan") -> pa.Array:
    """Of a decoded array. A whole float keeps its point, so that it is read back as a float."""
    if pa.types.is_float16(array.type):
        array = array.cast(pa.float32())
    text = array.cast(_TEXT)
    if pa.types.is_floating(array.type):
        if not pc.all(pc.is_finite(array), min_count=0).as_py():
            text = pc.replace_substring(pc.replace_substring(text, "inf", infinity), "nan", nan)
        if pc.any(is_whole := pc.fill_null(pc.equal(pc.floor(array), array), False)).as_py():
            pointed = pc.replace_substring_regex(text.filter(is_whole), r"^(-?\d+)$", r"\1.0")
            text = pc.replace_with_mask(text, is_whole, pointed)
    if pa.types.is_temporal(array.type) and pc.any(pc.starts_with(text, "<")).as_py():
        raise OutputError(f"a {array.type} is too far out of range to be written as text")
    return text


def json_text(array: pa.Array) -> pa.Array:
    """Nulls stay null."""
    array, types = decoded(array), pa.types
    if types.is_struct(array.type):
        text = json_objects(array.type.names, array.flatten(), len(array))
        return pc.if_else(array.is_valid(), text, None) if array.null_count else text
    if types.is_nested(array.type):
        return _json_lists(array)
    text = scalar_text(array, "Infinity", "NaN")
    return _escaped(text) if is_string(array.type) or types.is_temporal(array.type) else text


def json_objects(names: list[str], columns: list[pa.Array], count: int, end: str = "}") -> pa.Array:
    if not columns:
        return pa.repeat(pa.scalar("{" + end, _TEXT), count)
    parts: list[pa.Array | str] = []
    for name, column in zip(names, columns, strict=True):
        parts += [("," if parts else "{") + _key_text(name), json_text(column)]
    return joined(*parts, end, null="null")


@functools.lru_cache(4096)
def _key_text(name: str) -> str:
    return json.dumps(name, ensure_ascii=False) + ":"


def _json_lists(array: pa.Array) -> pa.Array:
    """A map is an object with its keys as strings; or if they are nested, a list of entries."""
    is_object = pa.types.is_map(array.type) and has_text(array.type.key_type, may_nest=False)
    array = _as_list(array)
    items = pc.list_flatten(array)
    if is_object:
        keys, values = items.flatten()
        text = joined(_escaped(scalar_text(decoded(keys))), ":", json_text(values), null="null")
    else:
        text = pc.fill_null(json_text(items), "null")
    lengths = pc.fill_null(pc.list_value_length(array), 0).to_numpy()
    ends = int64s(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))
    inside = pc.binary_join(pa.LargeListArray.from_arrays(ends, text), pa.scalar(",", _TEXT))
    text = joined("{", inside, "}") if is_object else joined("[", inside, "]")
    return pc.if_else(array.is_valid(), text, None) if array.null_count else text


def _as_list(array: pa.Array) -> pa.Array:
    is_map = pa.types.is_map(array.type)
    return array.cast(pa.list_(child_fields(array.type)[0])) if is_map else array


def text_bytes(array: pa.Array) -> int:
    """About the most that the text of a plain array takes, with its offsets."""
    nbytes = len(array) * _OFFSET_BYTES
    if pa.types.is_struct(array.type):
        pairs = zip(array.type.names, array.flatten(), strict=True)
        return nbytes + sum(len(name) * len(array) + text_bytes(child) for name, child in pairs)
    if pa.types.is_nested(array.type):
        return nbytes + text_bytes(pc.list_flatten(_as_list(array)))
    return nbytes + (
        int(array.nbytes) if is_string(array.type) else len(array) * _LONGEST_SCALAR_BYTES // 2
    )
