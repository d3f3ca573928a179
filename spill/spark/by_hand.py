"""Packing and unpacking as steps of a DataFrame. They read no plan, so Spark Connect can do."""

import json
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import BinaryType, StructField, StructType

from spill.errors import PlanError
from spill.logical.names import column_index, column_indices
from spill.spark.tasks import mapped
from spill.spark.types import arrow_field, conformed, spark_field
from spill_rowformat.errors import CorruptDataError
from spill_rowformat.parts import batch_of
from spill_rowformat.rows import decode_rows, encode_rows

FORMAT_VERSION = 1
_KEY = "spill.packed"


def pack(frame: DataFrame, columns: str | Sequence[str], *, into: str = "packed") -> DataFrame:
    """Replace some columns by one last column of lazy rows, whose metadata says what it holds."""
    fields = list(frame.schema)
    chosen = column_indices(_named(frame), columns)
    kept = [index for index in range(len(fields)) if index not in chosen]
    if not chosen:
        raise PlanError("pack needs at least one column")
    if into.casefold() in (fields[index].name.casefold() for index in kept):
        raise PlanError(f"there is already a column {into!r}: choose another with into=")
    contents = StructType([fields[index] for index in chosen])
    schema = pa.schema(list(map(arrow_field, contents)))

    def packed(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            rows = encode_rows(conformed(batch.select(chosen), schema))
            yield batch.select(kept).append_column(into, rows.cast(pa.binary()))

    described = {"version": FORMAT_VERSION, "schema": contents.jsonValue(), "positions": chosen}
    field = StructField(into, BinaryType(), False, {_KEY: json.dumps(described)})
    return mapped(frame, packed, StructType([*(fields[index] for index in kept), field]))


def unpack(
    frame: DataFrame, *, column: str | None = None, schema: StructType | pa.Schema | None = None
) -> DataFrame:
    """Replace a packed column by the columns in it. A null row gives a null in each of them.

    Args:
        column: The packed column, if there are several or it has lost its metadata.
        schema: The packed fields in their order, if it has. A `pyarrow.Schema` is for a column
            that `spill.pack` made.
    """
    outer = list(frame.schema)
    index = column_index(_named(frame), _only_packed(outer) if column is None else column)
    if not isinstance(outer[index].dataType, BinaryType):
        raise PlanError(f"the column {outer[index].name!r} is not binary, and so is not packed")
    contents, positions = _contents(outer[index], schema)
    if outer[index].nullable:
        contents = [StructField(f.name, f.dataType, True, f.metadata) for f in contents]
    given = pa.schema(list(map(arrow_field, contents)))
    stored = schema if isinstance(schema, pa.Schema) else given
    order = [own for own in range(len(outer)) if own != index]
    places = positions or range(index, index + len(contents))
    for place, own in sorted(
        zip(places, range(len(outer), len(outer) + len(contents)), strict=True)
    ):
        order.insert(place, own)

    def unpacked(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            decoded = conformed(decode_rows(batch[index], stored), given)
            both = pa.schema([*batch.schema, *given])
            yield batch_of(both, [*batch.columns, *decoded.columns], len(batch)).select(order)

    return mapped(frame, unpacked, StructType([[*outer, *contents][own] for own in order]))


def _named(frame: DataFrame) -> pa.Schema:
    return pa.schema([(name, pa.null()) for name in frame.columns])


def _only_packed(fields: Sequence[StructField]) -> str:
    names = [field.name for field in fields if _KEY in field.metadata]
    names = names or [field.name for field in fields if field.name == "packed"]
    if len(names) != 1:
        raise PlanError(f"found {len(names)} packed columns: pass column=")
    return str(names[0])


def _contents(
    field: StructField, schema: StructType | pa.Schema | None
) -> tuple[list[StructField], list[int]]:
    """And where they stood, if that is known."""
    if schema is not None:
        return list(map(spark_field, schema) if isinstance(schema, pa.Schema) else schema), []
    if _KEY not in field.metadata:
        raise PlanError(f"nothing says what the column {field.name!r} holds: pass schema=")
    try:
        described = json.loads(field.metadata[_KEY])
        if (version := described["version"]) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version!r}; a newer spill can read it")
        contents = list(StructType.fromJson(described["schema"]))
        return contents, [int(p) for p, _ in zip(described["positions"], contents, strict=True)]
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptDataError(f"a packed column's metadata is unreadable: {error}") from None
