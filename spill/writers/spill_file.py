"""`.spill` output. Nested columns arrive as lazy rows, and are written as they are."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from spill.batches.sizing import concat
from spill.runtime.options import check_choice
from spill.storage.container import ContainerWriter, OpenContainer
from spill.storage.statistics import Statistics
from spill.storage.table import RANGE_BYTES, stream_schemas, table_sections
from spill.writers.base import Format, Piece
from spill.writers.ipc import survives_ipc
from spill.writers.staging import StagedFile
from spill_compression import CODECS, Compressor
from spill_rowformat.nodes import Kind, kind_and_width
from spill_rowformat.parts import batch_of
from spill_rowformat.plain import PlainSchema

# A reader holds the offsets of a whole segment, and all of a compressed one.
_MAX_OFFSETS = 500_000
_INDEX_BYTES_PER_BLOCK = 40


class SpillFormat(Format):
    extension = ".spill"
    stores_lazy_rows = True

    def __init__(self, schema: PlainSchema, compression: str | None) -> None:
        super().__init__(schema)
        check_choice("compression", codec := compression or "none", CODECS)
        self._check_storable("A .spill file", survives_ipc, needs_items=False)
        self.batches_per_piece = 8 if codec == "none" else 1
        self._streams = stream_schemas(schema)
        self._container = ContainerWriter(self._streams, RANGE_BYTES)
        self._compressors = [Compressor(codec)] * len(self._streams)
        self._statistics = Statistics(schema.plain)
        binaries = sum(kind_and_width(s[0].type)[0] == Kind.BINARY for s in self._streams)
        self._max_rows = max(_MAX_OFFSETS // max(binaries, 1), 1)

    def encode(self, batches: list[pa.RecordBatch], tend: Callable[[], None]) -> Iterator[Piece]:
        if not self.schema.forms:
            batches = [pa.record_batch([pa.nulls(batch.num_rows)], [""]) for batch in batches]
        table = pa.Table.from_batches(batches)
        count = -(-table.num_rows // self._max_rows)
        for part in range(count):
            start, stop = (table.num_rows * edge // count for edge in (part, part + 1))
            own = table[start:stop].to_batches()
            yield self._encode_segment(own[0] if len(own) == 1 else concat(own))
            tend()

    def open(self, file: StagedFile) -> "_SpillWriter":
        schemas = [self.schema.original, *self._streams]
        footer_bytes = sum(len(each.serialize()) + 32 for each in schemas) + 512
        return _SpillWriter(self._container.start(file), self.schema, footer_bytes)

    def _encode_segment(self, batch: pa.RecordBatch) -> Piece:
        pairs = zip(self._streams, batch.columns, strict=True)
        blocks = [batch_of(stream, [column], batch.num_rows) for stream, column in pairs]
        segment = self._container.encode(blocks, self._compressors)
        statistics = self._statistics.measure(batch)
        footer_bytes = _INDEX_BYTES_PER_BLOCK * len(blocks) + len(statistics) + 48
        return Piece(
            batch.num_rows, segment.nbytes + footer_bytes, (segment, statistics, footer_bytes)
        )


class _SpillWriter:
    def __init__(self, container: OpenContainer, schema: PlainSchema, footer_bytes: int) -> None:
        self._container, self._schema, self._footer_bytes = container, schema, footer_bytes
        self._statistics: list[bytes] = []

    @property
    def held_bytes(self) -> int:
        orders = (form.order for form in self._schema.ordered_dictionaries)
        return self._footer_bytes + sum(order.nbytes + 16 for order in orders)

    def add(self, piece: Piece) -> None:
        segment, statistics, footer_bytes = piece.contents
        self._container.append(segment)
        self._statistics.append(statistics)
        self._footer_bytes += footer_bytes

    def finish(self) -> None:
        self._container.finish(table_sections(self._schema, self._statistics))
