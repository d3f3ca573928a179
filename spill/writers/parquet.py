"""Parquet on every core. pyarrow encodes each row group as a file in memory; we splice them."""

import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from spill.parquet import footer, thrift
from spill.parquet.leaves import leaf_types
from spill.runtime.options import check_choice
from spill.writers.base import Format, Piece
from spill.writers.staging import StagedFile
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.parts import empty_batch
from spill_rowformat.plain import PlainSchema
from spill_rowformat.raw import POOL

COMPRESSIONS = "snappy", "zstd", "lz4", "gzip", "brotli", "none"
# Sorted data changes as it goes, so now and then every column gets another chance of a dictionary.
_GROUPS_BETWEEN_TRIALS = 32


class ParquetFormat(Format):
    extension = ".parquet"
    batches_per_piece = 16
    working_factor = 2.2

    def __init__(self, schema: PlainSchema, compression: str | None) -> None:
        super().__init__(schema)
        self._compression = compression or "snappy"
        check_choice("compression", self._compression, COMPRESSIONS)
        empty = _empty_file(schema.original)
        self._template, _ = footer.read_footer(memoryview(empty))
        self._template_bytes = empty.size

        columns = pq.read_metadata(pa.BufferReader(empty)).schema
        leaves = [columns.column(index) for index in range(len(columns))]
        types = [leaf for field in schema.original for leaf in leaf_types(field.type)]
        self._paths = [leaf.path for leaf in leaves]
        self._is_dictionary = [pa.types.is_dictionary(each) for each in types]
        self._dictionary_paths = self._paths
        # No reader skips row groups by the statistics of list items, and they take time.
        self._statistics_paths = [leaf.path for leaf in leaves if not leaf.max_repetition_level]
        self._group_numbers = itertools.count()

    def encode(self, batches: list[pa.RecordBatch]) -> Iterator[Piece]:
        parts = [part for batch in batches for part in self.schema.from_plain_in_parts(batch)]
        tables = [pa.Table.from_batches(parts)]
        if any(self._is_dictionary):
            try:
                tables = [tables[0].unify_dictionaries(POOL)]
            except pa.ArrowException:  # Too many values for the index type.
                tables = [pa.Table.from_batches([part]) for part in parts]
        return map(self._encode_group, tables)

    def _encode_group(self, table: pa.Table) -> Piece:
        is_trial = next(self._group_numbers) % _GROUPS_BETWEEN_TRIALS == 0
        dictionary_paths = self._paths if is_trial else self._dictionary_paths
        file = _write(
            table,
            compression=self._compression,
            use_dictionary=dictionary_paths,
            write_statistics=self._statistics_paths,
            store_schema=False,
        )
        metadata, footer_start = footer.read_footer(file)
        (group,) = footer.row_groups(metadata)
        outcomes = zip(self._paths, self._is_dictionary, footer.has_plain_pages(group), strict=True)
        self._dictionary_paths = [path for path, keep, is_plain in outcomes if keep or not is_plain]
        return Piece(table.num_rows, len(file), (file[len(footer.MAGIC) : footer_start], group))

    def open(self, file: StagedFile) -> "_ParquetWriter":
        return _ParquetWriter(file, self._template, self._template_bytes)


class _ParquetWriter:
    def __init__(self, file: StagedFile, template: thrift.Struct, template_bytes: int) -> None:
        self._file, self._template = file, template
        self._groups: list[bytes] = []
        self._rows = 0
        self.held_bytes = template_bytes + 16
        file.append([footer.MAGIC])

    def add(self, piece: Piece) -> None:
        pages, group = piece.contents
        self._groups.append(footer.moved(group, self._file.size - len(footer.MAGIC)))
        self._file.append([pages])
        self._rows += piece.rows
        self.held_bytes += len(self._groups[-1])

    def finish(self) -> None:
        self._file.append([footer.write_footer(self._template, self._groups, self._rows)])


def _write(table: pa.Table, **options: Any) -> memoryview:
    """A file of one row group. A growing buffer would copy itself, so start with one that suffices."""
    capacity = table.get_total_buffer_size() * 17 // 16 + 4096 * (table.num_columns + 4)
    while True:
        buffer = pa.allocate_buffer(capacity, POOL)
        sink = pa.FixedSizeBufferWriter(buffer)
        try:
            with pq.ParquetWriter(sink, table.schema, memory_pool=POOL, **options) as writer:
                writer.write_table(table, row_group_size=table.num_rows)
            return memoryview(buffer).cast("B")[: sink.tell()]
        except OSError as error:
            if "out of bounds" not in str(error):
                raise
            capacity *= 2


def _empty_file(schema: pa.Schema) -> pa.Buffer:
    if not len(schema):
        raise UnsupportedTypeError("a Parquet file needs at least one column")
    for field in schema:
        try:
            pq.write_table(
                pa.Table.from_batches([empty_batch(pa.schema([field]))]), pa.MockOutputStream()
            )
        except pa.ArrowException:
            raise UnsupportedTypeError(
                f"Parquet cannot store column {field.name!r} of type {field.type}: write .arrow instead"
            ) from None
    pq.ParquetWriter(sink := pa.BufferOutputStream(), schema).close()
    return sink.getvalue()
