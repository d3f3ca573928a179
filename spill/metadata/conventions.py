"""The tools that describe a table in JSON, and believe that over the file."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from spill.metadata.spark_types import spark_field

Document: TypeAlias = dict[str, Any]


class Columns(NamedTuple):
    """Those of a result."""

    fields: Sequence[pa.Field]
    entries: dict[str, Any]
    """What still holds of them, by name."""
    new_names: dict[str, str]
    """Of those that come from the table whose document is being rebuilt."""
    is_main_input: bool
    """Whether that table is the one that the result follows, such as a join's left."""


class Convention:
    key: bytes

    def entries(self, document: Document) -> dict[str, Any]:
        """What it says of each column, by name."""
        raise NotImplementedError

    def renamed(self, entry: Any, old: str, new: str) -> Any:
        return entry

    def compare(self, name: str, entries: Sequence[Any]) -> None:
        """Warns if inputs mean different things by the same values of a column."""

    def rebuilt(self, document: Document, columns: Columns) -> Document | None:
        raise NotImplementedError

    def of_reordered_rows(self, document: Document) -> Document:
        return document

    def of_some_rows(self, document: Document) -> Document:
        return self.of_reordered_rows(document)


class _Spark(Convention):
    """Spark reads just the columns that are listed, so all must be."""

    key = b"org.apache.spark.sql.parquet.row.metadata"

    def entries(self, document: Document) -> dict[str, Any]:
        return {entry["name"]: entry for entry in document["fields"]}

    def renamed(self, entry: Any, old: str, new: str) -> Any:
        return entry | {"name": new, "nullable": True}

    def rebuilt(self, document: Document, columns: Columns) -> Document | None:
        listed = [
            (columns.entries.get(field.name) or spark_field(field)) | {"nullable": field.nullable}
            for field in columns.fields
        ]
        return document | {"fields": listed}


class _Pandas(Convention):
    """An index is some of the columns, or else a range that labels rows by their position."""

    key = b"pandas"

    def entries(self, document: Document) -> dict[str, Any]:
        return {entry.get("field_name", entry["name"]): entry for entry in document["columns"]}

    def renamed(self, entry: Any, old: str, new: str) -> Any:
        return entry if old == new else entry | {"name": new, "field_name": new}

    def rebuilt(self, document: Document, columns: Columns) -> Document | None:
        names, index = columns.new_names, []
        for level in document["index_columns"] if columns.is_main_input else ():
            if not isinstance(level, str):
                index.append(level)
            elif names.get(level) in columns.entries:
                index.append(names[level])
        listed = [
            entry if name in index or entry["name"] is not None else entry | {"name": name}
            for name, entry in columns.entries.items()
        ]
        # Labels that are not text are parsed from the names, which a new name would break.
        has_old_labels = all(names.get(field.name) == field.name for field in columns.fields)
        labels = document.get("column_indexes", []) if has_old_labels else []
        return document | {"index_columns": index, "column_indexes": labels, "columns": listed}

    def of_reordered_rows(self, document: Document) -> Document:
        def only_counts(level: Any) -> bool:
            return (level["name"], level["start"], level["step"]) == (None, 0, 1)

        levels = document["index_columns"]
        kept = [level for level in levels if isinstance(level, str) or only_counts(level)]
        return document | {"index_columns": kept}

    def of_some_rows(self, document: Document) -> Document:
        kept = [level for level in document["index_columns"] if isinstance(level, str)]
        return document | {"index_columns": kept}


class _HuggingFace(Convention):
    """A fingerprint names a cache of what was worked out from just this table."""

    key = b"huggingface"

    def entries(self, document: Document) -> dict[str, Any]:
        return dict(document["info"]["features"])

    def compare(self, name: str, entries: Sequence[Any]) -> None:
        labels = (each for each in entries if isinstance(each, dict) and "_type" in each)
        if len({tuple(each["names"]) for each in labels if each["_type"] == "ClassLabel"}) > 1:
            warnings.warn(
                f"the inputs number the class labels of column {name!r} differently. "
                "The numbers are kept as they are, and the names are dropped",
                stacklevel=1,
            )

    def rebuilt(self, document: Document, columns: Columns) -> Document | None:
        names = (field.name for field in columns.fields if field.name in columns.entries)
        info = document["info"] | {"features": {name: columns.entries[name] for name in names}}
        return _without(document, "fingerprint") | {"info": info} if columns.entries else None

    def of_reordered_rows(self, document: Document) -> Document:
        return _without(document, "fingerprint")


class _GeoParquet(Convention):
    key = b"geo"

    def entries(self, document: Document) -> dict[str, Any]:
        return dict(document["columns"])

    def rebuilt(self, document: Document, columns: Columns) -> Document | None:
        if not columns.entries:
            return None
        primary = columns.new_names.get(document["primary_column"])
        own = {columns.new_names.get(name) for name in document["columns"]}
        return document | {
            "primary_column": primary
            if primary in columns.entries
            else next(iter(columns.entries)),
            "columns": {
                name: self._covered(entry, columns.new_names if name in own else {})
                for name, entry in columns.entries.items()
            },
        }

    @staticmethod
    def _covered(entry: Document, new_names: dict[str, str]) -> Document:
        """A covering is the paths to another column, which has each row's bounding box."""
        paths = entry.get("covering", {}).get("bbox", {})
        if not paths or any(path[0] not in new_names for path in paths.values()):
            return _without(entry, "covering")
        moved = {side: [new_names[path[0]], *path[1:]] for side, path in paths.items()}
        return entry | {"covering": {"bbox": moved}}

    def of_some_rows(self, document: Document) -> Document:
        unknown: Document = {"geometry_types": []}
        entries = document["columns"].items()
        return document | {"columns": {n: _without(e, "bbox") | unknown for n, e in entries}}


def _without(document: Document, key: str) -> Document:
    return {name: value for name, value in document.items() if name != key}


CONVENTIONS = _Spark(), _Pandas(), _HuggingFace(), _GeoParquet()
