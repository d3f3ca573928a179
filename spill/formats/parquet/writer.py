"""Parquet on every core: threads encode row groups in memory, and one file takes them in order."""

import functools
import io
import itertools
import marshal
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from spill.batches.sizing import buffer_bytes
from spill.errors import check_choice
from spill.formats.parquet import annotations, footer
from spill.formats.parquet.chunks import MAX_PAGE_ROWS, GroupEncoder, can_encode, leaves_of
from spill.formats.parquet.footer import Chunk, PlacedGroup
from spill.formats.parquet.for_pyarrow import LongStrings, writable
from spill.formats.parquet.joining import Column, GroupJoiner, RowGroup
from spill.formats.parquet.leaves import leaf_types, leaves_by_field
from spill.formats.parquet.thrift import STRUCT, Struct, read_struct
from spill.formats.parquet.trailer import MAGIC, TRAILER
from spill.formats.writing import Encoder, FileOptions, Piece, Writes
from spill.io.staging import OutputFile
from spill.runtime.tail import Shelf, Tail
from spill_kernels.raw import POOL, moved
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.parts import empty_batch
from spill_rowformat.plain import PlainSchema
from spill_rowformat.sizes import bound_bytes

COMPRESSIONS = "snappy", "zstd", "lz4", "gzip", "brotli", "none"
# Sorted data changes as it goes, so now and then every column gets another chance of a dictionary.
_GROUPS_BETWEEN_TRIALS = 32
# With more columns, chunks are short, and pyarrow sets each one up faster.
_MAX_OWN_SCALARS = 64
_MAX_PAGE_LEVELS = 1 << 18
# pyarrow's table of a column's distinct values grows fourfold at a time. It stays near 5 MB up to
# this size of dictionary, and takes 20 to 30 MB at the default size, which is just past a step.
_MAX_DICTIONARY_BYTES = 500_000


