"""Logical types that Arrow lacks travel in field metadata, from an input to a Parquet output.

The metadata is the hex of a SchemaElement with just its physical, converted and logical type.
A field and an element correspond if they have the same leaves, and other than one child.
"""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from spill.formats.parquet.leaves import leaf_types
from spill.formats.parquet.metadata import Footer
from spill.formats.parquet.thrift import Struct, read_struct
from spill.formats.parquet.thrift_fields import MISSING
from spill.metadata.fields import ANNOTATION_KEY
from spill_rowformat.parts import child_fields
from spill_rowformat.plain.nested import with_child_fields

_FILE_SCHEMA = 2
_TYPE, _LENGTH, _CHILDREN, _CONVERTED, _LOGICAL = 1, 2, 5, 6, 10
_ENUM, _TIME, _BSON, _IS_UTC = 4, 7, 13, 1
_ARROW_LOGICAL_TYPES = 1, 2, 3, 5, 6, 8, 10, 11, 12, 14, 15
_ENUM_OR_TIME_OR_BSON, _INTERVAL = (4, 7, 8, 20), 21  # As converted types.


def annotated(schema: pa.Schema, footer: Footer) -> pa.Schema:
    elements, found = footer.elements, {}
    logical_types = np.frombuffer(footer.data, np.uint8)[elements["logical"].clip(0)] >> 4
    is_foreign = np.where(
        elements["logical"] == MISSING,
        np.isin(elements["converted"], [*_ENUM_OR_TIME_OR_BSON, _INTERVAL]),
        ~np.isin(logical_types, _ARROW_LOGICAL_TYPES),
    )
    if not is_foreign.any():
        return schema
    for leaves, index in _elements_by_leaves(elements["children"].tolist()).items():
        if is_foreign[index]:
            element, _ = read_struct(footer.data, footer.element_starts[index])
            time = element.get(_LOGICAL, {}).get(_TIME)
            if not isinstance(time, Struct) or time.get(_IS_UTC):
                found[leaves] = element.only(_TYPE, _LENGTH, _CONVERTED, _LOGICAL).to_bytes().hex()

    def annotate(field: pa.Field, leaves: range) -> pa.Field:
        if leaves not in found:
            return field
        return field.with_metadata((field.metadata or {}) | {ANNOTATION_KEY: found[leaves]})

    return pa.schema(_visited(list(schema), 0, annotate), schema.metadata)


def restore(schema: pa.Schema, footer: Struct) -> set[int]:
    """Annotates the footer that pyarrow wrote for a schema. Returns the leaves with no order."""
    elements, unordered = footer[_FILE_SCHEMA][1], set[int]()
    places = _elements_by_leaves([element.get(_CHILDREN, 0) for element in elements])

    def visit(field: pa.Field, leaves: range) -> pa.Field:
        if (wanted := _annotation(field)) and leaves in places:
            element = elements[places[leaves]]
            if element.only(_TYPE, _LENGTH) == wanted.only(_TYPE, _LENGTH):
                bare = element.changed({_CONVERTED: None, _LOGICAL: None})
                elements[places[leaves]] = bare.merged(wanted)
                unordered.update(leaves if _TYPE in wanted and not has_order(field) else ())
        return field

    _visited(list(schema), 0, visit)
    return unordered


def has_order(field: pa.Field) -> bool:
    """Whether Parquet orders its values as Arrow does."""
    if (annotation := _annotation(field)) is None:
        return True
    if isinstance(logical := annotation.get(_LOGICAL), Struct):
        return logical.keys() <= {_ENUM, _TIME, _BSON}
    return annotation.get(_CONVERTED) != _INTERVAL


def _annotation(field: pa.Field) -> Struct | None:
    if text := (field.metadata or {}).get(ANNOTATION_KEY):
        with contextlib.suppress(ValueError, IndexError):
            element, _ = read_struct(bytes.fromhex(text.decode()))
            return element.only(_TYPE, _LENGTH, _CONVERTED, _LOGICAL)
    return None


def _elements_by_leaves(child_counts: Sequence[int]) -> dict[range, int]:
    places, leaf = dict[range, int](), 0
    open_groups: list[list[int]] = []  # Each one's place, first leaf, and children to come.
    for index, count in enumerate(child_counts[1:], 1):
        open_groups.append([index, leaf, max(count, 0)])
        leaf += count <= 0
        while open_groups and not open_groups[-1][2]:
            place, first, _ = open_groups.pop()
            places.setdefault(range(first, leaf), place)
            if open_groups:
                open_groups[-1][2] -= 1
    return places


def _visited(
    fields: Sequence[pa.Field], leaf: int, visit: Callable[[pa.Field, range], pa.Field]
) -> list[pa.Field]:
    changed = []
    for field in fields:
        leaves = range(leaf, leaf := leaf + len(leaf_types(field.type)))
        if children := child_fields(field.type):
            field = field.with_type(
                with_child_fields(field.type, _visited(children, leaves.start, visit))
            )
        changed.append(field if len(children) == 1 else visit(field, leaves))
    return changed
