"""`stable_hash`, for which equal values hash alike, whichever of their kind's types they have."""

import pyarrow as pa
import pyarrow.compute as pc

from spill.expressions.exact import NANOSECONDS
from spill.expressions.sql import lists
from spill.expressions.sql.types import BIGINT, BLOB, DATE, DOUBLE, UUID, sql_type
from spill_rowformat.hashes import hashes_of
from spill_rowformat.keys import KeyEncoder
from spill_rowformat.parts import is_list

_ANY_DECIMAL = pa.decimal256(76, 38)


def stable_hash(*columns: pa.Array) -> pa.Array:
    batch = pa.record_batch(list(map(_canonical, columns)), ["key"] * len(columns))
    return pa.array(hashes_of(KeyEncoder(batch.schema).encode(batch))).view(pa.uint64())


def _canonical(values: pa.Array) -> pa.Array:
    types, own = pa.types, values.type
    if types.is_integer(own):
        return values.cast(BIGINT, safe=False)
    if types.is_floating(own):
        return values.cast(DOUBLE)
    if types.is_date(own):
        return values.cast(DATE)
    if hasattr(own, "unit"):  # It wraps around, which leaves equal times equal.
        counts = values.view(pa.int32() if own.bit_width == 32 else BIGINT)
        return pc.multiply(counts, pa.scalar(NANOSECONDS[own.unit], BIGINT))
    if types.is_map(own):
        return _canonical(lists.entries(values))
    if is_list(own):
        return lists.mapped(_canonical, values)
    if types.is_struct(own) and own.num_fields:
        fields = list(map(_canonical, values.flatten()))
        return pa.StructArray.from_arrays(fields, own.names, mask=values.is_null())
    if own == UUID:
        return values.cast(BLOB)
    return values.cast(_ANY_DECIMAL if types.is_decimal128(sql_type(own)) else sql_type(own))
