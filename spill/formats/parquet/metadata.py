"""A file's footer, kept as its bytes. Field numbers are those of parquet.thrift.

pyarrow is shown one row group at a time, and only to decode it: parsed whole, a footer takes ten
times its size, and pyarrow's accessors abort the process on a column chunk that is damaged.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from spill.formats.parquet.thrift import (
    BINARY,
    I32,
    I64,
    LIST,
    STRUCT,
    read_list_header,
    read_value,
    write_value,
)
from spill.formats.parquet.thrift_fields import MISSING, Fields, items_of, items_of_each
from spill.formats.parquet.trailer import MAGIC, TRAILER, Readable

_CODECS = "UNCOMPRESSED", "SNAPPY", "GZIP", "LZO", "BROTLI", "LZ4_HADOOP", "ZSTD", "LZ4"
_ROWS_FIELD_BYTES = 12  # With the header of the field after it.
_FEW_LEAVES = 200
_FILE = Fields(schema=(2, LIST), rows=(3, I64), groups=(4, LIST), orders=(7, LIST))
_ELEMENT = Fields(type=(1, I32), children=(5, I32), converted=(6, I32), logical=(10, STRUCT))
_ORDER = Fields(by_type=(1, STRUCT), of_floats=(2, STRUCT))
_GROUP = Fields(chunks=(1, LIST), uncompressed_bytes=(2, I64), rows=(3, I64))
_CHUNK = Fields(
    type=(3, 1, I32),
    codec=(3, 4, I32),
    values=(3, 5, I64),
    uncompressed_bytes=(3, 6, I64),
    stored_bytes=(3, 7, I64),
    data_offset=(3, 9, I64),
    dictionary_offset=(3, 11, I64),
    repetition_counts=(3, 16, 2, LIST),
    definition_counts=(3, 16, 3, LIST),
    offset_index=(4, I64),
    offset_index_bytes=(5, I32),
    column_index=(6, I64),
    column_index_bytes=(7, I32),
)
_STATISTICS = Fields(
    signed_greatest=(3, 12, 1, BINARY),
    signed_least=(3, 12, 2, BINARY),
    nulls=(3, 12, 3, I64),
    greatest=(3, 12, 5, BINARY),
    least=(3, 12, 6, BINARY),
)


class ChunkPlace(NamedTuple):
    """What the footer says of one leaf column of one row group."""

    codec: str
    values: int
    uncompressed_bytes: int
    stored_bytes: int
    offset: int
    levels: list[int]
    """How many different repetitions and definitions there can be, or 0 if it does not say."""
    offset_index: tuple[int, int]
    column_index: tuple[int, int]
    """The offset and size of each."""


def miscount(column: pq.ColumnSchema) -> ValueError:
    return ValueError(f"column {column.path!r} does not have the rows that the footer says")


def _kept_apart(places: list[ChunkPlace]) -> list[ChunkPlace]:
    """None runs past the start of another, so a damaged offset cannot lend it another's pages."""
    starts = sorted({each.offset for each in places if each.values and each.stored_bytes})
    rooms = {start: stop - start for start, stop in itertools.pairwise(starts)}
    return [
        each._replace(stored_bytes=rooms[each.offset])
        if each.stored_bytes > rooms.get(each.offset, each.stored_bytes)
        else each
        for each in places
    ]


class Shared:
    """What is worked out once for files that differ only in their rows. There may be thousands."""

    def __init__(self, metadata: pq.FileMetaData) -> None:
        self.metadata = metadata
        self.columns = list(map(metadata.schema.column, range(metadata.num_columns)))
        self.schemas: dict[str, tuple[pa.Schema, list[range]]] = {}
        """With each field's leaves, by the unit of INT96."""


_shared: weakref.WeakValueDictionary[tuple[bytes, bytes], Shared] = weakref.WeakValueDictionary()


