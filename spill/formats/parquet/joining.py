"""Row groups of a set number of rows, from pieces that were encoded apart.

A chunk's pages may simply follow another's, but it can have only one dictionary. So the pieces'
dictionaries are merged, and their indices renumbered; or, once that is full, replaced by values.
"""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from spill.formats.parquet import pages
from spill.formats.parquet.encodings import encode_indices
from spill.formats.parquet.footer import Chunk, take_buffers
from spill.formats.parquet.hybrid import decode_indices
from spill.formats.parquet.levels import LevelDecoder
from spill.formats.parquet.page_bytes import PageBytes, open_page
from spill.formats.parquet.page_index import joined_column_index
from spill.formats.parquet.page_writer import PageWriter, WrittenPage, joined_levels
from spill.formats.parquet.statistics import joined_statistics
from spill.formats.parquet.stored_types import VALUE_BYTES
from spill.formats.parquet.thrift import Struct
from spill.formats.parquet.values import Strings, plain_values
from spill.formats.writing import Label, Piece
from spill.runtime.tail import Shelf, Ticket
from spill_kernels.raw import POOL, moved
from spill_rowformat.parts import assemble, offsets_of

_MAX_DICTIONARY_BYTES = 1 << 20
# All the dictionaries may take this many times what a shelf holds.
_DICTIONARY_SHELVES = 8
# What stays in memory: a section's ticket, and a page's place in the finished chunk.
_SECTION_BYTES, _PAGE_BYTES = 170, 80
_WRITE_BYTES = 1 << 21


class RowGroup(NamedTuple):
    chunks: list[Chunk]
    writes: Iterable[list[bytes | pa.Buffer]]
    """The pages of them all."""

    @property
    def nbytes(self) -> int:
        """With its own fields in the footer."""
        return sum(chunk.nbytes for chunk in self.chunks) + 64


class Column(NamedTuple):
    schema: pq.ColumnSchema
    template: Struct


class _Section(NamedTuple):
    """What one piece adds to one chunk. There may be very many, so they wait on the shelf."""

    pages: list[WrittenPage]
    """Without their buffers."""
    tickets: list[Ticket]
    first_rows: list[int]
    summary: tuple[Struct | None, int]
    column_index: bytes


class _Dictionary(NamedTuple):
    entries: pa.Array
    """Each is a value in PLAIN encoding."""
    is_abandoned: bool
    """A chunk that has left its dictionary never returns to it."""


_NO_DICTIONARY = _Dictionary(pa.array([], pa.large_binary()), False)


