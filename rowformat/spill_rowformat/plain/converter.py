"""The conversion of one type, and the two that change little: none at all, and extension types."""

import copy
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from spill_kernels import Int64s
from spill_rowformat.sizes import row_sizes


class Converter:
    """Converts arrays of `type` to `plain_type` and back. This base serves types already plain."""

    def __init__(
        self,
        data_type: pa.DataType,
        plain_type: pa.DataType | None = None,
        children: Sequence["Converter"] = (),
    ) -> None:
        self.type, self.children = data_type, children
        self.is_plain = plain_type is None
        self.plain_type = data_type if plain_type is None else plain_type

    def to_plain(self, array: pa.Array) -> pa.Array:
        return array

    def from_plain(self, array: pa.Array) -> pa.Array:
        """Raises SizeLimitError if the array has more than the type's indices can count."""
        return array

    def plain_sizes(self, array: pa.Array) -> Int64s:
        """About how many bytes each value will take once plain, without converting it."""
        return row_sizes(pa.record_batch([array], ["value"]))

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate.children = [child.copy() for child in self.children]
        return duplicate

    def walk(self) -> Iterator["Converter"]:
        yield self
        for child in self.children:
            yield from child.walk()


class ExtensionConverter(Converter):
    def __init__(self, data_type: pa.DataType, storage: Converter) -> None:
        super().__init__(data_type, storage.plain_type, [storage])

    def to_plain(self, array: pa.Array) -> pa.Array:
        return self.children[0].to_plain(array.storage)

    def from_plain(self, array: pa.Array) -> pa.Array:
        return pa.ExtensionArray.from_storage(self.type, self.children[0].from_plain(array))

    def plain_sizes(self, array: pa.Array) -> Int64s:
        return self.children[0].plain_sizes(array.storage)


def running_totals(sizes: Int64s) -> Int64s:
    """Offsets for these sizes: a zero, then each sum so far."""
    totals = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=totals[1:])
    return totals
