"""Structs, lists and maps with something inside that is not plain; and unions."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from spill_kernels import Int64s
from spill_rowformat.errors import CorruptDataError
from spill_rowformat.parts import assemble, child_fields, offsets_of, split_nested, values_of
from spill_rowformat.plain.converter import Converter, running_totals


def with_child_types(data_type: pa.DataType, child_types: Sequence[pa.DataType]) -> pa.DataType:
    """The same nested type, with its fields' names, nullability and metadata, over other types."""
    pairs = zip(child_fields(data_type), child_types, strict=True)
    return with_child_fields(data_type, [field.with_type(child) for field, child in pairs])


def with_child_fields(data_type: pa.DataType, fields: Sequence[pa.Field]) -> pa.DataType:
    types, child_types = pa.types, [field.type for field in fields]
    if types.is_struct(data_type):
        return pa.struct(fields)
    if types.is_map(data_type):
        return pa.map_(*child_fields(child_types[0]), keys_sorted=data_type.keys_sorted)
    if types.is_fixed_size_list(data_type):
        return pa.list_(fields[0], data_type.list_size)
    if types.is_union(data_type):
        return pa.union(fields, data_type.mode, data_type.type_codes)
    if types.is_run_end_encoded(data_type):
        return pa.run_end_encoded(*child_types)
    makers = pa.list_, pa.large_list, pa.list_view, pa.large_list_view
    return next(made for make in makers if (made := make(fields[0])).id == data_type.id)


class NestedConverter(Converter):
    def __init__(self, data_type: pa.DataType, children: Sequence[Converter]) -> None:
        plain_type = with_child_types(data_type, [child.plain_type for child in children])
        super().__init__(data_type, plain_type, children)

    def to_plain(self, array: pa.Array) -> pa.Array:
        buffers, parts = split_nested(array)
        plain = [
            converter.to_plain(part) for converter, part in zip(self.children, parts, strict=True)
        ]
        return assemble(self.plain_type, len(array), buffers, plain)

    def from_plain(self, array: pa.Array) -> pa.Array:
        buffers, parts = split_nested(array)
        restored = [
            converter.from_plain(part) for converter, part in zip(self.children, parts, strict=True)
        ]
        return assemble(self.type, len(array), buffers, restored)

    def plain_sizes(self, array: pa.Array) -> Int64s:
        parts = zip(self.children, split_nested(array)[1], strict=True)
        sizes: Int64s = np.add.reduce([converter.plain_sizes(part) for converter, part in parts])
        if pa.types.is_struct(self.type):
            return sizes
        if pa.types.is_fixed_size_list(self.type):
            offsets = np.arange(len(array) + 1) * self.type.list_size
        else:
            offsets = offsets_of(array)[0]
        return np.asarray(np.diff(running_totals(sizes)[offsets]) + 4)


class UnionConverter(Converter):
    """A union is a struct: the number of the chosen field, then every field, the others null."""

    def __init__(self, data_type: pa.DataType, children: Sequence[Converter]) -> None:
        fields = [(str(index), child.plain_type) for index, child in enumerate(children)]
        super().__init__(data_type, pa.struct([("choice", pa.int8()), *fields]), children)
        self._codes = np.array(data_type.type_codes, np.int8)
        self._choices = np.zeros(128, np.int8)
        self._choices[self._codes] = np.arange(len(children))

    def _locate(self, array: pa.Array) -> tuple[Int64s, Int64s]:
        """For each value, its field's number and its place in `array.field` of that number."""
        choices = self._choices[values_of(array, 1, np.int8)]
        is_dense = self.type.mode == "dense"
        return choices, values_of(array, 2, np.int32) if is_dense else np.arange(len(array))

    def to_plain(self, array: pa.Array) -> pa.Array:
        choices, places = self._locate(array)
        fields = [
            converter.to_plain(array.field(index)).take(pa.array(places, mask=choices != index))
            for index, converter in enumerate(self.children)
        ]
        return assemble(self.plain_type, len(array), [None], [pa.array(choices), *fields])

    def from_plain(self, array: pa.Array) -> pa.Array:
        choice, *fields = array.flatten()  # A union has no nulls: they move into its first field.
        choices = choice.fill_null(0).to_numpy()
        if ((choices < 0) | (choices >= len(fields))).any():
            raise CorruptDataError("a union chooses a field that it does not have")
        buffers = [None, pa.py_buffer(self._codes[choices])]
        if self.type.mode == "dense":
            places = np.empty(len(array), np.int32)
            for index, field in enumerate(fields):
                chosen = np.flatnonzero(choices == index)
                places[chosen], fields[index] = np.arange(len(chosen)), field.take(chosen)
            buffers.append(pa.py_buffer(places))
        restored = [
            converter.from_plain(f) for converter, f in zip(self.children, fields, strict=True)
        ]
        return assemble(self.type, len(array), buffers, restored)

    def plain_sizes(self, array: pa.Array) -> Int64s:
        choices, places = self._locate(array)
        sizes = np.full(len(array), 8 * len(self.children))
        for index, converter in enumerate(self.children):
            chosen = choices == index
            sizes[chosen] += converter.plain_sizes(array.field(index))[places[chosen]]
        return sizes