class Footer:
    """Raises ValueError at damage."""

    def __init__(self, file: Readable) -> None:
        length, magic = TRAILER.unpack(file.read(file.size - TRAILER.size, TRAILER.size))
        if magic != MAGIC:
            raise ValueError("it is cut short: Parquet's magic bytes are not at its end")
        self.data = data = file.read(file.size - TRAILER.size - length, length)
        (self._file,) = _FILE.of(data, np.zeros(1, np.int64))
        self._group_starts = items_of(data, self._file["groups"])
        self.groups = _GROUP.of(data, self._group_starts[:-1])
        rows = self.groups["rows"].tolist()
        # Some writers leave the file's own count at zero.
        if min(rows, default=0) < 0 or self._file["rows"] not in (0, sum(rows)) or sum(rows) >> 62:
            raise ValueError("its footer and its row groups differ on the number of rows")
        schema_end = min(items_of(data, self._file["schema"])[-1], self._file["groups"])
        has_only_rows = self._file["groups"] - schema_end <= _ROWS_FIELD_BYTES
        rest = (
            data[: schema_end if has_only_rows else self._file["groups"]],
            data[self._group_starts[-1] :],
        )
        if (shared := _shared.get(rest)) is None:
            _shared[rest] = shared = Shared(self.for_pyarrow([]))
        self.shared, self.without_groups, self.columns = shared, shared.metadata, shared.columns
        self.leaf_count = len(self.columns)
        self._latest: tuple[int, list[ChunkPlace]] = -1, []

    def for_pyarrow(self, groups: Sequence[bytes]) -> pq.FileMetaData:
        """With these row groups in place of the file's."""
        footer = bytearray(self.data[: self._file["groups"]])
        write_value(footer, (STRUCT, groups), LIST)
        footer += self.data[self._group_starts[-1] :]
        return pq.read_metadata(pa.BufferReader(MAGIC + footer + TRAILER.pack(len(footer), MAGIC)))

    def group_bytes(self, group: int) -> bytes:
        return self.data[self._group_starts[group] : self._group_starts[group + 1]]

    def chunks(self, group: int, leaves: Sequence[int]) -> list[ChunkPlace]:
        """Each cursor of a group asks for some, so those of a narrow one are found together."""
        if self.leaf_count > _FEW_LEAVES:
            return self._chunks(group, leaves)
        if (latest := self._latest)[0] != group:
            try:
                self._latest = latest = group, self._chunks(group, range(self.leaf_count))
            except (ValueError, IndexError):  # The damage may be to a column that nobody wants.
                return self._chunks(group, leaves)
        return [latest[1][leaf] for leaf in leaves]

    def _chunks(self, group: int, leaves: Sequence[int]) -> list[ChunkPlace]:
        places = []
        for row in self.chunk_table(range(group, group + 1), leaves)[0].tolist():
            _, codec, *sizes, offset, first = row[:-6]
            counts = row[-6:-4]
            levels = [0 if at == MISSING else read_list_header(self.data, at)[0] for at in counts]
            offset, indexes = first if 0 < first < offset else offset, (row[-4:-2], row[-2:])
            places.append(ChunkPlace._make((_CODECS[codec], *sizes, offset, levels, *indexes)))
        return _kept_apart(places)

    def checked_chunks(self, group: int, leaves: Sequence[int]) -> list[ChunkPlace]:
        rows, places = self.groups["rows"][group], self.chunks(group, leaves)
        for column, place in zip(map(self.columns.__getitem__, leaves), places, strict=True):
            if place.values < rows or (place.values > rows and not column.max_repetition_level):
                raise miscount(column)
            highest = column.max_repetition_level, column.max_definition_level
            if any(n not in (0, most + 1) for n, most in zip(place.levels, highest, strict=True)):
                raise ValueError(f"the metadata of {column.path!r} does not match the schema")
        return places

    def chunk_table(self, groups: range, leaves: Sequence[int]) -> NDArray[np.void]:
        """A row for each group, and a column for each leaf."""
        lists, count = self.groups["chunks"][groups.start : groups.stop], self.leaf_count
        starts = items_of_each(self.data, lists, count, range(count))[:, leaves]
        chunks = _CHUNK.of(self.data, starts.ravel()).reshape(starts.shape)
        if (chunks["type"] != self._leaf_types[leaves]).any():
            raise ValueError("the metadata of a column does not match the schema, or is encrypted")
        numbers = chunks.view(np.int64).reshape(-1, len(chunks.dtype.names or ()))[:, 1:6]
        if numbers.min(initial=0) < 0 or numbers[:, 0].max(initial=0) >= len(_CODECS):
            raise ValueError("the metadata of a column is damaged")
        return chunks

    def statistics(self, leaf: int) -> NDArray[np.void]:
        """For each row group. Bounds are positions, for `binaries_at`."""
        wanted = range(leaf, leaf + 1)
        starts = items_of_each(self.data, self.groups["chunks"], self.leaf_count, wanted)
        return _STATISTICS.of(self.data, starts.ravel())

    def binaries_at(self, positions: NDArray[np.int64]) -> list[bytes | None]:
        places = positions.tolist()
        return [None if at == MISSING else read_value(self.data, at, BINARY)[0] for at in places]

    def has_known_order(self, leaf: int) -> bool:
        """Without one, the bounds that are called least and greatest mean nothing."""
        if self._file["orders"] == MISSING:
            return False
        starts = items_of(self.data, self._file["orders"])[:-1]
        orders = _ORDER.of(self.data, starts[leaf : leaf + 1]).tolist()
        return len(starts) == self.leaf_count and set(orders[0]) != {MISSING}

    @functools.cached_property
    def element_starts(self) -> NDArray[np.int64]:
        """Of the schema's groups and leaves, depth first."""
        return items_of(self.data, self._file["schema"])[:-1]

    @functools.cached_property
    def elements(self) -> NDArray[np.void]:
        return _ELEMENT.of(self.data, self.element_starts)

    @functools.cached_property
    def _leaf_types(self) -> NDArray[np.int64]:
        below_root = self.elements[1:]
        is_leaf = (below_root["children"] <= 0) & (below_root["type"] != MISSING)
        return np.asarray(below_root["type"][is_leaf])
