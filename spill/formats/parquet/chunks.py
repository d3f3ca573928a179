"""Our own column chunks: of integers, decimals and strings, and of lists of numbers and strings.

pyarrow works out, counts and encodes two levels for every item; this does so for every list. And
integers go as deltas where that is smaller, which takes a fifth of the time of compressing them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spill.batches.slabs import Sources
from spill.formats.parquet import pages
from spill.formats.parquet.delta import encode_deltas
from spill.formats.parquet.encodings import Dictionary, encode_levels, most_useful_entries
from spill.formats.parquet.footer import Chunk
from spill.formats.parquet.page_writer import (
    PageWriter,
    WrittenPage,
    check_page_size,
    joined_levels,
)
from spill.formats.parquet.shredding import PageContents, Shreds, measure_shreds, shred
from spill.formats.parquet.statistics import Statistics
from spill.formats.parquet.thrift import Struct
from spill.formats.parquet.vectors import vector_pages
from spill_kernels import address_of
from spill_kernels.raw import allocate
from spill_rowformat.plain import Converter
from spill_rowformat.plain.converter import ExtensionConverter, running_totals
from spill_rowformat.plain.nested import NestedConverter
from spill_rowformat.plain.views import BinaryViewConverter
from spill_rowformat.sizes import bound_bytes
from spill_rowformat.type_tree import BoundBatch, TypeTree

# A page takes as long to set up as 100 KB do. So only one of wide rows is smaller, as only
# there can a reader of scattered rows hope to skip it.
_PAGE_BYTES, _WIDE_ROWS_PAGE_BYTES, _WIDE_ROW_BYTES = 1 << 20, 1 << 18, 1000
MAX_PAGE_ROWS, _SAMPLE_BYTES = 1 << 16, 1 << 16
# With its indices. After this much, pyarrow's writer has given up its dictionary too.
_PYARROW_DICTIONARY_BYTES = 1_400_000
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

    A page may span batches, since each page costs as much to set up as thousands of values.
    """

    def __init__(
        self,
        batches: Sequence[BoundBatch],
        whole_bytes: int,
        codec: pa.Codec | None,
        trim_heap: Callable[[], None],
    ) -> None:
        """`whole_bytes` is the size of the batches with all their columns."""
        self._batches, self._whole_bytes, self._codec = batches, whole_bytes, codec
        self._sources, self._like, self._trim_heap = Sources.of(batches), batches[0].root, trim_heap
        self._first_rows = running_totals(np.array([each.root.length for each in batches]))
        self._places = address_of(self._sources.roots), address_of(self._first_rows)
        # The scratch of a page is counted in batches.
        batch_bytes = max(map(bound_bytes, batches))
        self._page_bytes = max(batch_bytes, _SAMPLE_BYTES)

    def encode(self, leaf: Leaf, tries_dictionary: bool) -> Chunk:
        contents: Iterable[PageContents]
        if vectors := self._vector_pages(leaf):
            contents, most_values = vectors, sum(page.value_count for page in vectors)
        else:
            ranges = list(self._page_ranges(leaf, 0, int(self._first_rows[-1])))
            contents = (self._shredded(leaf, *each) for each in ranges)
            most_values = sum(page.level_count for *_, page in ranges)
        dictionary, insists = None, leaf.needs_dictionary
        if tries_dictionary or insists:
            dictionary = Dictionary(leaf.width, most_values, insists)
        writer = _ChunkWriter(leaf, self._codec, dictionary)
        for page in contents:
            writer.add_page(page)
            del page
            self._trim_heap()
        chunk = writer.finish()
        leaf.written_bytes += chunk.uncompressed_bytes
        return chunk

    def _vector_pages(self, leaf: Leaf) -> list[PageContents] | None:
        is_list = leaf.column.max_repetition_level and leaf.node == leaf.field + 1
        if not (is_list and leaf.width) or leaf.width != leaf.plain_type.byte_width:
            return None
        column = self._sources.tree.children[0].index(leaf.field)
        arrays = [each.batch.column(column) for each in self._batches]
        return vector_pages(arrays, leaf.column.max_definition_level, self._whole_bytes)

    def _page_ranges(self, leaf: Leaf, start: int, stop: int) -> Iterator[tuple[int, int, Shreds]]:
        bounds = Shreds(*self._places, leaf.field, leaf.node, leaf.width)
        measure_shreds(self._like, start, stop, bounds)
        size = max(bounds.value_bytes, bounds.level_count)
        is_wide = size > _WIDE_ROW_BYTES * (stop - start)
        page_bytes = min(self._page_bytes, _WIDE_ROWS_PAGE_BYTES if is_wide else _PAGE_BYTES)
        count = max(size / page_bytes, (stop - start) / MAX_PAGE_ROWS)
        if count <= 1.25 or stop - start == 1:
            yield start, stop, bounds
            return
        step = math.ceil((stop - start) / math.ceil(count))
        for first in range(start, stop, step):
            yield from self._page_ranges(leaf, first, min(first + step, stop))

    def _shredded(self, leaf: Leaf, start: int, stop: int, page: Shreds) -> PageContents:
        check_page_size(max(page.value_bytes, page.level_count))
        repetitions, definitions = allocate(page.level_count), allocate(page.level_count)
        values, column = allocate(page.value_bytes), leaf.column
        page.repetitions, page.definitions = repetitions.address, definitions.address
        page.values = values.address
        shred(self._like, start, stop, page)
        if page.has_forbidden_null:
            raise ValueError(f"column {column.path!r} has a null where its type allows none")
        highest = column.max_repetition_level, column.max_definition_level
        pairs = zip((repetitions, definitions), highest, strict=True)
        levels = joined_levels(
            encode_levels(b, page.level_count, most) for b, most in pairs if most
        )
        values = values.slice(0, page.value_bytes)
        return PageContents(stop - start, levels, page.level_count, values, page.value_count)


