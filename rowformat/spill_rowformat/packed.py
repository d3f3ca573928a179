"""Several columns as one binary column of lazy rows, which any engine can carry.

The column's type is plain `large_binary`, since other engines drop or mishandle extension types.
What it holds is described in the schema's metadata, and in the field's for engines that keep that.
"""

import base64
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from spill_rowformat.errors import CorruptDataError, UnsupportedTypeError
from spill_rowformat.parts import batch_of, batches_of, child_fields, schema_at
from spill_rowformat.plain import PlainSchema
from spill_rowformat.rows import decode_plain, field_indices, schema_ordered_like

FORMAT_VERSION = 1
_FIELD_KEY = b"spill.packed"
SCHEMA_KEY_PREFIX = b"spill.packed:"


def pack(data: Any, columns: Sequence[str | int], *, into: str = "packed") -> Any:
    """Replace some columns by one last column of lazy rows.

    `data` is a batch, a table or any Arrow stream; the result is a batch, a table or a
    RecordBatchReader to match. `unpack` puts the columns back where they were.
    """
    data = _as_arrow(data)
    schema = data.schema
    chosen = field_indices(schema, columns)
    kept = [index for index in range(len(schema)) if index not in chosen]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"a column is listed twice in {list(columns)}")
    if into in [schema.names[index] for index in kept]:
        raise ValueError(f"there is already a column {into!r}: choose another with into=")

    contents = PlainSchema(schema_at(schema, chosen).remove_metadata())
    batches: Iterable[pa.RecordBatch] = data if _is_stream(data) else batches_of(data)
    if contents.ordered_dictionaries:
        seen = list(itertools.islice(batches, 1) if _is_stream(data) else batches)
        batches = itertools.chain(seen, data) if _is_stream(data) else seen
        for batch in seen:
            contents.to_plain(batch.select(chosen).slice(0, 0))
    description = _Contents(contents, chosen).to_json()

    field = pa.field(into, pa.large_binary(), nullable=False, metadata={_FIELD_KEY: description})
    metadata = {**(schema.metadata or {}), SCHEMA_KEY_PREFIX + into.encode(): description}
    packed_schema = pa.schema([*(schema.field(index) for index in kept), field], metadata)
    orders = [converter.order for converter in contents.ordered_dictionaries]

    def pack_batch(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        rows = contents.encoder.encode(contents.to_plain(batch.select(chosen)))
        if orders != [converter.order for converter in contents.ordered_dictionaries]:
            raise UnsupportedTypeError(
                "an ordered dictionary gains values in mid-stream: pack a table instead"
            )
        yield batch_of(packed_schema, [*batch.select(kept).columns, rows], batch.num_rows)

    return _like(data, packed_schema, batches, pack_batch)


def unpack(
    data: Any,
    *,
    column: str | None = None,
    schema: pa.Schema | None = None,
    like: pa.RecordBatch | pa.Table | None = None,
    max_bytes: int | None = None,
    validate: bool = True,
) -> Any:
    """Replace a packed column by the columns in it. A null row gives a null in each of them.

    Args:
        column: The packed column, if there are several or an engine dropped the metadata.
        schema: The packed fields in their order, if an engine dropped the metadata.
        like, max_bytes, validate: As for `decode_rows`; `max_bytes` applies to each batch.
    """
    data = _as_arrow(data)
    outer = data.schema
    (index,) = field_indices(outer, [_only_packed_column(outer) if column is None else column])
    field = outer.field(index)
    if schema is not None:
        contents = _Contents(schema_ordered_like(schema, like), [])
    elif description := _description(outer, field):
        contents = _Contents.from_json(description)
    else:
        raise ValueError(f"nothing says what column {field.name!r} holds: pass schema=")

    inner = contents.schema.original
    if field.nullable if _is_stream(data) else data.column(index).null_count:
        inner = pa.schema([each.with_nullable(True) for each in inner])
    restored = PlainSchema(inner, contents.schema.converters)
    order = contents.output_order(len(outer), index)
    fields = [*outer, *inner]
    metadata = dict(outer.metadata or {})
    metadata.pop(SCHEMA_KEY_PREFIX + field.name.encode(), None)
    unpacked_schema = pa.schema([fields[position] for position in order], metadata or None)

    def unpack_batch(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        plain, start = decode_plain(restored.decoder, batch.column(index), max_bytes, validate), 0
        if isinstance(data, pa.RecordBatch):
            parts: Iterable[pa.RecordBatch] = [restored.from_plain(plain)]
        else:
            parts = restored.from_plain_in_parts(plain)
        for part in parts:
            columns = [*batch.slice(start, part.num_rows).columns, *part.columns]
            yield batch_of(
                unpacked_schema, [columns[position] for position in order], part.num_rows
            )
            start += part.num_rows

    return _like(
        data, unpacked_schema, data if _is_stream(data) else batches_of(data), unpack_batch
    )


@dataclass
class _Contents:
    """What a packed column holds: its fields, their dictionaries' order, and where they stood."""

    schema: PlainSchema
    positions: list[int]

    def to_json(self) -> bytes:
        def text(data: bytes) -> str:
            return base64.b64encode(data).decode()

        orders = [converter.order.to_pylist() for converter in self.schema.ordered_dictionaries]
        description = {
            "version": FORMAT_VERSION,
            "schema": text(self.schema.original.serialize()),
            "positions": self.positions,
            "orders": [[text(entry) for entry in order] for order in orders],
        }
        return json.dumps(description, separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, text: bytes) -> "_Contents":
        try:
            description = json.loads(text)
            if (version := description["version"]) != FORMAT_VERSION:
                raise ValueError(f"it has format version {version!r}; a newer spill can read it")
            stored = pa.py_buffer(base64.b64decode(description["schema"]))
            schema = PlainSchema(pa.ipc.read_schema(stored))
            for converter, order in zip(
                schema.ordered_dictionaries, description["orders"], strict=True
            ):
                converter.learn(pa.array(map(base64.b64decode, order), pa.large_binary()))
            positions = [int(position) for position in description["positions"]]
            if len(positions) != len(schema.original):
                raise ValueError("its positions do not match its fields")
        except (ValueError, KeyError, TypeError, OSError, pa.ArrowException) as error:
            raise CorruptDataError(f"a packed column's metadata is unreadable: {error}") from None
        return cls(schema, positions)

    def output_order(self, outer_count: int, packed_index: int) -> list[int]:
        """Indices into the outer columns followed by the packed ones, without the packed column."""
        order = [index for index in range(outer_count) if index != packed_index]
        positions = self.positions or range(packed_index, packed_index + len(self.schema.original))
        for position, index in sorted(zip(positions, itertools.count(outer_count))):
            order.insert(position, index)
        return order


def packed_layout(schema: pa.Schema, field: pa.Field) -> object:
    """Equal for packed columns whose rows can be unpacked together. None for any other column."""
    is_binary = field.type in (pa.large_binary(), pa.binary(), pa.binary_view())
    description = _description(schema, field) if is_binary else None
    return description and _layout(pa.struct(_Contents.from_json(description).schema.plain))


def _layout(plain: pa.DataType) -> object:
    if pa.types.is_struct(plain):
        return [(field.name, _layout(field.type)) for field in plain]
    if fields := child_fields(plain):
        return pa.types.is_map(plain), _layout(fields[0].type)
    return str(plain).removeprefix("large_")


def _description(schema: pa.Schema, field: pa.Field) -> bytes | None:
    in_schema = (schema.metadata or {}).get(SCHEMA_KEY_PREFIX + field.name.encode())
    description: bytes | None = (field.metadata or {}).get(_FIELD_KEY, in_schema)
    return description


def _only_packed_column(schema: pa.Schema) -> str:
    names = [field.name for field in schema if _description(schema, field)]
    if not names and "packed" in schema.names:
        return "packed"
    if len(names) != 1:
        raise ValueError(f"found {len(names)} packed columns in {schema.names}: pass column=")
    return str(names[0])


def _is_stream(data: object) -> bool:
    return isinstance(data, pa.RecordBatchReader)


def _as_arrow(data: Any) -> Any:
    if isinstance(data, pa.RecordBatch | pa.Table | pa.RecordBatchReader):
        return data
    if hasattr(data, "__arrow_c_stream__"):
        return pa.RecordBatchReader.from_stream(data)
    raise TypeError(f"expected an Arrow batch, table or stream, not {type(data).__name__}")


def _like(
    data: Any,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    convert: Callable[[pa.RecordBatch], Iterator[pa.RecordBatch]],
) -> Any:
    converted = itertools.chain.from_iterable(map(convert, batches))
    if isinstance(data, pa.RecordBatch):
        return next(converted)
    if isinstance(data, pa.Table):
        return pa.Table.from_batches(converted, schema)
    return pa.RecordBatchReader.from_batches(schema, converted)
