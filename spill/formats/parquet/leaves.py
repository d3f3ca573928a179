"""Parquet stores one column for each leaf of a nested field, in depth-first order."""

import itertools

import pyarrow as pa

from spill_rowformat.parts import child_fields


def leaf_types(data_type: pa.DataType) -> list[pa.DataType]:
    if isinstance(data_type, pa.BaseExtensionType):
        return leaf_types(data_type.storage_type)
    if pa.types.is_run_end_encoded(data_type):
        return leaf_types(data_type.value_type)
    if not pa.types.is_nested(data_type):
        return [data_type]
    return [leaf for field in child_fields(data_type) for leaf in leaf_types(field.type)]


def leaves_by_field(schema: pa.Schema) -> list[range]:
    ends = itertools.accumulate((len(leaf_types(field.type)) for field in schema), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))
