"""Column chunks rewritten without compression, for pages too large to hold.

pyarrow holds a compressed page and its contents whole. Given a mapping of uncompressed pages, it
decodes them in place, and only the part in use need be resident.
"""

from collections.abc import Callable, Iterator, Sequence

from spill.formats.parquet.contents import page_pieces, stored_pieces, verify_checksum
from spill.formats.parquet.footer import with_uncompressed_chunks
from spill.formats.parquet.metadata import Footer
from spill.formats.parquet.pages import Page, uncompressed_header
from spill.formats.parquet.profile import ChunkPages
from spill.formats.parquet.trailer import MAGIC, Readable


class InflatedChunks:
    """The bytes of a file that has just these chunks, and metadata that finds them as group 0."""

    def __init__(
        self, file: Readable, footer: Footer, group: int, chunks: Sequence[ChunkPages]
    ) -> None:
        self._file = file
        self._pages: list[tuple[bytes, Page, str]] = []
        self.size, places = len(MAGIC), {}
        for chunk in chunks:
            start = self.size
            for page in chunk.pages:
                self._pages.append((header := uncompressed_header(file, page), page, chunk.codec))
                self.size += len(header) + page.uncompressed_bytes
            places[chunk.leaf] = start, self.size - start
        moved = with_uncompressed_chunks(footer.group_bytes(group), places)
        self.metadata = footer.for_pyarrow([moved])

    def pieces(self, admit: Callable[[int], None]) -> Iterator[bytes]:
        yield MAGIC
        for header, page, codec in self._pages:
            verify_checksum(page, stored_pieces(self._file, page.offset, page.stored_bytes))
            yield header
            yield from page_pieces(self._file, page, codec, admit)
