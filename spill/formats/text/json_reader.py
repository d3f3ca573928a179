"""JSON records as columns. Arrow parses them, once any that it would refuse are rewritten."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from spill.formats.text import json_walk as walking
from spill.formats.text.json_paths import INTEGERS, NUMBERS, Paths
from spill.formats.text.long_json import parse_long_lines
from spill.formats.text.options import NOT_UTF8, advice_on_type
from spill.formats.text.records import LineError, Records, first_failing
from spill.formats.text.values import NOT_READ, Spelling, is_number, is_text
from spill.text import shortened
from spill_kernels.raw import POOL
from spill_rowformat.parts import child_fields, storage_of

_Keys = tuple[str | None, ...]
_KIND_NAMES = {
    walking.STRING: "a string",
    walking.BOOLEAN: "true or false",
    walking.LIST: "a list",
    walking.OBJECT | walking.CROWDED: "an object",
    NUMBERS: "a number",
}


class _Place(NamedTuple):
    keys: _Keys
    type: pa.DataType


class _Unfit(ValueError):  # noqa: N818
    """Says what a line has, once it is known which line that is."""


class JsonReader:
    def __init__(
        self, schema: pa.Schema, read: Sequence[str], given: Collection[str], day_first: bool | None
    ) -> None:
        """`given` has the columns whose types are the user's word, and not a guess."""
        self._types = dict(zip(schema.names, schema.types, strict=True))
        self._read, self._given, self._day_first = read, given, day_first
        self._whole = self._parsed_schema(schema.names, {})

    def columns(self, records: Records) -> list[pa.Array]:
        """Of records that are not empty."""
        try:
            return self._columns(records)
        except LineError:
            raise
        except NOT_READ:
            row = first_failing(len(records), lambda rows: self._columns(records[rows]))
        try:
            records.text[row].as_py().decode()
            self._columns(records[row : row + 1])
            problem = "cannot be read together with the lines before it"
        except UnicodeDecodeError:
            problem = NOT_UTF8
        except (_Unfit, LineError) as error:
            problem = getattr(error, "problem", str(error))
        except NOT_READ as error:
            problem = f"cannot be read as JSON: {shortened(str(error).removesuffix(' in row 0'))}"
        raise LineError(int(records.lines[row]), problem)

    def _columns(self, records: Records) -> list[pa.Array]:
        if not len(records):
            return [pa.nulls(0, self._types[name]) for name in self._read]
        records.text.cast(pa.large_string())  # Before version 27, the parser lets any bytes pass.
        try:
            table = _parse(records.joined, self._whole, "error", len(records))
            guessed = (name for name in self._read if name not in self._given)
            if any(_may_be_rounded(part) for name in guessed for part in table[name].chunks):
                raise ValueError("only its text can tell")
        except NOT_READ:
            paths, text = Paths(records), None
            while text is None:
                parsed_as, text = self._set_modes(paths), paths.rewritten()
            schema = self._parsed_schema(self._read, parsed_as)
            table = _parse_checked(text, schema, len(records))
        return [self._column(table[name], name) for name in self._read]

    def _column(self, parsed: pa.ChunkedArray, name: str) -> pa.Array:
        array = parsed.chunk(0) if parsed.num_chunks == 1 else parsed.combine_chunks()
        try:
            return _converted(array, self._types[name], self._day_first)
        except NOT_READ as error:
            value = shortened(repr(array[0].as_py())) if len(array) == 1 else "a value"
            raise self._unfit(value, _Place((name,), self._types[name])) from error

    def _parsed_schema(
        self, names: Sequence[str], parsed_as: dict[_Keys, pa.DataType]
    ) -> pa.Schema:
        return pa.schema({n: _parsed_type(self._types[n], (n,), parsed_as) for n in names})

    def _set_modes(self, paths: Paths) -> dict[_Keys, pa.DataType]:
        """Returns the paths that are to be parsed as another type than usual."""
        places: dict[int, _Place] = {}
        parsed_as: dict[_Keys, pa.DataType] = {}
        found = []
        for number, path, key in paths:
            if path.parent and path.parent not in places:
                continue
            if (place := self._place_of(places.get(path.parent), key)) is None:
                path.mode = walking.AS_TEXT
                continue
            found.append((path, place))
            if other := self._other_type(place, path.kinds & ~walking.NULL):
                parsed_as[place.keys] = other
            elif child_fields(storage_of(place.type)):
                places[number] = place
        for path, place in found:  # A key that is spelt in two ways has two paths.
            if _parsed_type(place.type, place.keys, parsed_as) == pa.string():
                path.mode = walking.AS_TEXT
            elif pa.types.is_map(place.type):
                path.mode = walking.AS_ENTRIES
        return parsed_as

    def _place_of(self, parent: _Place | None, key: str | None) -> _Place | None:
        """None if its values are not wanted."""
        if parent is None:
            if key is None or key not in self._types:
                raise _new_key((key,))
            return _Place((key,), self._types[key]) if key in self._read else None
        keys, holder = (*parent.keys, key), storage_of(parent.type)
        if pa.types.is_map(holder):
            return _Place(keys, holder.item_type) if key is None else None
        if not pa.types.is_struct(holder):
            return _Place(keys, holder.value_type)
        if holder.get_field_index(key) >= 0:
            return _Place(keys, holder.field(key).type)
        if keys[0] not in self._given:
            raise _new_key(keys)
        return None

    def _other_type(self, place: _Place, kinds: int) -> pa.DataType | None:
        """The type to parse these kinds as, unless the usual one takes them."""
        target, types = storage_of(place.type), pa.types
        is_given = place.keys[0] in self._given
        if kinds & walking.INEXACT and types.is_floating(target) and not is_given:
            raise self._unfit("a whole number of too many digits", place)
        kinds &= ~walking.INEXACT
        if types.is_temporal(target) and kinds and not kinds & ~INTEGERS:
            return pa.int64()
        if _parsed_type(target, (), {}) == pa.string():
            return None
        if types.is_struct(target) or types.is_map(target):
            usual, others = walking.OBJECT | walking.CROWDED * is_given, 0
        elif child_fields(target):
            usual, others = walking.LIST | walking.CROWDED * is_given, 0
        elif is_number(target):
            usual = (
                walking.NATURAL | walking.NEGATIVE | walking.FRACTION * types.is_floating(target)
            )
            others = NUMBERS | walking.STRING * is_given
        elif types.is_boolean(target):
            usual, others = walking.BOOLEAN, (walking.STRING | walking.NATURAL) * is_given
        else:
            usual = others = 0
        if unfit := kinds & ~(usual | others):
            raise self._unfit(next(v for kind, v in _KIND_NAMES.items() if kind & unfit), place)
        return pa.string() if kinds & ~usual else None

    def _unfit(self, value: str, place: _Place) -> _Unfit:
        column = str(place.keys[0])
        reason = f"as in the rows that were sampled: {advice_on_type(column)}"
        return _Unfit(
            f"has {value} in {_shown(place.keys)!r}, which is not {shortened(str(place.type))}, "
            + ("as the schema says" if column in self._given else reason)
        )


