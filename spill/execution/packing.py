"""Columns into lazy rows and back, and the choice of columns."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from spill.batches.sizing import SomeColumns, cut
from spill.execution.operator import Operator, Transform
from spill.runtime.decoding import JointDecoder
from spill.runtime.job import Job
from spill.sources.request import ValueRange
from spill_rowformat.decoder import RowDecoder
from spill_rowformat.encoder import RowEncoder
from spill_rowformat.parts import batch_of, schema_at
from spill_rowformat.plain import PlainSchema


class Select(Transform):
    working_batches = 0

    def __init__(self, source: Operator, columns: Sequence[int]) -> None:
        super().__init__(schema_at(source.schema, columns), source)
        self._columns, self._narrowed = list(columns), SomeColumns(source.schema, columns)

    def narrow_to(self, wanted: ValueRange) -> None:
        self.inputs[0].narrow_to(wanted._replace(column=self._columns[wanted.column]))

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        yield self._narrowed.of(batch)


class Pack(Transform):
    """Replaces each bundle of columns by a last column of lazy rows.

    One step does them all, since every step of a task is given room for a batch.
    """

    def __init__(self, source: Operator, bundles: Sequence[Sequence[int]]) -> None:
        self._packed = {column for bundle in bundles for column in bundle}
        self._kept = [index for index in range(len(source.schema)) if index not in self._packed]
        self._narrowed = SomeColumns(source.schema, self._kept)
        self._encoders = [(own, RowEncoder(schema_at(source.schema, own))) for own in bundles]
        lazy = [pa.field("lazy", pa.large_binary())] * len(bundles)
        super().__init__(pa.schema([*schema_at(source.schema, self._kept), *lazy]), source)

    def narrow_to(self, wanted: ValueRange) -> None:
        self.inputs[0].narrow_to(wanted._replace(column=self._kept[wanted.column]))

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        rows = [encoder.encode(batch.select(own)) for own, encoder in self._encoders]
        self.job.count("values_encoded", batch.num_rows * len(self._packed))
        yield batch_of(self.schema, [*self._narrowed.of(batch).columns, *rows], batch.num_rows)


class LazyFields(NamedTuple):
    column: int
    contents: pa.Schema
    fields: Sequence[int]
    keep_rows: bool


class Unpack(Transform):
    """Adds some fields of some columns of lazy rows as last columns."""

    working_batches = 2

    def __init__(self, source: Operator, wanted: Sequence[LazyFields]) -> None:
        self._columns = [each.column for each in wanted]
        spent = {each.column for each in wanted if not each.keep_rows}
        self._kept = [index for index in range(len(source.schema)) if index not in spent]
        self._narrowed = SomeColumns(source.schema, self._kept)
        self._decoders = [RowDecoder(each.contents, each.fields) for each in wanted]
        fields = [field for decoder in self._decoders for field in decoder.schema]
        super().__init__(pa.schema([*schema_at(source.schema, self._kept), *fields]), source)

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._plain = PlainSchema(self.schema)
        self._decoder = JointDecoder(self._decoders, job)

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        kept, lazy = self._narrowed.of(batch), batch.select(self._columns).columns
        for rows, fields in self._decoder.decode(lazy, self.job.batch_bytes * 3 // 2):
            decoded = batch_of(self.schema, [*kept[rows].columns, *fields], rows.stop - rows.start)
            del fields
            yield from cut(decoded, self._plain, 2 * self.job.batch_bytes)  # Bits weigh more.
            del decoded
