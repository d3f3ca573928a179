"""`.spill` output. Nested columns arrive as lazy rows, and are written as they are."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from spill.batches.sizing import concat
from spill.blocks.container import ContainerWriter, OpenContainer
from spill.errors import check_choice
from spill.formats.ipc.writer import survives_ipc
from spill.formats.spill.statistics import Statistics
from spill.formats.spill.table import RANGE_BYTES, stream_schemas, table_sections
from spill.formats.writing import Encoder, FileOptions, Piece
from spill.io.staging import OutputFile
from spill_compression import CODECS, Compressor
from spill_rowformat.parts import batch_of
from spill_rowformat.plain import PlainSchema

_INDEX_BYTES_PER_BLOCK = 40


class SpillEncoder(Encoder):
    stores_lazy_rows = True
    dictionary_copies = 2

    def __init__(self, schema: PlainSchema, options: FileOptions) -> None:
        super().__init__(schema, options)
        check_choice("compression", codec := options.compression or "none", CODECS)
        self._check_storable("A .spill file", survives_ipc, needs_items=False)
        # A reader holds all of a compressed segment.
        self.batches_per_piece = 8 if codec == "none" else 1
        self._streams = stream_schemas(schema)
        self._container = ContainerWriter(self._streams, RANGE_BYTES)
        self._compressor = Compressor(codec)
        self._statistics = Statistics(schema.plain)

    def encode(
        self, batches: list[pa.RecordBatch], trim_heap: Callable[[], None]
    ) -> Iterator[Piece]:
        if not self.schema.converters:
            batches = [pa.record_batch([pa.nulls(batch.num_rows)], [""]) for batch in batches]
        yield self._encode_segment(batches[0] if len(batches) == 1 else concat(batches))

    def open(self, file: OutputFile) -> "_SpillWriter":
        schemas = [self.schema.original, *self._streams]
        footer_bytes = sum(len(each.serialize()) + 32 for each in schemas) + 512
        return _SpillWriter(self._container.start(file), self.schema, footer_bytes)

    def _encode_segment(self, batch: pa.RecordBatch) -> Piece:
        pairs = zip(self._streams, batch.columns, strict=True)
        blocks = [batch_of(stream, [column], batch.num_rows) for stream, column in pairs]
        segment = self._container.encode(blocks, self._compressor)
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
        return self.footer_bytes

    @property
    def footer_bytes(self) -> int:
        orders = (converter.order for converter in self._schema.ordered_dictionaries)
        return self._footer_bytes + sum(order.nbytes + 16 for order in orders)

    def add(self, piece: Piece) -> None:
        segment, statistics, footer_bytes = piece.contents
        self._container.append(segment)
        self._statistics.append(statistics)
        self._footer_bytes += footer_bytes

    def finish(self) -> None:
        self._container.finish(table_sections(self._schema, self._statistics))