def _new_key(keys: _Keys) -> _Unfit:
    return _Unfit(
        f"has the key {_shown(keys)!r}, which no row that was sampled has: "
        + advice_on_type(str(keys[0]))
    )


def _shown(keys: _Keys) -> str:
    return shortened("".join("[]" if key is None else f".{key}" for key in keys)[1:])


def _may_be_rounded(array: pa.Array) -> bool:
    """Whether it has a float that is too large to have been read exactly from a whole number."""
    if pa.types.is_struct(array.type):
        return any(map(_may_be_rounded, array.flatten()))
    if pa.types.is_list(array.type):
        return _may_be_rounded(array.values)
    if not pa.types.is_floating(array.type):
        return False
    return any(
        abs(each.as_py() or 0) >= 2**walking.FLOAT_BITS for each in pc.min_max(array).values()
    )


def _parse(text: pa.Buffer, schema: pa.Schema, other_keys: str, count: int) -> pa.Table:
    table = pa.json.read_json(
        pa.BufferReader(text),
        pa.json.ReadOptions(use_threads=False, block_size=text.size + 1),
        pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=other_keys),
        memory_pool=POOL,
    )
    if table.num_rows != count:
        raise ValueError("a line does not have one object")
    return table


def _parse_checked(text: pa.Buffer, schema: pa.Schema, count: int) -> pa.Table:
    """Of text in which every path is known to hold what the schema has there."""
    try:
        return _parse(text, schema, "ignore", count)
    except pa.ArrowInvalid as error:
        if "CAPACITY" not in str(error):
            raise
    return parse_long_lines(text, schema)


def _parsed_type(target: pa.DataType, keys: _Keys, other: dict[_Keys, pa.DataType]) -> pa.DataType:
    """The nearest type that Arrow's parser can make."""
    target, types = storage_of(target), pa.types
    if (found := other.get(keys)) is not None:
        return found
    if types.is_struct(target):
        return pa.struct({f.name: _parsed_type(f.type, (*keys, f.name), other) for f in target})
    if types.is_map(target):
        value = _parsed_type(target.item_type, (*keys, None), other)
        return pa.list_(pa.struct({"key": pa.string(), "value": value}))
    if child_fields(target):
        item = _parsed_type(target.value_type, (*keys, None), other)
        return pa.list_(pa.bool_() if types.is_null(item) else item)  # pyarrow 26 miscounts nulls.
    if types.is_floating(target):
        return pa.float64() if types.is_float16(target) else target
    is_parsed = types.is_integer(target) or types.is_boolean(target) or types.is_null(target)
    return target if is_parsed else pa.string()


def _converted(array: pa.Array, target: pa.DataType, day_first: bool | None) -> pa.Array:
    if array.type == target:
        return array
    if isinstance(target, pa.BaseExtensionType):
        return target.wrap_array(_converted(array, target.storage_type, day_first))
    if pa.types.is_struct(target):
        parts = [_converted(array.field(each.name), each.type, day_first) for each in target]
        return pa.StructArray.from_arrays(parts, fields=list(target), mask=array.is_null())
    if fields := child_fields(target):
        items = _converted(array.values, fields[0].type, day_first)
        if pa.types.is_map(target):
            keys, values = items.field(0), items.field(1)
            return pa.MapArray.from_arrays(
                array.offsets, keys, values, target, mask=array.is_null()
            )
        lists = pa.ListArray.from_arrays(array.offsets, items, mask=array.is_null())
        return lists if lists.type == target else lists.cast(target)
    if pa.types.is_null(target) and array.null_count == len(array):
        return pa.nulls(len(array))
    if is_text(array.type):
        return Spelling(target, day_first, is_lenient=True).read(array)
    return array.cast(target)