class ParquetEncoder(Encoder):
    batches_per_piece = 16
    working_factor = 2.1
    table_bytes = 6_000_000
    dictionary_copies, joined_dictionary_copies = 6, 4
    column_bytes = 6000
    has_compression_levels = has_row_groups = True

    def __init__(self, schema: PlainSchema, options: FileOptions) -> None:
        super().__init__(schema, options)
        self._compression, self._level = options.compression or "snappy", options.compression_level
        check_choice("compression", self._compression, COMPRESSIONS)
        self._codec = options.codec("lz4_raw" if self._compression == "lz4" else self._compression)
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
        self._columns = list(map(Column, leaves, templates))
        self._sorting = []
        for column, descends in options.sorted_by:
            leaf = self._leaves[column].start
            if pa.types.is_nested(schema.plain[column].type) or leaf in unordered:
                break
            self._sorting.append(footer.sorting_column(leaf, descends))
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
        self._recast = {
            place: field.with_type(own)
            for place, field in enumerate(self._other_schema.original)
            if (own := writable(field.type)) != field.type
        }
        self._other_lists = [i for i in self._others if schema.plain.field(i).type.num_fields]
        self._lists_tree = schema.select(self._other_lists).tree

    def encode(
        self, batches: list[pa.RecordBatch], trim_heap: Callable[[], None]
    ) -> Iterator[Piece]:
        restore = self._other_schema.from_plain_in_parts
        parts = [list(restore(batch.select(self._others))) for batch in batches]
        others = self._for_pyarrow(itertools.chain(*parts))
        try:
            others = others.unify_dictionaries(POOL) if any(self._is_dictionary) else others
        except pa.ArrowException:  # Too many values for the index type: make smaller groups.
            for batch, its_parts in zip(batches, parts, strict=True):
                for part in its_parts:
                    yield self._encode_group(
                        [batch[: len(part)]], self._for_pyarrow([part]), trim_heap
                    )
                    batch = batch[len(part) :]
        else:
            yield self._encode_group(batches, others, trim_heap)

    def _for_pyarrow(self, batches: Iterable[pa.RecordBatch]) -> pa.Table:
        table = pa.Table.from_batches(batches)
        for place, field in self._recast.items():
            table = table.set_column(place, field, table[place].cast(field.type))
        return table

    def in_groups(
        self, pieces: Iterator[Piece], most_bytes: float, hold: Callable[[int], None]
    ) -> Iterator[Piece]:
        assert self.group_rows
        joiner = GroupJoiner(self._columns, self._codec, self.new_shelf)
        return joiner.groups(pieces, self.group_rows, most_bytes, hold)

    def open(self, file: OutputFile) -> "_ParquetWriter":
        template = self._template, self._template_bytes
        return _ParquetWriter(file, *template, self._sorting, self.new_shelf)

    def _encode_group(
        self, batches: list[pa.RecordBatch], others: pa.Table, trim_heap: Callable[[], None]
    ) -> Piece:
        is_trial = next(self._group_numbers) % _GROUPS_BETWEEN_TRIALS == 0
        dictionary_paths = self._paths if is_trial else self._dictionary_paths
        strings = LongStrings.of([batch.select(self._others) for batch in batches])
        by_pyarrow = self._encode_with_pyarrow(
            others, dictionary_paths, self._page_rows(batches), strings, trim_heap
        )
        ours = [self._our_tree.bind(batch.select(self._ours)) for batch in batches]
        whole_bytes = sum(map(buffer_bytes, batches))
        encoder = GroupEncoder(ours, whole_bytes, self._codec, trim_heap)
        tried_paths = set(dictionary_paths)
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
        group = RowGroup(chunks, [[page for chunk in chunks for page in chunk.pages]])
        return Piece(rows, group.nbytes, group)

    def _page_rows(self, batches: list[pa.RecordBatch]) -> int:
        """pyarrow holds a page's levels, and ends it by its values, of which nulls have none."""
        if not self._other_lists:
            return MAX_PAGE_ROWS
        lists = (self._lists_tree.bind(batch.select(self._other_lists)) for batch in batches)
        nbytes, rows = sum(map(bound_bytes, lists)), sum(map(len, batches))
        return min(rows * _MAX_PAGE_LEVELS // max(nbytes, 1) + 1, MAX_PAGE_ROWS)

    def _encode_with_pyarrow(
        self,
        table: pa.Table,
        dictionary_paths: list[str],
        page_rows: int,
        strings: LongStrings,
        trim_heap: Callable[[], None],
    ) -> Iterator[Chunk]:
        with pq.ParquetWriter(
            file := Writes(functools.partial(_kept_page, trim_heap)),
            table.schema,
            compression=self._compression,
            compression_level=self._level,
            use_dictionary=strings.left_out_of(dictionary_paths),
            # Pages that are recoded as their groups are joined become ours, which are of version 1.
            data_page_version="1.0" if self.group_rows else "2.0",
            write_page_index=True,
            write_page_checksum=True,
            dictionary_pagesize_limit=_MAX_DICTIONARY_BYTES,
            write_statistics=strings.left_out_of(self._statistics_paths),
            write_batch_size=strings.step_values,
            store_schema=False,
            store_decimal_as_integer=self._has_integer_decimals,
            max_rows_per_page=page_rows,
            memory_pool=POOL,
        ) as writer:
            writer.write_table(table, row_group_size=table.num_rows)
        yield from footer.lift_chunks(file.take())


class _ParquetWriter:
    """The indexes of all groups go together before the footer, since readers fetch them at once."""

    def __init__(
        self,
        file: OutputFile,
        template: Struct,
        template_bytes: int,
        sorting: list[Struct],
        new_shelf: Callable[[], Shelf],
    ) -> None:
        self._file, self._template, self._sorting = file, template, sorting
        self._groups, self._indexes = Tail(new_shelf()), Tail(new_shelf())
        self._rows = self._group_count = 0
        self._template_bytes, self._sorting_bytes = template_bytes + 16, 16 * len(sorting)
        self._metadata_bytes = 0
        file.append([MAGIC])

    @property
    def footer_bytes(self) -> int:
        """With room for the next group's sorting columns, of which a piece knows nothing."""
        sorting_bytes = self._sorting_bytes * (self._group_count + 1)
        return self._template_bytes + self._metadata_bytes + sorting_bytes

    @property
    def held_bytes(self) -> int:
        return self._groups.held_bytes + self._indexes.held_bytes

    def add(self, piece: Piece) -> None:
        group, indexes = PlacedGroup.of(piece.contents.chunks, piece.rows, self._file.size)
        for buffers in piece.contents.writes:
            self._file.append(buffers)
        self._groups.append(marshal.dumps(tuple(group)))
        self._indexes.append(indexes)
        self._rows, self._group_count = self._rows + piece.rows, self._group_count + 1
        self._metadata_bytes += piece.nbytes - group.stored_bytes

    def finish(self) -> None:
        index_start = self._file.size
        for part in self._indexes.drained():
            self._file.append([part])
        start = self._file.size
        before, after = footer.footer_around(self._template, self._group_count, self._rows)
        self._file.append([before])
        for part in self._groups.drained():
            stream, written = io.BytesIO(part), []
            while stream.tell() < len(part):
                group = PlacedGroup(*marshal.load(stream))
                written.append(group.to_bytes(index_start, self._sorting))
                index_start += group.index_bytes
            self._file.append(written)
        self._file.append([after, TRAILER.pack(self._file.size + len(after) - start, MAGIC)])


def _kept_page(trim_heap: Callable[[], None], data: bytes | pa.Buffer) -> bytes | pa.Buffer:
    if not isinstance(data, pa.Buffer):
        return data
    trim_heap()  # However small the page: each column leaves its tables behind.
    return moved(data, data.size, data.size)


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
