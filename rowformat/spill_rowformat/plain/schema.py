"""Chooses the converter of each type, and converts whole batches."""

import collections
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill_kernels import Int64s
from spill_rowformat.decoder import RowDecoder
from spill_rowformat.encoder import RowEncoder
from spill_rowformat.errors import SizeLimitError, UnsupportedTypeError
from spill_rowformat.parts import batch_of, child_fields, same_schema, schema_at
from spill_rowformat.plain.converter import Converter, ExtensionConverter
from spill_rowformat.plain.nested import NestedConverter, UnionConverter
from spill_rowformat.plain.repeats import (
    DictionaryConverter,
    OrderedDictionaryConverter,
    RunEndConverter,
)
from spill_rowformat.plain.views import BinaryViewConverter, ListViewConverter
from spill_rowformat.type_tree import TypeTree, kind_and_width

# Kernels recurse once for each level. Arrow's own readers stop at 64.
MAX_DEPTH = 60


def converter_of(field: pa.Field) -> Converter:
    try:
        return _converter(field.type, 0)
    except UnsupportedTypeError as error:
        raise UnsupportedTypeError(f"column {field.name!r}: {error}") from None


def _converter(data_type: pa.DataType, depth: int) -> Converter:
    if depth > MAX_DEPTH:
        raise UnsupportedTypeError(f"its type is nested more than {MAX_DEPTH} levels deep")
    types = pa.types
    if isinstance(data_type, pa.BaseExtensionType):
        return ExtensionConverter(data_type, _converter(data_type.storage_type, depth))
    if types.is_dictionary(data_type):
        make = OrderedDictionaryConverter if data_type.ordered else DictionaryConverter
        return make(data_type, _converter(data_type.value_type, depth + 1))
    if types.is_string_view(data_type) or types.is_binary_view(data_type):
        return BinaryViewConverter(data_type)

    children = [_converter(field.type, depth + 1) for field in child_fields(data_type)]
    if types.is_run_end_encoded(data_type):
        return RunEndConverter(data_type, children[1])
    if types.is_list_view(data_type) or types.is_large_list_view(data_type):
        return ListViewConverter(data_type, children[0])
    if types.is_union(data_type):
        if not children:  # It can hold no value, and Arrow crashes in making its nulls.
            raise UnsupportedTypeError("a union has no fields")
        return UnionConverter(data_type, children)
    kind_and_width(data_type)  # Refuses a type that Arrow added after this was written.
    if all(child.is_plain for child in children):
        return Converter(data_type, children=children)
    return NestedConverter(data_type, children)


_recent: collections.deque["PlainSchema"] = collections.deque(maxlen=8)


def plain_schema(schema: pa.Schema) -> "PlainSchema":
    """Reuses a recent PlainSchema, with its codecs, unless it would remember an order."""
    if not isinstance(schema, pa.Schema):
        raise TypeError(f"expected a pyarrow Schema, not {type(schema).__name__}")
    for known in list(_recent):
        is_equal = known.original is schema or known.original.equals(schema, check_metadata=True)
        if is_equal and (known.is_plain or same_schema(known.original, schema)):
            return known
    if not (made := PlainSchema(schema)).ordered_dictionaries:
        _recent.appendleft(made)
    return made


class PlainSchema:
    """A schema beside its plain counterpart. Threads may share it."""

    def __init__(self, schema: pa.Schema, converters: Sequence[Converter] | None = None) -> None:
        self.original = schema
        self.converters = (
            [converter_of(field) for field in schema] if converters is None else converters
        )
        self.is_plain = all(converter.is_plain for converter in self.converters)
        fields = [
            f.with_type(converter.plain_type)
            for f, converter in zip(schema, self.converters, strict=True)
        ]
        self.plain = pa.schema(fields, schema.metadata)

    def select(self, indices: Sequence[int]) -> "PlainSchema":
        return PlainSchema(
            schema_at(self.original, indices), [self.converters[index] for index in indices]
        )

    @functools.cached_property
    def tree(self) -> TypeTree:
        return TypeTree(self.plain)

    @functools.cached_property
    def encoder(self) -> RowEncoder:
        return RowEncoder(self.plain)

    @functools.cached_property
    def decoder(self) -> RowDecoder:
        return RowDecoder(self.plain)

    @functools.cached_property
    def dictionaries(self) -> list[DictionaryConverter]:
        converters = (each for converter in self.converters for each in converter.walk())
        return [converter for converter in converters if isinstance(converter, DictionaryConverter)]

    @property
    def ordered_dictionaries(self) -> list[OrderedDictionaryConverter]:
        return [
            converter
            for converter in self.dictionaries
            if isinstance(converter, OrderedDictionaryConverter)
        ]

    def with_growing_dictionaries(self) -> "PlainSchema":
        """A copy, for one thread, whose dictionaries each extend those of the batch before."""
        schema = PlainSchema(self.original, [converter.copy() for converter in self.converters])
        for converter in schema.dictionaries:
            converter.grown = pa.array([], pa.large_binary())
        return schema

    @property
    def dictionary_bytes(self) -> int:
        return sum(
            converter.grown.nbytes for converter in self.dictionaries if converter.grown is not None
        )

    def to_plain(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if self.is_plain:
            return batch
        columns = [
            converter.to_plain(c)
            for converter, c in zip(self.converters, batch.columns, strict=True)
        ]
        return batch_of(self.plain, columns, batch.num_rows)

    def from_plain(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if self.is_plain and batch.schema.equals(self.original, check_metadata=True):
            return batch
        columns = []
        for field, converter, c in zip(self.original, self.converters, batch.columns, strict=True):
            try:
                columns.append(converter.from_plain(c))
            except SizeLimitError as error:
                raise SizeLimitError(f"column {field.name!r} has {error}") from None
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
        for converter, column in zip(self.converters, batch.columns, strict=True):
            sizes += converter.plain_sizes(column)
        return sizes