class _ChunkWriter:
    def __init__(self, leaf: Leaf, codec: pa.Codec | None, dictionary: Dictionary | None) -> None:
        self._leaf, self._writer, self._dictionary = leaf, PageWriter(codec), dictionary
        # No reader skips row groups by the statistics of list items, and they take time.
        is_flat = not leaf.column.max_repetition_level
        self._statistics = Statistics(leaf.width, leaf.is_unsigned) if is_flat else None
        self._pages: list[WrittenPage] = []
        self._first_rows, self._level_count = [0], 0
        self._encoding = pages.RLE_DICTIONARY

    def add_page(self, page: PageContents) -> None:
        encoded, values = self._encoded(page), page.values
        if self._statistics:
            if self._dictionary and encoded[0] == pages.RLE_DICTIONARY and not self._leaf.width:
                values = self._dictionary.latest_strings()
            self._statistics.add_page(values, page.level_count - page.value_count)
        self._pages.append(self._writer.data_page(page.levels, page.level_count, *encoded))
        self._first_rows.append(self._first_rows[-1] + page.rows)
        self._level_count += page.level_count

    def finish(self) -> Chunk:
        first, gains_by_dictionary = None, False
        if self._dictionary and self._pages[0].encoding == pages.RLE_DICTIONARY:
            count = self._dictionary.entry_count
            first = self._writer.dictionary_page(self._dictionary.entries, count)
            is_whole = self._encoding == pages.RLE_DICTIONARY
            gains_by_dictionary = is_whole and count <= most_useful_entries(self._level_count)
        statistics = self._statistics
        return Chunk.like(
            self._leaf.template,
            first,
            self._pages,
            self._first_rows[:-1],
            self._level_count,
            statistics.to_thrift() if statistics else None,
            statistics.column_index() if statistics else b"",
        )._replace(gains_by_dictionary=gains_by_dictionary)

    def _encoded(self, page: PageContents) -> tuple[int, pa.Buffer]:
        """A chunk that has left its dictionary never returns to it."""
        dictionary = self._dictionary if self._encoding == pages.RLE_DICTIONARY else None
        if dictionary and (indices := dictionary.encode(page)) is not None:
            return pages.RLE_DICTIONARY, indices
        width, values = pages.INTEGER_BYTES.get(self._leaf.column.physical_type, 0), page.values
        if self._encoding == pages.RLE_DICTIONARY:
            suits_deltas = width and self._is_smaller_as_deltas(values[:_SAMPLE_BYTES], width)
            self._encoding = pages.DELTA_BINARY_PACKED if suits_deltas else pages.PLAIN
        if self._encoding != pages.PLAIN and (deltas := encode_deltas(values, width)) is not None:
            return pages.DELTA_BINARY_PACKED, deltas
        return pages.PLAIN, values

    def _is_smaller_as_deltas(self, sample: pa.Buffer, width: int) -> bool:
        """Not where passages repeat, which the codec finds only in whole bytes."""
        deltas = encode_deltas(sample, width)
        return deltas is not None and deltas.size < 0.9 * self._writer.compressed(sample).size
