"""One schema for the files of a dataset. A column on which they conflict fails only if read."""

import dataclasses
from typing import NamedTuple, Self

import pyarrow as pa

from spill import metadata
from spill.batches.widening import MismatchError, MissingFieldError, Widening, matching_names
from spill.formats.reading import DataFile
from spill_rowformat.packed import packed_layout
from spill_rowformat.parts import same_schema

UNION_ADVICE = "to fill the gaps with nulls, give union_by_name=True (--union-by-name)"


class Part(NamedTuple):
    """A file, or a plan, whose rows will follow others."""

    name: str
    schema: pa.Schema
    lazy_columns: frozenset[int] = frozenset()
    exceeds_nanoseconds: bool = False

    @classmethod
    def of(cls, file: DataFile) -> Self:
        return cls(repr(str(file.file)), file.schema, file.lazy_columns, file.exceeds_nanoseconds)


class Unifier:
    """Columns keep the order in which they first appear."""

    def __init__(self, first: Part, union_by_name: bool) -> None:
        self.schema, self._first_name = first.schema, first.name
        self._widening = Widening(union_by_name, avoids_nanoseconds=first.exceeds_nanoseconds)
        self.conflicts: dict[int, str] = {}
        self.incomplete: set[str] = set()
        """The columns that some files lack."""
        self.lazy_columns = first.lazy_columns
        """Lazy rows pass as they are only if every file has them, for just the same type."""

    def add(self, part: Part) -> None:
        ours, theirs = metadata.of_some_rows(self.schema), metadata.of_some_rows(part.schema)
        places = matching_names(ours.names, theirs.names)
        self.lazy_columns = frozenset(
            column
            for column in self.lazy_columns
            if places[column] in part.lazy_columns
            and ours[column].type == theirs[places[column]].type
        )
        if part.exceeds_nanoseconds:
            self._widening = dataclasses.replace(self._widening, avoids_nanoseconds=True)
        if same_schema(ours, theirs, check_metadata=True):
            self.schema = ours
            return

        name, matched = part.name, set(places)
        places += [place for place in range(len(theirs)) if place not in matched]
        fields = []
        for column, place in enumerate(places):
            if place is None:
                fields.append(self._with_gaps(column, ours[column], self._first_name, name))
            elif column >= len(ours):
                fields.append(self._with_gaps(column, theirs[place], name, self._first_name))
            else:
                fields.append(self._common(column, ours[column], theirs[place], name))
                layouts = packed_layout(ours, ours[column]), packed_layout(theirs, theirs[place])
                if all(layouts) and layouts[0] != layouts[1]:
                    self.conflicts[column] = (
                        f"the packed column {ours[column].name!r} holds other fields, or another "
                        f"order of them, in {name} than before it: unpack each first"
                    )
        origins = metadata.Origin(ours, range(len(ours))), metadata.Origin(theirs, places)
        self.schema = metadata.described(fields, *origins, are_files=True)

    def _with_gaps(self, column: int, field: pa.Field, has: str, lacks: str) -> pa.Field:
        self.incomplete.add(field.name)
        if not self._widening.fills_missing_fields:
            message = f"{lacks} lacks the column {field.name!r}, which {has} has: {UNION_ADVICE}"
            self.conflicts.setdefault(column, message)
        return field.with_nullable(True)

    def _common(self, column: int, ours: pa.Field, theirs: pa.Field, name: str) -> pa.Field:
        try:
            return self._widening.common_field(ours, theirs)
        except MismatchError as error:
            advice = f": {UNION_ADVICE}" * isinstance(error, MissingFieldError)
            self.conflicts.setdefault(
                column,
                f"column {ours.name!r} is {theirs.type} in {name}, "
                f"but {ours.type} before it{advice}",
            )
            return ours
