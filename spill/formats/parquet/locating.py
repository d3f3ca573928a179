"""Where rows lie in pages that are stored just as they are, as pages of vectors often are."""

from collections.abc import Callable

from spill.batches.row_sets import Rows
from spill.formats.parquet.assembly import stored_types_of
from spill.formats.parquet.leaf_reader import LeafReader, is_addressable
from spill.formats.parquet.page_table import ListedPages
from spill.formats.parquet.picking import paged_column
from spill.formats.parquet.profile import ChunkPages
from spill.formats.parquet.row_groups import RowGroups
from spill.formats.parquet.stored_types import StoredType
from spill.formats.reading import Context, Locator, Wanted
from spill.io.files import OpenFile
from spill_kernels import Int64s

# The others travel as lazy rows, and so must each be decoded as well as fetched around.
_LEAST_SHARE = 0.7


def addressed_bytes(file: RowGroups, group: int, column: Wanted) -> int:
    if _stored_type(file, column) is None:
        return 0
    with file.file.open() as opened:
        (chunk,) = ChunkPages.read(opened, file.footer, group, file.leaves[column.position])
    table = ListedPages(chunk)
    pages = [page for page in chunk.data if is_addressable(table, page)]
    share = sum(page.values for page in pages) / max(sum(page.values for page in chunk.data), 1)
    return (
        int(sum(page.uncompressed_bytes for page in pages) / share) if share > _LEAST_SHARE else 0
    )


def locator(file: RowGroups, group: int, column: Wanted, context: Context) -> Locator | None:
    if (stored := _stored_type(file, column)) is None:
        return None
    with file.file.open() as opened:
        paged = paged_column(file, opened, group, column)
    if paged is None or paged.held_bytes > context.pages_bytes:
        return None
    grow = context.growing(f"reading {str(file.file)!r}")
    return _PagesLocator(
        lambda f: LeafReader(f, paged.tables[0], stored.type, grow), paged.held_bytes
    )


def _stored_type(file: RowGroups, column: Wanted) -> StoredType | None:
    """If it is one leaf, with the bits that it has in Arrow."""
    leaves = [file.footer.columns[leaf] for leaf in file.leaves[column.position]]
    match stored_types_of(column, leaves):
        case [StoredType(convert=None) as only]:
            return only
    return None


class _PagesLocator(Locator):
    def __init__(self, new_reader: Callable[[OpenFile], LeafReader], working_bytes: int) -> None:
        self._new_reader, self.working_bytes = new_reader, working_bytes
        self._reader: LeafReader | None = None

    def locate(self, file: OpenFile, rows: Rows) -> tuple[Int64s, Int64s]:
        self._reader = self._reader or self._new_reader(file)
        return self._reader.locate(rows)
