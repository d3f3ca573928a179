"""Parquet on every core: threads encode row groups in memory, and one file takes them in order."""

import io
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from spill.errors import check_choice
from spill.formats.parquet import annotations, footer
from spill.formats.parquet.chunks import GroupEncoder, can_encode, leaves_of
from spill.formats.parquet.footer import Chunk
from spill.formats.parquet.leaves import leaf_types, leaves_by_field
from spill.formats.parquet.thrift import STRUCT, Struct, read_struct
from spill.formats.parquet.trailer import MAGIC, TRAILER
from spill.formats.writing import Encoder, Piece
from spill.io.staging import OutputFile
from spill.runtime.tail import Tail
from spill_kernels.raw import POOL, moved
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.parts import empty_batch
from spill_rowformat.plain import PlainSchema
from spill_rowformat.sizes import bound_bytes

COMPRESSIONS = "snappy", "zstd", "lz4", "gzip", "brotli", "none"
# Sorted data changes as it goes, so now and then every column gets another chance of a dictionary.
_GROUPS_BETWEEN_TRIALS = 32
# With more columns, chunks are short, and pyarrow sets about each one faster.
_MAX_OWN_SCALARS = 64
_MAX_PAGE_ROWS, _MAX_PAGE_LEVELS = 1 << 17, 1 << 19
# pyarrow's table of a column's distinct values grows fourfold at a time. It stays near 5 MB up to
# this size of dictionary, and takes 20 to 30 MB at the default size, which is just past a step.
_MAX_DICTIONARY_BYTES = 500_000


