"""A batch as numpy arrays, in the shapes that models take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.errors import PlanError
from spill.text import no_such_column
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.parts import child_fields, offsets_of, storage_of

Number: TypeAlias = bool | int | float
ByColumn: TypeAlias = Number | Mapping[str, Number] | None
"""One value for every column, or one for each that is named."""

_KINDS = {"fill": "biuf", "pad": "biuf", "pad_to": "iu"}


class Ragged(NamedTuple):
    """Row `i` of a list column is `values[offsets[i] : offsets[i + 1]]`."""

    values: Any
    offsets: Any


def to_numpy(
    batch: pa.RecordBatch | pa.Table,
    *,
    fill: ByColumn = None,
    pad: ByColumn = None,
    pad_to: int | Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """Each column by name. Arrays are copies, and their shapes follow from types alone.

    Numbers give an array, with an axis for each fixed size. Other lists give a `Ragged`, structs a
    dict, and strings a list.

    Args:
        fill: Takes the place of a null number, which is otherwise an error.
        pad: Lists give one array instead, with this after the end of each.
        pad_to: The length that they are padded to. By default, that of the batch's longest.
    """
    return Conversion(batch.schema, fill, pad, pad_to)(batch)


class Conversion:
    """`to_numpy` for many batches. Its options are checked once."""

    def __init__(self, schema: pa.Schema, fill: ByColumn, pad: ByColumn, pad_to: ByColumn) -> None:
        names = schema.names
        _check_fields(list(schema), None)
        options = {"fill": fill, "pad": pad, "pad_to": pad_to}
        settings = (_by_column(names, *each) for each in options.items())
        self._columns = list(map(_Column, names, *settings))
        for column in self._columns:
            is_meant = isinstance(pad_to, Mapping) or pad is None
            if is_meant and column.pad_to is not None and column.pad is None:
                raise PlanError(f"pad_to needs pad, the value to pad {column.name!r} with")

    def __call__(self, batch: pa.RecordBatch | pa.Table) -> dict[str, Any]:
        arrays = map(_in_one_piece, batch.columns) if isinstance(batch, pa.Table) else batch.columns
        return {c.name: c.converted(array) for c, array in zip(self._columns, arrays, strict=True)}


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """Of what `to_numpy` gives."""
    if isinstance(value, dict):
        return {name: map_arrays(function, each) for name, each in value.items()}
    if isinstance(value, Ragged):
        return Ragged(map_arrays(function, value.values), function(value.offsets))
    return function(value) if isinstance(value, np.ndarray) else value


def _check_fields(fields: Sequence[pa.Field], column: str | None) -> None:
    if len(set(names := [field.name for field in fields])) < len(fields):
        raise PlanError(f"each column and field needs a name of its own: {names}")
    for field in fields:
        stored, name = storage_of(field.type), column or field.name
        stored = stored.value_type if pa.types.is_dictionary(stored) else stored
        if pa.types.is_union(stored):
            raise UnsupportedTypeError(f"column {name!r} has a union, which no array can hold")
        _check_fields(child_fields(stored), name)


def _by_column(names: list[str], option: str, given: ByColumn) -> list[Any]:
    values = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    for name, value in values.items():
        if name not in names:
            raise PlanError(f"in {option}, {no_such_column(names, name)}")
        is_unfit = value is not None and np.asarray(value).dtype.kind not in _KINDS[option]
        if is_unfit or (option == "pad_to" and (value or 0) < 0):
            raise PlanError(f"{option} cannot be {value!r}")
    return list(map(values.get, names))


@dataclass(frozen=True)
class _Column:
    name: str
    fill: Number | None
    pad: Number | None
    pad_to: int | None

    def converted(self, array: pa.Array) -> Any:
        data_type, types = array.type, pa.types
        if isinstance(data_type, pa.BaseExtensionType):
            return _in_its_shape(self.converted(array.storage), data_type)
        if types.is_dictionary(data_type):
            return self.converted(_without_views(array.dictionary).take(array.indices))
        if types.is_run_end_encoded(data_type):
            return self.converted(pc.run_end_decode(array))
        if types.is_struct(data_type):
            return {
                f.name: self.converted(_under(array, array.field(f.name), 1)) for f in data_type
            }
        if types.is_fixed_size_list(data_type):
            return self._vectors(array)
        if types.is_map(data_type):
            parts = len(array), array.buffers()[:2], array.null_count, array.offset, [array.values]
            return self._lists(pa.Array.from_buffers(pa.list_(data_type.field(0)), *parts))
        if data_type.num_fields:
            return self._lists(array)
        if types.is_decimal(data_type):
            return self._numbers(array.cast(pa.float64()))
        if types.is_temporal(data_type) and not types.is_interval(data_type):
            return self._numbers(
                array.view(pa.int64() if data_type.bit_width == 64 else pa.int32())
            )
        is_number = types.is_integer(data_type) or types.is_floating(data_type)
        return (
            self._numbers(array) if is_number or types.is_boolean(data_type) else array.to_pylist()
        )

    def _numbers(self, array: pa.Array) -> np.ndarray:
        if array.null_count:
            if self.fill is None:
                raise PlanError(
                    f"column {self.name!r} has a null, which an array cannot hold: "
                    f"say what takes its place, as in fill={{{self.name!r}: 0}}"
                )
            dtype = np.dtype(array.type.to_pandas_dtype())
            array = array.fill_null(pa.scalar(self._as(dtype, "fill", self.fill), array.type))
        values: np.ndarray = array.to_numpy(zero_copy_only=False, writable=True)
        return values

    def _vectors(self, array: pa.Array) -> Any:
        count, size = len(array), array.type.list_size
        items = self.converted(
            _under(array, array.values.slice(array.offset * size, count * size), size)
        )
        return replace(self, pad=None)._divided(items, np.arange(count + 1) * size, size)

    def _lists(self, array: pa.Array) -> Any:
        offsets, flat = _offsets_and_items(array)
        items = (self if self.pad_to is None else replace(self, pad_to=None)).converted(flat)
        if self.pad is None and not isinstance(items, list):
            return Ragged(items, offsets)
        longest = int(np.diff(offsets).max(initial=0))
        if self.pad_to is not None and longest > self.pad_to and not isinstance(items, list):
            raise PlanError(
                f"column {self.name!r} has a list of {longest:,}, and pad_to is {self.pad_to:,}: "
                f"cut it first, as in with_columns({self.name}='{self.name}[1:{self.pad_to}]')"
            )
        return self._divided(items, offsets, longest if self.pad_to is None else self.pad_to)

    def _divided(self, items: Any, offsets: np.ndarray, length: int) -> Any:
        """With one more axis."""
        if isinstance(items, dict):
            return {name: self._divided(each, offsets, length) for name, each in items.items()}
        if isinstance(items, list):
            return list(map(items.__getitem__, map(slice, offsets[:-1], offsets[1:])))
        if isinstance(items, Ragged):
            return Ragged(items, offsets)
        shape = len(offsets) - 1, length, *items.shape[1:]
        pad = None if self.pad is None else self._as(items.dtype, "pad", self.pad)
        if len(items) == shape[0] * length:
            return items.reshape(shape)
        padded = np.full(shape, pad)
        padded[np.arange(length) < np.diff(offsets)[:, None]] = items
        return padded

    def _as(self, dtype: np.dtype[Any], option: str, value: Number | None) -> Any:
        with np.errstate(all="ignore"):
            cast = np.asarray(value).astype(dtype)[()]
        if dtype.kind != "f" and cast.item() != value:
            raise PlanError(f"{option} is {value!r}, but column {self.name!r} has {dtype} values")
        return cast


def _in_one_piece(column: pa.ChunkedArray) -> pa.Array:
    return column.combine_chunks() if column.num_chunks else pa.nulls(0, column.type)


def _without_views(array: pa.Array) -> pa.Array:
    """Arrow cannot pick rows of those."""
    plain = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
    return array.cast(plain[array.type.id]) if array.type.id in plain else array


def _under(parent: pa.Array, items: pa.Array, size: int) -> pa.Array:
    """Each value of the parent has `size` items. Those of a null are null."""
    if not parent.null_count:
        return items
    if pa.types.is_run_end_encoded(items.type):  # It has no bitmap to put them in.
        items = pc.run_end_decode(items)
    is_null = pa.array(parent.is_null().to_numpy(zero_copy_only=False).repeat(size))
    return pa.StructArray.from_arrays([items], ["item"], mask=is_null).flatten()[0]


def _offsets_and_items(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """A null list is an empty one."""
    items = lists.flatten()
    if isinstance(lists, pa.ListArray | pa.LargeListArray) and len(items):
        offsets, _, count = offsets_of(lists)
        if count == len(items):  # Nothing lies under a null, so the lengths need no counting.
            return offsets.astype(np.int64), items
    return np.cumsum(np.append(0, lists.value_lengths().fill_null(0).to_numpy())), items


def _in_its_shape(values: Any, data_type: pa.BaseExtensionType) -> Any:
    if isinstance(data_type, pa.Bool8Type):
        return values.astype(np.bool_)
    if not isinstance(data_type, pa.FixedShapeTensorType) or not isinstance(values, np.ndarray):
        return values
    axes = data_type.permutation or range(len(data_type.shape))
    return values.reshape(len(values), *data_type.shape).transpose(0, *(1 + a for a in axes))
