"""UUIDs, between their sixteen bytes and their text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.expressions.sql.numbers import only
from spill.expressions.sql.types import BLOB, TEXT, UUID, UUID_PATTERN
from spill_rowformat.parts import values_of

_DIGITS, _HYPHEN_PLACES = 32, [8, 12, 16, 20]


def to_text(values: pa.Array) -> pa.Array:
    digits = np.frombuffer(_joined(values, UUID.byte_width).hex().encode(), np.uint8)
    text = np.insert(digits.reshape(-1, _DIGITS), _HYPHEN_PLACES, ord("-"), axis=1)
    return _split(text.tobytes(), pa.binary(text.shape[1]), values).cast(BLOB).cast(TEXT)


def from_text(text: pa.Array) -> pa.Array:
    """Null for what is not one."""
    text = only(text, pc.match_substring_regex(text, f"^{UUID_PATTERN}$"))
    digits = pc.replace_substring_regex(text, "[-{}]", "").cast(BLOB)
    return _split(bytes.fromhex(_joined(digits, _DIGITS).decode()), UUID, text)


def _joined(values: pa.Array, width: int) -> bytes:
    full = values.fill_null(b"0" * width).cast(pa.binary(width))
    return values_of(full, 1, f"V{width}").tobytes()


def _split(data: bytes, data_type: pa.DataType, like: pa.Array) -> pa.Array:
    values = pa.Array.from_buffers(data_type, len(like), [None, pa.py_buffer(data)])
    return only(values, like.is_valid())
