"""Arrays taken apart and put together. Arrow's own accessors ignore a slice; these do not."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spill_rowformat.errors import CorruptDataError


def is_list(data_type: pa.DataType) -> bool:
    """Of any kind but a map."""
    return hasattr(data_type, "value_field") and not pa.types.is_map(data_type)


def child_fields(data_type: pa.DataType) -> list[pa.Field]:
    return [data_type.field(index) for index in range(data_type.num_fields)]


def storage_of(data_type: pa.DataType) -> pa.DataType:
    while isinstance(data_type, pa.BaseExtensionType):
        data_type = data_type.storage_type
    return data_type


def same_schema(one: pa.Schema, other: pa.Schema, *, check_metadata: bool = False) -> bool:
    # To Arrow, any two dictionaries whose values hold an extension type are equal.
    return bool(one.equals(other, check_metadata)) and str(one.types) == str(other.types)


def schema_at(schema: pa.Schema, indices: Iterable[int]) -> pa.Schema:
    return pa.schema([schema.field(index) for index in indices], schema.metadata)


def sliced_bits(bitmap: pa.Buffer, offset: int, length: int) -> pa.Buffer:
    if offset % 8 == 0:
        return bitmap.slice(offset // 8, (length + 7) // 8)
    bits = pa.Array.from_buffers(pa.bool_(), length, [None, bitmap], 0, offset)
    return pa.concat_arrays([bits]).buffers()[1].slice(0, (length + 7) // 8)


def validity_of(array: pa.Array) -> pa.Buffer | None:
    bitmap = array.buffers()[0] if array.null_count else None
    return None if bitmap is None else sliced_bits(bitmap, array.offset, len(array))


def is_valid(array: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(array.is_valid().to_numpy(zero_copy_only=False))


def values_of(array: pa.Array, buffer: int, dtype: Any, extra: int = 0) -> NDArray[Any]:
    """A view of one fixed-width buffer, from the array's first value to `extra` past its last."""
    if len(array) == 0:  # Its buffers may be missing altogether.
        return np.zeros(extra, dtype)
    start = array.offset * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[buffer], dtype, len(array) + extra, start)


def offset_dtype(data_type: pa.DataType) -> type[np.signedinteger[Any]]:
    return np.int64 if data_type.id in _LARGE_TYPES else np.int32


_LARGE_TYPES = {
    make.id
    for make in (
        pa.large_string(),
        pa.large_binary(),
        pa.large_list(pa.null()),
        pa.large_list_view(pa.null()),
    )
}


def offsets_of(array: pa.Array) -> tuple[NDArray[Any], int, int]:
    """The offsets of a binary, list or map array counted from zero, and the range they cover."""
    offsets = values_of(array, 1, offset_dtype(array.type), extra=1)
    first, last = int(offsets[0]), int(offsets[-1])
    return offsets - first if first else offsets, first, last - first


def split_nested(array: pa.Array) -> tuple[list[pa.Buffer | None], list[pa.Array]]:
    """The buffers and children of a struct, list, fixed-size list or map, cut to its slice."""
    validity = validity_of(array)
    if pa.types.is_struct(array.type):
        return [validity], [array.field(index) for index in range(array.type.num_fields)]
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        return [validity], [array.values.slice(array.offset * size, len(array) * size)]
    offsets, start, count = offsets_of(array)
    return [validity, pa.py_buffer(offsets)], [array.values.slice(start, count)]


def assemble(
    data_type: pa.DataType,
    length: int,
    buffers: Sequence[pa.Buffer | None],
    children: Sequence[pa.Array] = (),
    null_count: int = -1,
) -> pa.Array:
    """Checks sizes, but not the values of offsets."""
    # Arrow aborts the process on such a map, where it reports any other fault.
    if pa.types.is_map(data_type) and (children[0].null_count or children[0].field(0).null_count):
        raise CorruptDataError("a map has a null key")
    return pa.Array.from_buffers(data_type, length, buffers, null_count, 0, children)


def int64s(values: NDArray[np.int64]) -> pa.Array:
    return assemble(pa.int64(), len(values), [None, pa.py_buffer(values)], null_count=0)


def batch_of(schema: pa.Schema, columns: Sequence[pa.Array], row_count: int) -> pa.RecordBatch:
    """A batch that keeps its number of rows even when it has no columns."""
    if columns:
        return pa.RecordBatch.from_arrays(columns, schema=schema)
    rows = assemble(pa.struct([]), row_count, [None])
    return pa.RecordBatch.from_struct_array(rows).replace_schema_metadata(schema.metadata)


def with_schema(schema: pa.Schema, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Taking a batch apart costs some microseconds a column, so it is not done for metadata."""
    return batch if batch.schema.equals(schema) else batch_of(schema, batch.columns, len(batch))


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return batch_of(schema, [pa.nulls(0, field.type) for field in schema], 0)


def batches_of(data: pa.RecordBatch | pa.Table) -> list[pa.RecordBatch]:
    """At least one batch."""
    if isinstance(data, pa.RecordBatch):
        return [data]
    if not isinstance(data, pa.Table):
        raise TypeError(f"expected a pyarrow RecordBatch or Table, not {type(data).__name__}")
    return data.to_batches() or [empty_batch(data.schema)]
