"""Our own column chunks: of integers, of strings, and of lists of numbers and strings.

pyarrow works out, counts and encodes two levels for every item; this does so for every list. And
integers go as deltas where that is smaller, which takes a fifth of the time of compressing them.
"""

import collections
import struct
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from spill.formats.parquet import pages, snappy
from spill.formats.parquet.delta import encode_deltas
from spill.formats.parquet.encodings import Dictionary, encode_levels
from spill.formats.parquet.footer import Chunk
from spill.formats.parquet.leaf_reader import plain_values
from spill.formats.parquet.shredding import Shreds, measure_shreds, shred
from spill.formats.parquet.statistics import statistics_of
from spill.formats.parquet.thrift import Struct
from spill_kernels.raw import POOL, allocate
from spill_rowformat.errors import SizeLimitError
from spill_rowformat.plain import Converter
from spill_rowformat.plain.converter import ExtensionConverter
from spill_rowformat.plain.nested import NestedConverter
from spill_rowformat.type_tree import BoundBatch, Kind, TypeTree

_PAGE_BYTES, _SAMPLE_BYTES = 1 << 20, 1 << 16
_LENGTH = struct.Struct("<I")
_VALUE_BYTES = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "BYTE_ARRAY": 0}


def can_encode(converter: Converter, leaves: Sequence[pq.ColumnSchema]) -> bool:
    """Whether it is such a column, and each leaf is stored with the bits that it has in Arrow."""
    converters = list(converter.walk())
    is_scalar = (
        converter.is_plain and not converter.children and not pa.types.is_nested(converter.type)
    )
    if is_scalar and not pa.types.is_floating(converter.type):
        return _keeps_its_bits(converter.type) and leaves[0].physical_type in _VALUE_BYTES
    return (
        all(
            each.is_plain or isinstance(each, NestedConverter | ExtensionConverter)
            for each in converters
        )
        and all(_keeps_its_bits(each.plain_type) for each in converters if not each.children)
        and all(leaf.max_repetition_level and leaf.physical_type in _VALUE_BYTES for leaf in leaves)
    )


def _keeps_its_bits(data_type: pa.DataType) -> bool:
    types = pa.types
    if types.is_timestamp(data_type) or types.is_time(data_type):
        return bool(data_type.unit != "s")
    return not (
        types.is_null(data_type) or types.is_date64(data_type) or types.is_decimal(data_type)
    )


class ChunkEncoder:
    """Encodes the leaves of one field. Threads may share it."""

    def __init__(
        self,
        field: pa.Field,
        leaves: Sequence[pq.ColumnSchema],
        templates: Sequence[Struct],
        compression: str,
    ) -> None:
        self._table = TypeTree(pa.schema([field]))
        nodes = [
            index for index, node in enumerate(self._table.blank()) if node.kind <= Kind.BINARY
        ]
        self._leaves = list(zip(nodes, leaves, templates, strict=True))
        self._compression = {"none": None, "lz4": "lz4_raw"}.get(compression, compression)

    def encode(
        self,
        batches: Sequence[pa.RecordBatch],
        dictionary_paths: Sequence[str],
        trim_heap: Callable[[], None],
    ) -> Iterator[Chunk]:
        """The batches hold just this field."""
        sources = [self._table.bind(batch) for batch in batches]
        for node, leaf, template in self._leaves:
            ranges = [
                each
                for source in sources
                for each in _page_ranges(source, node, 0, source.root.length)
            ]
            dictionary = None
            if leaf.path in dictionary_paths:
                most_values = sum(bounds.level_count for *_, bounds in ranges)
                dictionary = Dictionary(_VALUE_BYTES[leaf.physical_type], most_values)
            writer = _ChunkWriter(leaf, self._compression, dictionary)
            for source, start, stop, page in ranges:
                if page.value_bytes > _PAGE_BYTES // 4:
                    trim_heap()
                writer.add_page(source, start, stop, page)
            trim_heap()
            statistics = None
            if not leaf.max_repetition_level:
                column = pa.chunked_array([batch.column(0) for batch in batches])
                statistics = statistics_of(column, writer.distinct_strings(), leaf)
            yield writer.finish(template, statistics)


