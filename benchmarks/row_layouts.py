"""The size of a batch in other row formats: Avro by fastavro, the others from their layouts."""

import io
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

T = pa.types


def avro_bytes(batch: pa.RecordBatch) -> bytes:
    schema = fastavro.parse_schema(_avro_type(pa.struct(batch.schema), "row", nullable=False))
    out = io.BytesIO()
    for row in batch.to_pylist(maps_as_pydicts="strict"):
        fastavro.schemaless_writer(out, schema, row)
    return out.getvalue()


def _avro_type(t: pa.DataType, name: str, nullable: bool = True) -> Any:
    if T.is_struct(t):
        fields = [{"name": f.name, "type": _avro_type(f.type, f"{name}_{f.name}")} for f in t]
        avro: Any = {"type": "record", "name": name, "fields": fields}
    elif T.is_map(t):
        avro = {"type": "map", "values": _avro_type(t.item_type, name)}
    elif T.is_list(t):
        avro = {"type": "array", "items": _avro_type(t.value_type, name)}
    else:
        avro = {"int32": "int", "int64": "long"}.get(str(t), str(t))
    return ["null", avro] if nullable else avro


def _parts(array: pa.Array) -> tuple[np.ndarray, list[pa.Array]]:
    """The lengths of a list or map array's values, and the one or two arrays of their items."""
    offsets = array.offsets.to_numpy()
    items = array.values[offsets[0] : offsets[-1]]
    return np.diff(offsets).astype(np.int64), items.flatten() if T.is_map(array.type) else [items]


def _words(nbytes: Any) -> Any:
    return (nbytes + 7) // 8 * 8


def unsafe_row_bytes(array: pa.Array) -> int:
    """Spark's UnsafeRow: null words, an 8-byte slot a field, and word-aligned variable parts."""
    t, array = array.type, array.drop_null()
    if T.is_struct(t):
        fixed = _words((t.num_fields + 7) // 8) + 8 * t.num_fields
        return len(array) * fixed + sum(map(unsafe_row_bytes, array.flatten()))
    if T.is_string(t):
        return int(_words(pc.binary_length(array).to_numpy()).sum())
    if not T.is_nested(t):
        return 0
    lengths, arrays = _parts(array)
    total = 8 * len(array) * T.is_map(t)
    for items in arrays:
        slot = items.type.byte_width if T.is_primitive(items.type) else 8
        total += (8 + _words((lengths + 7) // 8) + _words(lengths * slot)).sum() + unsafe_row_bytes(
            items
        )
    return int(total)


def compact_row_bytes(array: pa.Array) -> int:
    """Velox's CompactRow: null bits, values at their own width, and 4-byte sizes and offsets."""
    t = array.type
    if T.is_primitive(t):
        return int(len(array) * t.byte_width)
    array = array.drop_null()
    if T.is_struct(t):
        return int(
            len(array) * ((t.num_fields + 7) // 8) + sum(map(compact_row_bytes, array.flatten()))
        )
    if T.is_string(t):
        return int(4 * len(array) + pc.binary_length(array).to_numpy().sum())
    lengths, arrays = _parts(array)
    total = 0
    for items in arrays:
        total += (4 + (lengths + 7) // 8).sum() + compact_row_bytes(items)
        total += 4 * (lengths + (lengths > 0)).sum() if T.is_nested(items.type) else 0
    return int(total)
