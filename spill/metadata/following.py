"""The schema of a step's result, from those of its inputs. Keys that we do not know are kept."""

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import pyarrow as pa

from spill.metadata.conventions import CONVENTIONS, Columns, Convention, Document
from spill.metadata.fields import with_agreed_annotations, with_unique_ids
from spill_rowformat.packed import SCHEMA_KEY_PREFIX

# Whole schemas in other languages, which their readers would take over the file's own.
_FOREIGN_SCHEMAS = b"parquet.avro.schema", b"avro.schema", b"iceberg.schema"
# Anyone may write anything under a key. What does not have its usual shape cannot be kept true.
_MALFORMED = ValueError, LookupError, TypeError, AttributeError, RecursionError


class Origin(NamedTuple):
    schema: pa.Schema
    columns: Sequence[int | None]
    """For each of the first columns of a result, the one here whose values it has, if any."""

    @classmethod
    def whole(cls, schema: pa.Schema) -> Self:
        return cls(schema, range(len(schema)))

    def new_names(self, fields: Sequence[pa.Field]) -> list[tuple[str, str, bool]]:
        """Each column's name here and in the result, and whether it has kept its type."""
        pairs = (
            (self.schema[c], f) for c, f in zip(self.columns, fields, strict=False) if c is not None
        )
        return [(old.name, new.name, old.type == new.type) for old, new in pairs]


def described(fields: Sequence[pa.Field], *origins: Origin, are_files: bool = False) -> pa.Schema:
    """A column keeps a description if all its origins that have that kind agree on it.

    For all else the first origin leads. Further files of one table add no keys of their own.
    """
    first = origins[0].schema
    is_unchanged = list(origins[0].columns) == list(range(len(fields))) and first == pa.schema(
        fields
    )
    if is_unchanged and len(origins) == 1:
        return first
    kept: dict[bytes, bytes] = {}
    for origin in origins[: 1 if are_files else None]:
        kept |= {k: v for k, v in (origin.schema.metadata or {}).items() if k not in kept}
    for key in list(kept):
        if key.startswith(SCHEMA_KEY_PREFIX) or (key in _FOREIGN_SCHEMAS and not is_unchanged):
            del kept[key]
    for origin in reversed(origins):
        if own := origin.schema.metadata:
            for old, new, _ in origin.new_names(fields):
                if contents := own.get(SCHEMA_KEY_PREFIX + old.encode()):
                    kept[SCHEMA_KEY_PREFIX + new.encode()] = contents
    for convention in CONVENTIONS:
        if any(convention.key in (origin.schema.metadata or {}) for origin in origins):
            _update(kept, convention.key, functools.partial(_followed, convention, fields, origins))

    fields = list(fields)
    for origin in origins:
        for place, column in enumerate(origin.columns):
            if column is not None:
                fields[place] = with_agreed_annotations(fields[place], origin.schema[column])
    return pa.schema(with_unique_ids(fields), kept or None)


def _followed(
    convention: Convention, fields: Sequence[pa.Field], origins: Sequence[Origin]
) -> Document | None:
    documents, claims = [], dict[str, list[Any]]()
    for origin in origins:
        if (text := (origin.schema.metadata or {}).get(convention.key)) is not None:
            documents.append((origin, document := json.loads(text)))
            entries = convention.entries(document)
            for old, new, is_same_type in origin.new_names(fields):
                entry = entries.get(old) if is_same_type else None
                claims.setdefault(new, []).append(entry and convention.renamed(entry, old, new))
    for name, each in claims.items():
        convention.compare(name, each)
    agreed = {
        name: each[0]
        for name, each in claims.items()
        if each[0] and each.count(each[0]) == len(each)
    }
    leader, document = documents[0]
    new_names = {old: new for old, new, _ in reversed(leader.new_names(fields))}
    return convention.rebuilt(document, Columns(fields, agreed, new_names, leader is origins[0]))


def of_reordered_rows(schema: pa.Schema) -> pa.Schema:
    return _with_each_document(schema, lambda convention: convention.of_reordered_rows)


def of_some_rows(schema: pa.Schema) -> pa.Schema:
    """For a table that has only some of these rows, or others too, in any order."""
    return _with_each_document(schema, lambda convention: convention.of_some_rows)


def _with_each_document(
    schema: pa.Schema, change_of: Callable[[Convention], Callable[[Document], Document]]
) -> pa.Schema:
    kept = dict(schema.metadata or {})
    for convention in CONVENTIONS:
        with contextlib.suppress(*_MALFORMED):
            changed = change_of(convention)(document := json.loads(kept[convention.key]))
            if changed != document:
                kept[convention.key] = json.dumps(changed).encode()
    return schema.with_metadata(kept) if kept else schema


def _update(kept: dict[bytes, bytes], key: bytes, make: Callable[[], Document | None]) -> None:
    try:
        document = make()
    except _MALFORMED:
        document = None
    if document is None:
        kept.pop(key, None)
    else:
        kept[key] = json.dumps(document).encode()
