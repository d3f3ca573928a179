"""What pyarrow's writer needs of the columns that are left to it, to work and to stay small."""

from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from spill_rowformat.parts import child_fields
from spill_rowformat.plain.nested import with_child_types
from spill_rowformat.type_tree import Kind, kind_and_width

_STEP_BYTES, _MAX_STEP_VALUES, _LONG_VALUE_BYTES = 1 << 20, 1024, 1 << 18
_VIEWED = {pa.string_view().id: pa.string(), pa.binary_view().id: pa.binary()}


class LongStrings(NamedTuple):
    """Of a row group's strings and binaries outside lists."""

    paths: set[str]
    """Of a value in these it would keep several copies, as an entry and as a bound, in vain."""
    step_values: int
    """It looks at the size of a page only between steps."""

    @classmethod
    def of(cls, plain: list[pa.RecordBatch]) -> Self:
        table = pa.Table.from_batches(plain)
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        lengths = {
            path: pc.binary_length(column)
            for path, column in zip(table.column_names, table.columns, strict=True)
            if kind_and_width(column.type)[0] == Kind.BINARY and column.nbytes > _LONG_VALUE_BYTES
        }
        paths = {p for p in lengths if (pc.max(lengths[p]).as_py() or 0) > _LONG_VALUE_BYTES}
        value_bytes = max([1, *(pc.mean(each).as_py() or 0 for each in lengths.values())])
        return cls(paths, min(int(_STEP_BYTES / value_bytes) + 1, _MAX_STEP_VALUES))

    def left_out_of(self, paths: list[str]) -> list[str]:
        return [path for path in paths if path not in self.paths]


def writable(own: pa.DataType) -> pa.DataType:
    """It cannot write a dictionary of views, as Polars' enums are."""
    if pa.types.is_dictionary(own):
        values = _VIEWED.get(own.value_type.id, own.value_type)
        return pa.dictionary(own.index_type, values, own.ordered)
    children = [each.type for each in child_fields(own)]
    changed = list(map(writable, children))
    return own if changed == children else with_child_types(own, changed)