def _page_ranges(
    source: BoundBatch, leaf: int, start: int, stop: int
) -> Iterator[tuple[BoundBatch, int, int, Shreds]]:
    measure_shreds(source.root, start, stop, bounds := Shreds(leaf))
    size = max(bounds.value_bytes, bounds.level_count)
    if size >= 2**31 - 2**28 and stop - start == 1:
        raise SizeLimitError("one row is too large for a Parquet page: write .arrow instead")
    if size <= 1.25 * _PAGE_BYTES or stop - start == 1:
        yield source, start, stop, bounds
        return
    step = -(-(stop - start) // -(-size // _PAGE_BYTES))
    for first in range(start, stop, step):
        yield from _page_ranges(source, leaf, first, min(first + step, stop))


class _ChunkWriter:
    def __init__(
        self, leaf: pq.ColumnSchema, compression: str | None, dictionary: Dictionary | None
    ) -> None:
        self._leaf, self._dictionary = leaf, dictionary
        self._codec = pa.Codec(compression) if compression else None
        self._pages: list[bytes | pa.Buffer] = []
        self._counts: collections.Counter[tuple[int, int]] = collections.Counter()
        self._level_count = self._saved_bytes = 0
        self._encoding = pages.RLE_DICTIONARY
        self._is_incompressible = False

    def add_page(self, source: BoundBatch, start: int, stop: int, page: Shreds) -> None:
        repetitions, definitions = allocate(page.level_count), allocate(page.level_count)
        values = allocate(page.value_bytes)
        page.repetitions, page.definitions, page.values = (
            repetitions.address,
            definitions.address,
            values.address,
        )
        shred(source.root, start, stop, page)
        if page.has_forbidden_null:
            raise ValueError(f"column {self._leaf.path!r} has a null where its type allows none")
        highest = self._leaf.max_repetition_level, self._leaf.max_definition_level
        pairs = zip((repetitions, definitions), highest, strict=True)
        kinds = [encode_levels(each, page.level_count, most) for each, most in pairs if most]

        encoding, values = self._encoded(values.slice(0, page.value_bytes), page)
        levels = b"".join(part for each in kinds for part in (_LENGTH.pack(each.size), each))
        stored, size = self._stored(levels, values), len(levels) + values.size
        stored_bytes = sum(map(len, stored))
        self._pages += [pages.data_header(page.level_count, encoding, size, stored_bytes), *stored]
        self._counts[pages.DATA_PAGE_V1, encoding] += 1
        self._level_count += page.level_count
        self._saved_bytes += size - stored_bytes

    def distinct_strings(self) -> pa.Array | None:
        """If its dictionary has all its values."""
        if (
            self._dictionary
            and self._encoding == pages.RLE_DICTIONARY
            and self._leaf.physical_type == "BYTE_ARRAY"
        ):
            return plain_values(pa.binary(), self._dictionary.entries, self._dictionary.entry_count)
        return None

    def finish(self, template: Struct, statistics: Struct | None) -> Chunk:
        first: list[bytes | pa.Buffer] = []
        if self._dictionary and self._counts[pages.DATA_PAGE_V1, pages.RLE_DICTIONARY]:
            stored = self._compressed(entries := self._dictionary.entries)
            first = [
                pages.dictionary_header(self._dictionary.entry_count, entries.size, stored.size),
                stored,
            ]
            self._counts[pages.DICTIONARY_PAGE, pages.PLAIN] = 1
            self._saved_bytes += entries.size - stored.size
        whole = first + self._pages
        uncompressed_bytes = sum(map(len, whole)) + self._saved_bytes
        return Chunk.like(
            template,
            whole,
            +self._counts,
            self._level_count,
            uncompressed_bytes,
            sum(map(len, first)),
            statistics,
        )

    def _encoded(self, values: pa.Buffer, page: Shreds) -> tuple[int, pa.Buffer]:
        """A chunk that has left its dictionary never returns to it."""
        dictionary = self._dictionary if self._encoding == pages.RLE_DICTIONARY else None
        if dictionary and (indices := dictionary.encode(page)) is not None:
            return pages.RLE_DICTIONARY, indices
        width = pages.INTEGER_BYTES.get(self._leaf.physical_type, 0)
        if self._encoding == pages.RLE_DICTIONARY:
            suits_deltas = width and self._is_smaller_as_deltas(values[:_SAMPLE_BYTES], width)
            self._encoding = pages.DELTA_BINARY_PACKED if suits_deltas else pages.PLAIN
        if self._encoding != pages.PLAIN and (deltas := encode_deltas(values, width)) is not None:
            return pages.DELTA_BINARY_PACKED, deltas
        return pages.PLAIN, values

    def _is_smaller_as_deltas(self, sample: pa.Buffer, width: int) -> bool:
        """Not where passages repeat, which the codec finds only in whole bytes."""
        deltas = encode_deltas(sample, width)
        return deltas is not None and deltas.size < 0.9 * self._compressed(sample).size

    def _stored(self, levels: bytes, values: pa.Buffer) -> list[bytes | pa.Buffer]:
        """With Snappy, what does not shrink is stored as it is, and so is not even copied."""
        if self._codec is None:
            return [levels, values]
        if self._codec.name != "snappy":
            return [self._compressed(b"".join([levels, values]))]
        start = snappy.block_header(len(levels) + values.size) + snappy.literal_tag(len(levels))
        if (block := self._compressed_if_worthwhile(values)) is not None:
            return [start + levels, snappy.elements_of(block)]
        return [start + levels + snappy.literal_tag(values.size), values]

    def _compressed_if_worthwhile(self, data: pa.Buffer) -> pa.Buffer | None:
        """After a page that does not shrink, as one of floats seldom does, a sample goes first."""
        if data.size > (4 * _SAMPLE_BYTES if self._is_incompressible else 2 * _PAGE_BYTES):
            sample = data.slice(data.size // 2, _SAMPLE_BYTES)
            if self._compressed(sample).size >= sample.size:
                return None
        self._is_incompressible = (stored := self._compressed(data)).size >= data.size
        return None if self._is_incompressible else stored

    def _compressed(self, data: bytes | pa.Buffer) -> pa.Buffer:
        return self._codec.compress(data, memory_pool=POOL) if self._codec else data