class GroupJoiner:
    def __init__(
        self, columns: Sequence[Column], codec: pa.Codec | None, new_shelf: Callable[[], Shelf]
    ) -> None:
        self._columns, self._codec, self._new_shelf = columns, codec, new_shelf
        self._codec_name = codec.name.removesuffix("_raw").upper() if codec else "UNCOMPRESSED"
        self._start()

    def groups(
        self,
        pieces: Iterator[Piece],
        group_rows: int,
        most_bytes: float,
        hold: Callable[[int], None],
    ) -> Iterator[Piece]:
        """No piece may have rows of two groups. One that would exceed `most_bytes` ends early."""
        partition: Label = 0
        done = 0
        for piece in pieces:
            if piece.partition != partition:
                yield from self._finished(partition)
                partition, done = piece.partition, 0
            done += piece.rows
            if piece.rows == group_rows:
                yield piece
            elif not self._add(piece, most_bytes):
                yield from self._finished(partition)
                self._add(piece, most_bytes)
            del piece
            hold(self._held_bytes)
            if done % group_rows == 0:
                yield from self._finished(partition)
        yield from self._finished(partition)

    def _start(self) -> None:
        self._shelf, self._rows, self._nbytes, self._index_bytes = self._new_shelf(), 0, 0, 0
        self._sections: list[list[Ticket]] = [[] for _ in self._columns]
        self._dictionaries = [_NO_DICTIONARY] * len(self._columns)

    @property
    def _held_bytes(self) -> int:
        dictionary_bytes = sum(each.entries.nbytes for each in self._dictionaries)
        return self._shelf.held_bytes + self._index_bytes + 2 * dictionary_bytes

    def _add(self, piece: Piece, most_bytes: float) -> bool:
        """Returns False, and changes nothing, if there is no room for it."""
        parts = zip(self._columns, piece.contents.chunks, self._dictionaries, strict=True)
        sections, dictionaries = zip(*itertools.starmap(self._section, parts), strict=True)
        new_pages = [page for section in sections for page in section.pages]
        nbytes = self._nbytes + piece.nbytes + sum(page.stored_bytes for page in new_pages)
        nbytes -= sum(sum(chunk.page_sizes) for chunk in piece.contents.chunks)
        if self._rows and nbytes > most_bytes:
            return False
        for tickets, section in zip(self._sections, sections, strict=True):
            tickets.append(self._shelf.put(pickle.dumps(section)))
        self._dictionaries, self._rows = list(dictionaries), self._rows + piece.rows
        self._nbytes = nbytes
        self._index_bytes += _PAGE_BYTES * len(new_pages)
        self._index_bytes += sum(_SECTION_BYTES + len(each.column_index) for each in sections)
        return True

    def _section(
        self, column: Column, chunk: Chunk, dictionary: _Dictionary
    ) -> tuple[_Section, _Dictionary]:
        buffers, written, tickets = iter(chunk.pages), [], []
        own = numbers = None
        if chunk.dictionary_bytes:
            own = self._entries(column, b"".join(take_buffers(buffers, chunk.dictionary_bytes)))
            dictionary, numbers = self._merged(dictionary, own)
        is_kept = numbers is not None and np.array_equal(numbers, np.arange(len(numbers)))
        for size in chunk.page_sizes:
            header = pages.written_page(data := b"".join(take_buffers(buffers, size)))
            page = WrittenPage(
                [data], size, header.offset + header.uncompressed_bytes, header.encoding
            )
            if header.uses_dictionary and not is_kept:
                page = self._recoded(column, header, data, own, numbers, len(dictionary.entries))
            if page.encoding != pages.RLE_DICTIONARY:
                dictionary = dictionary._replace(is_abandoned=True)
            tickets.append(self._shelf.put(b"".join(page.buffers)))
            written.append(page._replace(buffers=[]))
        first_rows = [self._rows + row for row in chunk.first_rows]
        return _Section(written, tickets, first_rows, chunk.summary, chunk.column_index), dictionary

    def _entries(self, column: Column, data: bytes) -> pa.Array:
        header = pages.written_page(data)
        body = self._opened(data, header, (0, 0))[1].whole()
        if column.schema.physical_type == "BYTE_ARRAY":
            strings = plain_values(pa.binary(), body, header.values)
            assert isinstance(strings, Strings)
            offsets = strings.offsets
        else:
            width = VALUE_BYTES.get(column.schema.physical_type, column.schema.length)
            offsets = width * np.arange(header.values + 1)
        return assemble(pa.large_binary(), header.values, [None, pa.py_buffer(offsets), body])

    def _merged(
        self, dictionary: _Dictionary, own: pa.Array
    ) -> tuple[_Dictionary, NDArray[np.uint32] | None]:
        """With the number there of each of a piece's own entries, if it can take them."""
        if dictionary.is_abandoned:
            return dictionary, None
        entries = dictionary.entries
        new = own.filter(pc.invert(pc.is_in(own, entries)))
        room_bytes = _DICTIONARY_SHELVES * self._shelf.most_bytes // len(self._columns)
        is_full = entries.nbytes + new.nbytes > min(room_bytes, _MAX_DICTIONARY_BYTES)
        if is_full and len(entries) and len(new):
            return dictionary._replace(is_abandoned=True), None
        entries = pa.concat_arrays([entries, new], POOL)
        return _Dictionary(entries, False), pc.index_in(own, entries).to_numpy().view(np.uint32)

    def _recoded(
        self,
        column: Column,
        header: pages.Page,
        data: bytes,
        own: pa.Array,
        numbers: NDArray[np.uint32] | None,
        entry_count: int,
    ) -> WrittenPage:
        highest = column.schema.max_repetition_level, column.schema.max_definition_level
        levels, body = self._opened(data, header, highest)
        count = LevelDecoder(*highest).decode(levels[0], levels[1], header.values).values
        indices = decode_indices(body.whole(), count) if count else pa.array([], pa.uint32())
        if numbers is None:
            values = pc.take(own, indices, memory_pool=POOL)
            encoded = (
                pages.PLAIN,
                (values.buffers()[2] or pa.py_buffer(b""))[: offsets_of(values)[2]],
            )
        else:
            renumbered = pa.py_buffer(numbers[indices.to_numpy()])
            padded = moved(renumbered, renumbered.size, renumbered.size)
            encoded = pages.RLE_DICTIONARY, encode_indices(padded, entry_count)
        kept = joined_levels(itertools.compress(levels, highest))
        return PageWriter(self._codec).data_page(kept, header.values, *encoded)

    def _opened(
        self, data: bytes, header: pages.Page, highest: tuple[int, int]
    ) -> tuple[list[pa.Buffer], PageBytes]:
        stored = PageBytes.of(pa.py_buffer(data)[header.offset :])
        return open_page(stored, header, self._codec_name, highest)

    def _finished(self, partition: Label) -> Iterator[Piece]:
        if not self._rows:
            return
        by_column = (list(self._shelved(tickets)) for tickets in self._sections)
        chunks = list(map(self._chunk, self._columns, by_column, self._dictionaries))
        group = RowGroup(chunks, self._writes(chunks))
        yield Piece(self._rows, group.nbytes, group, partition)
        self._shelf.close()
        self._start()

    def _chunk(self, column: Column, own: Sequence[_Section], dictionary: _Dictionary) -> Chunk:
        data, first = [page for section in own for page in section.pages], None
        if any(page.encoding == pages.RLE_DICTIONARY for page in data):
            entries = dictionary.entries
            body = (entries.buffers()[2] or pa.py_buffer(b""))[: offsets_of(entries)[2]]
            first = PageWriter(self._codec).dictionary_page(body, len(entries))
        return Chunk.like(
            *(column.template, first, data),
            [row for section in own for row in section.first_rows],
            sum(section.summary[1] for section in own),
            joined_statistics([section.summary for section in own], column.schema),
            joined_column_index([section.column_index for section in own]),
        )

    def _shelved(self, tickets: list[Ticket]) -> Iterator[_Section]:
        return (pickle.loads(self._shelf.get(ticket)) for ticket in tickets)

    def _writes(self, chunks: list[Chunk]) -> Iterator[list[bytes | pa.Buffer]]:
        buffers, nbytes = list[bytes | pa.Buffer](), 0
        most_bytes = min(2 * self._shelf.most_bytes, _WRITE_BYTES)
        for chunk, sections in zip(chunks, map(self._shelved, self._sections), strict=True):
            buffers += chunk.pages
            for ticket in (ticket for section in sections for ticket in section.tickets):
                buffers.append(self._shelf.get(ticket))
                if (nbytes := nbytes + len(buffers[-1])) > most_bytes:
                    yield buffers
                    buffers, nbytes = [], 0
        yield buffers
