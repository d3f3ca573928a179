"""The body of a raw block: Arrow's own buffers, each behind its length. All numbers are u32.

body    rows, then an array for each column
array   null_count, validity_length, validity,
        buffer_count, (length, bytes)...,
        child_count, (child_rows, array)...

This takes any type, and names any damage. Kernels do the same for plain types, without a call for
each array: see `plain_writer.py` and `plain_reader.py`.
"""

import struct

import numpy as np
import pyarrow as pa

from spill_kernels.raw import moved
from spill_rowformat.errors import CorruptDataError, SizeLimitError
from spill_rowformat.parts import (
    assemble,
    batch_of,
    offsets_of,
    sliced_bits,
    split_nested,
    validity_of,
    values_of,
)
from spill_rowformat.plain import Converter, PlainSchema
from spill_rowformat.plain.converter import ExtensionConverter
from spill_rowformat.plain.nested import NestedConverter, UnionConverter
from spill_rowformat.plain.repeats import DictionaryConverter, RunEndConverter
from spill_rowformat.plain.views import BinaryViewConverter
from spill_rowformat.type_tree import Kind, kind_and_width
from spill_rowformat.validation import check_ascending, validate_values

_U32 = struct.Struct("<I")


def write_body(batch: pa.RecordBatch, schema: PlainSchema) -> list[memoryview]:
    """The body in pieces, which point into the batch wherever they can."""
    writer = _Writer()
    writer.number(batch.num_rows)
    for column, converter in zip(batch.columns, schema.converters, strict=True):
        writer.array(column, converter)
    return writer.finish()


def read_body(
    body: memoryview, schema: PlainSchema, max_bytes: int, validate: bool
) -> pa.RecordBatch:
    """Structure is always checked; `validate` adds UTF-8, decimal precision and time ranges."""
    reader = _Reader(body, max_bytes, validate)
    try:
        rows = reader.number()
        batch = batch_of(
            schema.original,
            [reader.array(converter, rows) for converter in schema.converters],
            rows,
        )
    except (CorruptDataError, SizeLimitError):
        raise
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise CorruptDataError(f"a block is damaged, or has another schema: {error}") from None
    if reader.position != len(body):
        raise CorruptDataError("a block has bytes left after its last column")
    return batch


def _child_converters(converter: Converter) -> list[Converter]:
    """One for each of Arrow's children, among which a run-end array counts its run ends."""
    if isinstance(converter, RunEndConverter):
        return [Converter(converter.type.run_end_type), *converter.children]
    return list(converter.children)


def _has_plain_layout(converter: Converter) -> bool:
    """Whether the array's own layout is that of a plain type, whatever lies below it."""
    return converter.is_plain or isinstance(converter, NestedConverter)


class _Writer:
    def __init__(self) -> None:
        self._pieces: list[memoryview] = []
        self._numbers: list[int] = []

    def number(self, value: int) -> None:
        if value >> 32:
            raise SizeLimitError("a block's buffers and row counts must each stay under 2**32")
        self._numbers.append(value)

    def array(self, array: pa.Array, converter: Converter) -> None:
        if isinstance(converter, ExtensionConverter):
            return self.array(array.storage, converter.children[0])
        if isinstance(converter, DictionaryConverter):
            values = converter.children[0]
            return self.array(values.from_plain(converter.to_plain(array)), values)

        validity, buffers, children = (
            _plain_parts(array) if _has_plain_layout(converter) else _parts(array, converter)
        )
        self.number(array.null_count)
        self._buffer(validity)
        self.number(len(buffers))
        for buffer in buffers:
            self._buffer(buffer)
        self.number(len(children))
        for child, child_converter in zip(children, _child_converters(converter), strict=True):
            self.number(len(child))
            self.array(child, child_converter)
        return None

    def finish(self) -> list[memoryview]:
        self._pieces.append(memoryview(struct.pack(f"<{len(self._numbers)}I", *self._numbers)))
        self._numbers = []
        return self._pieces

    def _buffer(self, buffer: pa.Buffer | None) -> None:
        self.number(0 if buffer is None else buffer.size)
        if buffer is not None and buffer.size:
            self.finish().append(memoryview(buffer).cast("B"))


_Parts = tuple[pa.Buffer | None, list[pa.Buffer | None], list[pa.Array]]


def _plain_parts(array: pa.Array) -> _Parts:
    kind, width = kind_and_width(array.type)
    if kind > Kind.BINARY:
        (validity, *buffers), children = split_nested(array)
        return validity, buffers, children
    if kind == Kind.NULL:
        return None, [], []
    data, start, count = array.buffers()[-1], array.offset, len(array)
    if kind == Kind.BINARY:
        offsets, start, size = offsets_of(array)
        buffers = [pa.py_buffer(offsets), data.slice(start, size) if size else None]
    elif kind == Kind.BOOL:
        buffers = [sliced_bits(data, start, count) if count else None]
    else:
        buffers = [data.slice(start * width, count * width) if count * width else None]
    return validity_of(array), buffers, []