class ParquetEncoder(Encoder):
    batches_per_piece = 16
    working_factor = 2.1
    table_bytes = 6_000_000
    dictionary_copies = 6
    column_bytes = 6000

    def __init__(self, schema: PlainSchema, compression: str | None) -> None:
        super().__init__(schema)
        self._compression = compression or "snappy"
        check_choice("compression", self._compression, COMPRESSIONS)
        if not schema.converters:
            raise UnsupportedTypeError("a Parquet file needs at least one column")
        self._check_storable("Parquet", _reads_back)
        # fastparquet would leave those in a list unscaled, and the choice is for a whole file.
        nested = (field.type for field in schema.plain if pa.types.is_nested(field.type))
        self._has_integer_decimals = not any(
            pa.types.is_decimal(leaf) for each in nested for leaf in leaf_types(each)
        )
        empty = _empty_file(schema.original, self._compression, self._has_integer_decimals)
        self._template = read_struct(footer.footer_of([empty]))[0]
        unordered = annotations.restore(schema.original, self._template)

        columns = pq.read_metadata(pa.BufferReader(empty)).schema
        leaves = [columns.column(index) for index in range(len(columns))]
        self._paths = self._dictionary_paths = [leaf.path for leaf in leaves]
        types = [leaf for field in schema.original for leaf in leaf_types(field.type)]
        self._is_dictionary = [pa.types.is_dictionary(each) for each in types]
        # No reader skips row groups by the statistics of list items, and they take time.
        self._statistics_paths = [
            leaf.path
            for index, leaf in enumerate(leaves)
            if not leaf.max_repetition_level and index not in unordered
        ]
        self._group_numbers = itertools.count()

        templates = footer.chunk_metadata(self._template)
        self._template = self._template.changed({footer.FILE_ROW_GROUPS: (STRUCT, [])})
        self._template_bytes = len(self._template.to_bytes()) + 64
        self._leaves = leaves_by_field(schema.original)
        self._ours = [
            index
            for index, span in enumerate(self._leaves)
            if leaves[span.start].max_repetition_level or len(leaves) <= _MAX_OWN_SCALARS
            if span.start not in unordered
            and can_encode(schema.converters[index], leaves[span.start : span.stop])
        ]
        self._our_tree, self._our_leaves = schema.select(self._ours).tree, {}
        for index, node in zip(self._ours, self._our_tree.children[0], strict=True):
            own = slice(self._leaves[index].start, self._leaves[index].stop)
            self._our_leaves[index] = leaves_of(self._our_tree, node, leaves[own], templates[own])
        self._others = [i for i in range(len(schema.converters)) if i not in self._our_leaves]
        self._other_schema = schema.select(self._others)
        self._other_lists = [i for i in self._others if schema.plain.field(i).type.num_fields]
        self._lists_tree = schema.select(self._other_lists).tree

    def encode(
        self, batches: list[pa.RecordBatch], trim_heap: Callable[[], None]
    ) -> Iterator[Piece]:
        restore = self._other_schema.from_plain_in_parts
        parts = [list(restore(batch.select(self._others))) for batch in batches]
        others = pa.Table.from_batches(itertools.chain(*parts))
        try:
            others = others.unify_dictionaries(POOL) if any(self._is_dictionary) else others
        except pa.ArrowException:  # Too many values for the index type: make smaller groups.
            for batch, its_parts in zip(batches, parts, strict=True):
                for part in its_parts:
                    yield self._encode_group(
                        [batch[: len(part)]], pa.Table.from_batches([part]), trim_heap
                    )
                    batch = batch[len(part) :]
        else:
            yield self._encode_group(batches, others, trim_heap)

    def open(self, file: OutputFile) -> "_ParquetWriter":
        return _ParquetWriter(file, self._template, self._template_bytes, self.new_tail())

    def _encode_group(
        self, batches: list[pa.RecordBatch], others: pa.Table, trim_heap: Callable[[], None]
    ) -> Piece:
        is_trial = next(self._group_numbers) % _GROUPS_BETWEEN_TRIALS == 0
        dictionary_paths = self._paths if is_trial else self._dictionary_paths
        by_pyarrow = self._encode_with_pyarrow(
            others, dictionary_paths, self._page_rows(batches), trim_heap
        )
        ours = [self._our_tree.bind(batch.select(self._ours)) for batch in batches]
        encoder, tried_paths = GroupEncoder(ours, self._compression, trim_heap), {*dictionary_paths}
        chunks: list[Chunk] = []
        for index, leaves in enumerate(self._leaves):
            if own := self._our_leaves.get(index):
                chunks += (encoder.encode(leaf, leaf.column.path in tried_paths) for leaf in own)
            else:
                chunks += itertools.islice(by_pyarrow, len(leaves))
        outcomes = zip(self._paths, self._is_dictionary, chunks, strict=True)
        self._dictionary_paths = [
            path for path, keep, chunk in outcomes if keep or chunk.gains_by_dictionary
        ]
        rows = sum(batch.num_rows for batch in batches)
        return Piece(rows, sum(chunk.nbytes for chunk in chunks) + 64, chunks)

    def _page_rows(self, batches: list[pa.RecordBatch]) -> int:
        """pyarrow holds a page's levels, and ends it by its values, of which nulls have none."""
        if not self._other_lists:
            return _MAX_PAGE_ROWS
        lists = (self._lists_tree.bind(batch.select(self._other_lists)) for batch in batches)
        nbytes, rows = sum(map(bound_bytes, lists)), sum(map(len, batches))
        return min(rows * _MAX_PAGE_LEVELS // max(nbytes, 1) + 1, _MAX_PAGE_ROWS)

    def _encode_with_pyarrow(
        self,
        table: pa.Table,
        dictionary_paths: list[str],
        page_rows: int,
        trim_heap: Callable[[], None],
    ) -> Iterator[Chunk]:
        with pq.ParquetWriter(
            file := _PageCollector(trim_heap),
            table.schema,
            compression=self._compression,
            use_dictionary=dictionary_paths,
            dictionary_pagesize_limit=_MAX_DICTIONARY_BYTES,
            write_statistics=self._statistics_paths,
            store_schema=False,
            store_decimal_as_integer=self._has_integer_decimals,
            max_rows_per_page=page_rows,
            memory_pool=POOL,
        ) as writer:
            writer.write_table(table, row_group_size=table.num_rows)
        yield from footer.lift_chunks(file.writes)


class _ParquetWriter:
    def __init__(
        self, file: OutputFile, template: Struct, template_bytes: int, groups: Tail
    ) -> None:
        self._file, self._template, self._groups = file, template, groups
        self._rows = self._group_count = 0
        self.footer_bytes = template_bytes + 16
        file.append([MAGIC])

    @property
    def held_bytes(self) -> int:
        return self._groups.held_bytes

    def add(self, piece: Piece) -> None:
        group = footer.place_row_group(piece.contents, piece.rows, self._file.size)
        self._file.append([page for chunk in piece.contents for page in chunk.pages])
        self._groups.append(group)
        self._rows, self._group_count = self._rows + piece.rows, self._group_count + 1
        self.footer_bytes += len(group)

    def finish(self) -> None:
        start = self._file.size
        before, after = footer.footer_around(self._template, self._group_count, self._rows)
        for part in itertools.chain([before], self._groups.drained(), [after]):
            self._file.append([part])
        self._file.append([TRAILER.pack(self._file.size - start, MAGIC)])


class _PageCollector(io.RawIOBase):
    """A file in memory as a list of its writes. One growing buffer would fragment the heap."""

    def __init__(self, trim_heap: Callable[[], None]) -> None:
        self._trim_heap = trim_heap
        self.writes: list[bytes | pa.Buffer] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if isinstance(data, pa.Buffer):  # The encoder goes on to reuse it.
            self._trim_heap()  # However small the page: each column leaves its tables behind.
            data = moved(data, data.size, data.size)
        self.writes.append(data)
        return len(data)


def _reads_back(field: pa.Field) -> bool:
    return bool(pq.read_schema(pa.BufferReader(_empty_file(pa.schema([field]), "none"))))


def _empty_file(schema: pa.Schema, compression: str, has_integer_decimals: bool = False) -> bytes:
    """A file with one row group of no rows, whose metadata is the model for ours."""
    table, sink = pa.Table.from_batches([empty_batch(schema)]), pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        compression=compression,
        store_decimal_as_integer=has_integer_decimals,
        memory_pool=POOL,
    )
    return bytes(sink.getvalue())
