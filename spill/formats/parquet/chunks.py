"""Our own column chunks: of integers, decimals and strings, and of lists of numbers and strings.

pyarrow works out, counts and encodes two levels for every item; this does so for every list. And
integers go as deltas where that is smaller, which takes a fifth of the time of compressing them.
"""

import collections
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spill.batches.slabs import Sources
from spill.formats.parquet import pages, snappy
from spill.formats.parquet.delta import encode_deltas
from spill.formats.parquet.encodings import Dictionary, encode_levels, most_useful_entries
from spill.formats.parquet.footer import Chunk
from spill.formats.parquet.shredding import Shreds, measure_shreds, shred
from spill.formats.parquet.statistics import Statistics
from spill.formats.parquet.thrift import Struct
from spill_kernels import address_of
from spill_kernels.raw import POOL, allocate
from spill_rowformat.errors import SizeLimitError
from spill_rowformat.plain import Converter
from spill_rowformat.plain.converter import ExtensionConverter, running_totals
from spill_rowformat.plain.nested import NestedConverter
from spill_rowformat.plain.views import BinaryViewConverter
from spill_rowformat.sizes import bound_bytes
from spill_rowformat.type_tree import BoundBatch, TypeNode, TypeTree

_PAGE_BYTES, _SAMPLE_BYTES = 1 << 20, 1 << 16
# With its indices. After this much, pyarrow's writer has given up its dictionary too.
_PYARROW_DICTIONARY_BYTES = 1_400_000
_LENGTH = struct.Struct("<I")
_VALUE_BYTES = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "BYTE_ARRAY": 0}
# Parquet stores these types as it does their plain forms.
_SAME_IN_PARQUET = NestedConverter, ExtensionConverter, BinaryViewConverter


def can_encode(converter: Converter, leaves: Sequence[pq.ColumnSchema]) -> bool:
    """Whether it is such a column, and each leaf is stored with the bits that it has in Arrow."""
    plain_type = converter.plain_type
    if pa.types.is_nested(plain_type):
        is_suited = all(leaf.max_repetition_level for leaf in leaves)
    else:  # The statistics of floats and of extension types are left to pyarrow.
        is_suited = not (pa.types.is_floating(plain_type) or converter.children)
    converters = list(converter.walk())
    return (
        is_suited
        and all(each.is_plain or isinstance(each, _SAME_IN_PARQUET) for each in converters)
        and all(_keeps_its_bits(each.plain_type) for each in converters if not each.children)
        and all(leaf.physical_type in _VALUE_BYTES for leaf in leaves)
    )


def _keeps_its_bits(data_type: pa.DataType) -> bool:
    types = pa.types
    if types.is_timestamp(data_type) or types.is_time(data_type):
        return bool(data_type.unit != "s")
    return not (types.is_null(data_type) or types.is_date64(data_type))


@dataclass
class Leaf:
    """What is kept from one of its chunks to the next."""

    column: pq.ColumnSchema
    template: Struct
    field: int
    """The number of its node, as is the next."""
    node: int
    plain_type: pa.DataType
    written_bytes: int = 0

    @property
    def needs_dictionary(self) -> bool:
        """fastparquet gives the items of a list their type only if they come from a dictionary."""
        is_typed = pa.types.is_temporal(self.plain_type) or self.is_unsigned
        is_early = self.written_bytes < _PYARROW_DICTIONARY_BYTES
        return bool(self.column.max_repetition_level and is_typed and is_early)

    @property
    def is_unsigned(self) -> bool:
        return bool(pa.types.is_unsigned_integer(self.plain_type))

    @property
    def width(self) -> int:
        return _VALUE_BYTES[self.column.physical_type]


def leaves_of(
    tree: TypeTree, field: int, columns: Sequence[pq.ColumnSchema], templates: Sequence[Struct]
) -> list[Leaf]:
    """Of the field that has this node."""

    def nodes_below(node: int) -> list[int]:
        return [leaf for child in tree.children[node] for leaf in nodes_below(child)] or [node]

    return [
        Leaf(column, template, field, node, tree.types[node])
        for column, template, node in zip(columns, templates, nodes_below(field), strict=True)
    ]


