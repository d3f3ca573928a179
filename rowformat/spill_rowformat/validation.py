"""Checks on arrays that came from bytes we cannot trust."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spill_rowformat.errors import CorruptDataError
from spill_rowformat.parts import split_nested


def has_rules(data_type: pa.DataType) -> bool:
    """Whether it is of a fixed width, and yet not just any bits are valid."""
    types = pa.types
    return bool(
        types.is_decimal(data_type) or types.is_time(data_type) or types.is_date64(data_type)
    )


def validate_values(array: pa.Array) -> None:
    """UTF-8, decimal precision and time ranges, for a leaf array whose structure is sound."""
    types, data_type = pa.types, array.type
    if types.is_string(data_type) or types.is_large_string(data_type):
        # Most text is ASCII, which one pass over the buffer shows far faster than one per string.
        may_break = len(array) and np.frombuffer(array.buffers()[2], np.uint8).max(initial=0) > 127
    else:
        may_break = has_rules(data_type)
    if may_break:
        try:
            array.validate(full=True)
        except pa.ArrowInvalid as error:
            raise CorruptDataError(f"a value is not valid for {data_type}: {error}") from None


def validate_leaves(arrays: Iterable[pa.Array]) -> None:
    """`validate_values` at every depth of some plain arrays."""
    for array in arrays:
        if array.type.num_fields:
            validate_leaves(split_nested(array)[1])
        else:
            validate_values(array)


def check_ascending(offsets: NDArray[Any]) -> None:
    if (offsets[1:] < offsets[:-1]).any():
        raise CorruptDataError("an array's offsets are out of order")