def _parts(array: pa.Array, converter: Converter) -> _Parts:
    """Views, unions and run ends are rebuilt, which drops whatever lies outside their slice."""
    if isinstance(converter, RunEndConverter):
        values, repeats = converter.runs(array)
        return None, [], [pa.array(np.cumsum(repeats), converter.type.run_end_type), values]
    array = converter.from_plain(converter.to_plain(array))
    if isinstance(converter, BinaryViewConverter):
        views = pa.py_buffer(values_of(array, 1, "V16"))
        return validity_of(array), [views, *filter(None, array.buffers()[2:])], []
    buffers = array.buffers()[1 : array.type.num_buffers]
    if pa.types.is_union(array.type):
        return None, buffers, [array.field(index) for index in range(array.type.num_fields)]
    return validity_of(array), buffers, [array.values]


class _Reader:
    def __init__(self, body: memoryview, max_bytes: int, validate: bool) -> None:
        self._body, self._buffer = body, pa.py_buffer(body)
        self._max_bytes, self._validate = max_bytes, validate
        self.position = 0
        self._longest = 0  # Of the arrays read since the latest dictionary began.

    def number(self) -> int:
        number: int = _U32.unpack_from(self._body, self._advance(4))[0]
        return number

    def array(self, converter: Converter, length: int) -> pa.Array:
        if isinstance(converter, ExtensionConverter):
            return pa.ExtensionArray.from_storage(
                converter.type, self.array(converter.children[0], length)
            )
        if isinstance(converter, DictionaryConverter):
            return self._dictionary(converter, length)

        self._longest = max(self._longest, length)
        kind, width = kind_and_width(converter.type) if _has_plain_layout(converter) else (None, 8)
        null_count, validity = self.number(), self._next_buffer(1)
        # The second buffer of a binary array is bytes. Nothing needs more alignment than a word.
        alignment = min(width, 8) if kind != Kind.FIXED else 8 if width in (8, 16) else 1
        buffers = [
            self._next_buffer(1 if kind == Kind.BINARY and index else max(alignment, 1))
            for index in range(self.number())
        ]
        converters = _child_converters(converter)
        if self.number() != len(converters):
            raise CorruptDataError(f"a block's array has the wrong children for {converter.type}")
        children = [self.array(child, self.number()) for child in converters]

        if validity.size and (
            kind == Kind.NULL or isinstance(converter, RunEndConverter | UnionConverter)
        ):
            raise CorruptDataError(f"an array of {converter.type} cannot have a validity buffer")
        array = assemble(
            converter.type, length, [validity if validity.size else None, *buffers], children
        )
        if array.null_count != null_count and kind != Kind.NULL:
            raise CorruptDataError("a block's null count does not match its validity bits")
        self._check(array, kind, width, buffers)
        return array

    def _dictionary(self, converter: DictionaryConverter, length: int) -> pa.Array:
        """Finding equal values spells them all out, and nulls, runs and views can hide many."""
        values = converter.children[0]
        self._longest = 0
        array = self.array(values, length)
        if 8 * self._longest > self._max_bytes or values.plain_sizes(array).sum() > self._max_bytes:
            raise SizeLimitError(
                f"a dictionary's values are over the limit of {self._max_bytes:,} bytes"
            )
        return converter.from_plain(values.to_plain(array))

    def _check(
        self, array: pa.Array, kind: Kind | None, width: int, buffers: list[pa.Buffer]
    ) -> None:
        """Arrow has checked the buffers' sizes, and the first and last offset."""
        if kind is None:
            array.validate(full=True)
        elif width and buffers[0].size != width * (len(array) + (kind >= Kind.BINARY)):
            raise CorruptDataError(f"a block's buffer has the wrong size for {array.type}")
        elif Kind.BINARY <= kind < Kind.FIXED_LIST:
            check_ascending(offsets := np.frombuffer(buffers[0], f"i{width}"))
            if offsets[0] != 0:  # Arrow looks at no offset of an empty array.
                raise CorruptDataError("a block's offsets do not start at zero")
        if self._validate and kind is not None and kind <= Kind.BINARY:
            validate_values(array)

    def _advance(self, size: int) -> int:
        start, self.position = self.position, self.position + size
        if self.position > len(self._body):
            raise CorruptDataError("a block ends before its last column")
        return start

    def _next_buffer(self, alignment: int) -> pa.Buffer:
        size = self.number()
        buffer = self._buffer.slice(self._advance(size), size)
        return buffer if buffer.address % alignment == 0 else moved(buffer, size, size)