class GroupEncoder:
    """Encodes the leaves of one row group.

    A page may span batches, since each page costs as much to set about as thousands of values.
    """

    def __init__(
        self, batches: Sequence[BoundBatch], compression: str, trim_heap: Callable[[], None]
    ) -> None:
        self._sources, self._like, self._trim_heap = Sources.of(batches), batches[0].root, trim_heap
        self._first_rows = running_totals(np.array([each.root.length for each in batches]))
        self._places = address_of(self._sources.roots), address_of(self._first_rows)
        # The scratch of a page is counted in batches.
        batch_bytes = max(map(bound_bytes, batches))
        self._page_bytes = min(max(batch_bytes, _SAMPLE_BYTES), _PAGE_BYTES)
        name = {"none": None, "lz4": "lz4_raw"}.get(compression, compression)
        self._codec = pa.Codec(name) if name else None

    def encode(self, leaf: Leaf, tries_dictionary: bool) -> Chunk:
        ranges = list(self._page_ranges(leaf, 0, int(self._first_rows[-1])))
        most_values = sum(page.level_count for *_, page in ranges)
        dictionary, insists = None, leaf.needs_dictionary
        if tries_dictionary or insists:
            dictionary = Dictionary(leaf.width, most_values, insists)
        writer = _ChunkWriter(leaf, self._codec, dictionary)
        for start, stop, page in ranges:
            if page.value_bytes > _PAGE_BYTES // 4:
                self._trim_heap()
            writer.add_page(self._like, start, stop, page)
        self._trim_heap()
        chunk = writer.finish()
        leaf.written_bytes += chunk.uncompressed_bytes
        return chunk

    def _page_ranges(self, leaf: Leaf, start: int, stop: int) -> Iterator[tuple[int, int, Shreds]]:
        bounds = Shreds(*self._places, leaf.field, leaf.node, leaf.width)
        measure_shreds(self._like, start, stop, bounds)
        size = max(bounds.value_bytes, bounds.level_count)
        if size >= 2**31 - 2**28 and stop - start == 1:
            raise SizeLimitError("one row is too large for a Parquet page: write .arrow instead")
        if size <= 1.25 * self._page_bytes or stop - start == 1:
            yield start, stop, bounds
            return
        step = -(-(stop - start) // -(-size // self._page_bytes))
        for first in range(start, stop, step):
            yield from self._page_ranges(leaf, first, min(first + step, stop))


class _ChunkWriter:
    def __init__(self, leaf: Leaf, codec: pa.Codec | None, dictionary: Dictionary | None) -> None:
        self._leaf, self._codec, self._dictionary = leaf, codec, dictionary
        # No reader skips row groups by the statistics of list items, and they take time.
        is_flat = not leaf.column.max_repetition_level
        self._statistics = Statistics(leaf.width, leaf.is_unsigned) if is_flat else None
        self._pages: list[bytes | pa.Buffer] = []
        self._counts: collections.Counter[tuple[int, int]] = collections.Counter()
        self._level_count = self._saved_bytes = 0
        self._encoding = pages.RLE_DICTIONARY
        self._is_incompressible = False

    def add_page(self, like: TypeNode, start: int, stop: int, page: Shreds) -> None:
        repetitions, definitions = allocate(page.level_count), allocate(page.level_count)
        values, column = allocate(page.value_bytes), self._leaf.column
        page.repetitions, page.definitions = repetitions.address, definitions.address
        page.values = values.address
        shred(like, start, stop, page)
        if page.has_forbidden_null:
            raise ValueError(f"column {column.path!r} has a null where its type allows none")
        highest = column.max_repetition_level, column.max_definition_level
        pairs = zip((repetitions, definitions), highest, strict=True)
        kinds = [encode_levels(each, page.level_count, most) for each, most in pairs if most]

        encoding, values = self._encoded(plain := values.slice(0, page.value_bytes), page)
        if self._statistics:
            self._statistics.null_count += page.level_count - page.value_count
            if encoding != pages.RLE_DICTIONARY:
                self._statistics.add(plain)
        del plain
        levels = b"".join(part for each in kinds for part in (_LENGTH.pack(each.size), each))
        stored, size = self._stored(levels, values), len(levels) + values.size
        stored_bytes = sum(map(len, stored))
        self._pages += [pages.data_header(page.level_count, encoding, size, stored_bytes), *stored]
        self._counts[pages.DATA_PAGE_V1, encoding] += 1
        self._level_count += page.level_count
        self._saved_bytes += size - stored_bytes

    def finish(self) -> Chunk:
        first: list[bytes | pa.Buffer] = []
        gains_by_dictionary = False
        if self._dictionary and self._counts[pages.DATA_PAGE_V1, pages.RLE_DICTIONARY]:
            entries, count = self._dictionary.entries, self._dictionary.entry_count
            stored = self._compressed(entries)
            first = [pages.dictionary_header(count, entries.size, stored.size), stored]
            self._counts[pages.DICTIONARY_PAGE, pages.PLAIN] = 1
            self._saved_bytes += entries.size - stored.size
            if self._statistics:
                self._statistics.add(entries)
            is_whole = self._encoding == pages.RLE_DICTIONARY
            gains_by_dictionary = is_whole and count <= most_useful_entries(self._level_count)
        whole = first + self._pages
        return Chunk.like(
            self._leaf.template,
            whole,
            +self._counts,
            self._level_count,
            sum(map(len, whole)) + self._saved_bytes,
            sum(map(len, first)),
            self._statistics.to_thrift() if self._statistics else None,
            gains_by_dictionary,
        )

    def _encoded(self, values: pa.Buffer, page: Shreds) -> tuple[int, pa.Buffer]:
        """A chunk that has left its dictionary never returns to it."""
        dictionary = self._dictionary if self._encoding == pages.RLE_DICTIONARY else None
        if dictionary and (indices := dictionary.encode(page)) is not None:
            return pages.RLE_DICTIONARY, indices
        width = pages.INTEGER_BYTES.get(self._leaf.column.physical_type, 0)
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
