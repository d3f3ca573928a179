"""Chooses the form of each type, and converts whole batches."""

import collections
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill_rowformat.decoder import RowDecoder
from spill_rowformat.encoder import RowEncoder
from spill_rowformat.errors import SizeLimitError, UnsupportedTypeError
from spill_rowformat.jit import Int64s
from spill_rowformat.nodes import kind_and_width
from spill_rowformat.parts import batch_of, child_fields, same_schema, schema_at
from spill_rowformat.plain.form import ExtensionForm, Form
from spill_rowformat.plain.nested import NestedForm, UnionForm
from spill_rowformat.plain.repeats import DictionaryForm, OrderedDictionaryForm, RunEndForm
from spill_rowformat.plain.views import BinaryViewForm, ListViewForm

# Kernels recurse once for each level. Arrow's own readers stop at 64.
MAX_DEPTH = 60


def form_of(field: pa.Field) -> Form:
    try:
        return _form(field.type, 0)
    except UnsupportedTypeError as error:
        raise UnsupportedTypeError(f"column {field.name!r}: {error}") from None


def _form(data_type: pa.DataType, depth: int) -> Form:
    if depth > MAX_DEPTH:
        raise UnsupportedTypeError(f"its type is nested more than {MAX_DEPTH} levels deep")
    types = pa.types
    if isinstance(data_type, pa.BaseExtensionType):
        return ExtensionForm(data_type, _form(data_type.storage_type, depth))
    if types.is_dictionary(data_type):
        make = OrderedDictionaryForm if data_type.ordered else DictionaryForm
        return make(data_type, _form(data_type.value_type, depth + 1))
    if types.is_string_view(data_type) or types.is_binary_view(data_type):
        return BinaryViewForm(data_type)

    children = [_form(field.type, depth + 1) for field in child_fields(data_type)]
    if types.is_run_end_encoded(data_type):
        return RunEndForm(data_type, children[1])
    if types.is_list_view(data_type) or types.is_large_list_view(data_type):
        return ListViewForm(data_type, children[0])
    if types.is_union(data_type):
        return UnionForm(data_type, children)
    kind_and_width(data_type)  # Refuses a type that Arrow added after this was written.
    if all(child.is_plain for child in children):
        return Form(data_type, children=children)
    return NestedForm(data_type, children)


_recent: collections.deque["PlainSchema"] = collections.deque(maxlen=8)


def plain_schema(schema: pa.Schema) -> "PlainSchema":
    """Reuses a recent PlainSchema, with its codecs, unless it would remember an order."""
    if not isinstance(schema, pa.Schema):
        raise TypeError(f"expected a pyarrow Schema, not {type(schema).__name__}")
    for known in list(_recent):
        if known.original is schema or same_schema(known.original, schema, check_metadata=True):
            return known
    if not (made := PlainSchema(schema)).ordered_dictionaries:
        _recent.appendleft(made)
    return made


class PlainSchema:
    """A schema beside its plain counterpart. Threads may share it."""

    def __init__(self, schema: pa.Schema, forms: Sequence[Form] | None = None) -> None:
        self.original = schema
        self.forms = [form_of(field) for field in schema] if forms is None else forms
        self.is_plain = all(form.is_plain for form in self.forms)
        fields = [f.with_type(form.plain_type) for f, form in zip(schema, self.forms, strict=True)]
        self.plain = pa.schema(fields, schema.metadata)

    def select(self, indices: Sequence[int]) -> "PlainSchema":
        return PlainSchema(
            schema_at(self.original, indices), [self.forms[index] for index in indices]
        )

    @functools.cached_property
    def encoder(self) -> RowEncoder:
        return RowEncoder(self.plain)

    @functools.cached_property
    def decoder(self) -> RowDecoder:
        return RowDecoder(self.plain)

    @functools.cached_property
    def dictionaries(self) -> list[DictionaryForm]:
        forms = (each for form in self.forms for each in form.walk())
        return [form for form in forms if isinstance(form, DictionaryForm)]

    @property
    def ordered_dictionaries(self) -> list[OrderedDictionaryForm]:
        return [form for form in self.dictionaries if isinstance(form, OrderedDictionaryForm)]

    def with_growing_dictionaries(self) -> "PlainSchema":
        """A copy, for one thread, whose dictionaries each extend those of the batch before."""
        schema = PlainSchema(self.original, [form.copy() for form in self.forms])
        for form in schema.dictionaries:
            form.grown = pa.array([], pa.large_binary())
        return schema

    @property
    def dictionary_bytes(self) -> int:
        return sum(form.grown.nbytes for form in self.dictionaries if form.grown is not None)

    def to_plain(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if self.is_plain:
            return batch
        columns = [form.to_plain(c) for form, c in zip(self.forms, batch.columns, strict=True)]
        return batch_of(self.plain, columns, batch.num_rows)

    def from_plain(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if self.is_plain and batch.schema.equals(self.original, check_metadata=True):
            return batch
        columns = [form.from_plain(c) for form, c in zip(self.forms, batch.columns, strict=True)]
        return batch_of(self.original, columns, batch.num_rows)

    def from_plain_in_parts(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """Halves the batch until narrow dictionary indices and run ends can count each part."""
        try:
            restored = self.from_plain(batch)
        except SizeLimitError:
            if (half := batch.num_rows // 2) == 0:
                raise
            yield from self.from_plain_in_parts(batch.slice(0, half))
            yield from self.from_plain_in_parts(batch.slice(half))
        else:
            yield restored

    def plain_sizes(self, batch: pa.RecordBatch) -> Int64s:
        sizes = np.zeros(batch.num_rows, np.int64)
        for form, column in zip(self.forms, batch.columns, strict=True):
            sizes += form.plain_sizes(column)
        return sizes
