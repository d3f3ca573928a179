"""Columns into lazy rows and back, and the choice of columns."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from spill.operators.base import Operator, Transform
from spill_rowformat.decoder import RowDecoder
from spill_rowformat.encoder import RowEncoder
from spill_rowformat.parts import batch_of, schema_at


class Select(Transform):
    def __init__(self, source: Operator, columns: Sequence[int]) -> None:
        super().__init__(schema_at(source.schema, columns), source)
        self._columns = list(columns)

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        yield batch.select(self._columns)


class Pack(Transform):
    """Replaces some columns by one last column of lazy rows."""

    def __init__(self, source: Operator, columns: Sequence[int]) -> None:
        self._packed = list(columns)
        self._kept = [index for index in range(len(source.schema)) if index not in columns]
        self._encoder = RowEncoder(schema_at(source.schema, columns))
        lazy = pa.field("lazy", pa.large_binary())
        super().__init__(pa.schema([*schema_at(source.schema, self._kept), lazy]), source)

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        rows = self._encoder.encode(batch.select(self._packed))
        self.job.count("values_encoded", batch.num_rows * len(self._packed))
        yield batch_of(self.schema, [*batch.select(self._kept).columns, rows], batch.num_rows)


class Unpack(Transform):
    """Adds some fields of a column of lazy rows as last columns."""

    def __init__(
        self,
        source: Operator,
        column: int,
        contents: pa.Schema,
        fields: Sequence[int],
        keep_rows: bool,
    ) -> None:
        self._column = column
        self._kept = [index for index in range(len(source.schema)) if index != column or keep_rows]
        self._decoder = RowDecoder(contents, fields)
        super().__init__(
            pa.schema([*schema_at(source.schema, self._kept), *self._decoder.schema]), source
        )

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        kept, start = batch.select(self._kept), 0
        target_bytes = self.job.batch_bytes * 3 // 2
        for part in self._decoder.decode_batches(
            batch.column(self._column), target_bytes, self._admit
        ):
            self.job.count("values_decoded", part.num_rows * part.num_columns)
            columns = [*kept.slice(start, part.num_rows).columns, *part.columns]
            start += part.num_rows
            yield batch_of(self.schema, columns, part.num_rows)

    def _admit(self, decoded_bytes: int) -> None:
        if decoded_bytes > 3 * self.job.batch_bytes:
            self.job.make_room_for_row(
                decoded_bytes, f"decoding a row of {self._decoder.schema.names}"
            )
