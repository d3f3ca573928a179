"""What the metadata of single fields says, at any depth: Parquet's ids and annotations."""

import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from spill_rowformat.parts import child_fields
from spill_rowformat.plain.nested import with_child_fields

ANNOTATION_KEY = b"spill.parquet_type"
"""A logical type that Arrow lacks, which a Parquet output is given back."""
# Polars reads a value that is not among those of an enum as null.
_KEYS_ABOUT_VALUES = ANNOTATION_KEY, b"_PL_ENUM_VALUES", b"_PL_ENUM_VALUES2"
_ID_KEY = b"PARQUET:field_id"


def with_agreed_annotations(field: pa.Field, origin: pa.Field) -> pa.Field:
    """Without those that some of its values did not come with."""
    if pa.types.is_null(origin.type) or field.equals(origin, check_metadata=True):
        return field
    children, others = child_fields(field.type), child_fields(origin.type)
    if pa.types.is_struct(field.type):
        by_name = {other.name: other for other in others}
        others = [by_name.get(child.name, child) for child in children]
    if children and len(children) == len(others):
        agreed = list(map(with_agreed_annotations, children, others))
        field = field.with_type(with_child_fields(field.type, agreed))
    own, theirs = field.metadata or {}, origin.metadata or {}
    kept = {k: v for k, v in own.items() if k not in _KEYS_ABOUT_VALUES or v == theirs.get(k)}
    return field if kept == own else field.with_metadata(kept)


def with_unique_ids(fields: Sequence[pa.Field]) -> Sequence[pa.Field]:
    """The first to have an id keeps it. The others get ids that none has."""
    ids = [number for field in fields for number in _ids(field)]
    if len(set(ids)) == len(ids):
        return fields
    taken, unused = set[int](), itertools.count(max(ids) + 1)

    def renumbered(field: pa.Field) -> pa.Field:
        if (number := _own_id(field)) in taken:
            field = field.with_metadata(field.metadata | {_ID_KEY: str(next(unused))})
        elif number is not None:
            taken.add(number)
        children = list(map(renumbered, child_fields(field.type)))
        return field.with_type(with_child_fields(field.type, children)) if children else field

    return list(map(renumbered, fields))


def _own_id(field: pa.Field) -> int | None:
    text = (field.metadata or {}).get(_ID_KEY, b"")
    return int(text) if text.isdigit() and len(text) <= 10 else None


def _ids(field: pa.Field) -> Iterator[int]:
    if (number := _own_id(field)) is not None:
        yield number
    for child in child_fields(field.type):
        yield from _ids(child)
