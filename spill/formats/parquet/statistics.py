"""The statistics of a column chunk of integers or strings, as parquet.thrift has them."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spill.formats.parquet.pages import INTEGER_BYTES
from spill.formats.parquet.thrift import BINARY, I64, Struct

_NULL_COUNT, _GREATEST, _LEAST = 3, 5, 6
# Longer bounds are left out, as pyarrow does, since every reader of the footer would pay for them.
_MAX_BOUND_BYTES = 4096


def statistics_of(
    column: pa.ChunkedArray, distinct: pa.Array | None, leaf: pq.ColumnSchema
) -> Struct:
    """`distinct` has its values, if they are at hand."""
    least = greatest = None
    if column.null_count < len(column):
        if width := INTEGER_BYTES.get(leaf.physical_type):
            least, greatest = _integer_bounds(column, width)
        else:
            least, greatest = _string_bounds(column if distinct is None else distinct)
    return Struct.of(
        (_NULL_COUNT, I64, column.null_count),
        (_GREATEST, BINARY, greatest),
        (_LEAST, BINARY, least),
    )


def _integer_bounds(column: pa.ChunkedArray, width: int) -> list[bytes]:
    if not pa.types.is_integer(column.type):
        stored = pa.int32() if width == 4 else pa.int64()
        column = pa.chunked_array([chunk.view(stored) for chunk in column.chunks])
    ends = pc.min_max(column).values()
    return [(end.as_py() % 256**width).to_bytes(width, "little") for end in ends]


def _string_bounds(values: pa.Array | pa.ChunkedArray) -> list[bytes] | list[None]:
    if pc.max(pc.binary_length(values)).as_py() > _MAX_BOUND_BYTES:
        return [None, None]
    return [end.as_buffer().to_pybytes() for end in pc.min_max(values).values()]
