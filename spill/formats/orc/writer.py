"""ORC as an output. pyarrow's writer makes a whole file, so it runs on the plan's own thread."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from spill.batches.gather import joined
from spill.batches.sizing import held_bytes
from spill.errors import check_choice
from spill.formats.writing import Encoder, FileOptions, Piece, Writes
from spill.io.staging import OutputFile
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.parts import empty_batch, with_schema
from spill_rowformat.plain import PlainSchema, converter_of
from spill_rowformat.plain.nested import UnionConverter

# By our names, then pyarrow's.
COMPRESSIONS = {
    **{name: name for name in ("snappy", "zstd", "lz4")},
    "gzip": "zlib",
    "zlib": "zlib",
    "none": "uncompressed",
}
_BLOCK_BYTES = 1 << 16
# For each list of a step, pyarrow copies the items of all before it. Its own steps of 1,024 rows
# make vectors 30 times slower, and these cost narrow rows next to nothing.
_STEP_ROWS = 64
# A stripe is this many times what a shelf holds, and so about two batches before it is compressed.
_STRIPE_SHELVES = 8
# For each type: its streams' buffers; and its statistics, index and streams in a stripe.
_TYPE_MEMORY_BYTES, _TYPE_FILE_BYTES = 3 * _BLOCK_BYTES, 300


class OrcEncoder(Encoder):
    """ORC has no dictionary, view or extension types, so it stores just their values."""

    column_bytes = _TYPE_MEMORY_BYTES

    def __init__(self, schema: PlainSchema, options: FileOptions) -> None:
        super().__init__(schema, options)
        check_choice("compression", options.compression or "snappy", COMPRESSIONS)
        self.codec = COMPRESSIONS[options.compression or "snappy"]
        if not schema.converters:
            raise UnsupportedTypeError("an ORC file needs at least one column")
        self._check_storable("ORC", _can_store)

    def encode(
        self, batches: list[pa.RecordBatch], trim_heap: Callable[[], None]
    ) -> Iterator[Piece]:
        for batch in batches:
            # A copy has no offsets into larger arrays, some of which pyarrow's writer ignores.
            batch = with_schema(self.schema.plain, joined(self.schema.tree, [batch]))
            nbytes = held_bytes(batch) * 9 // 8 + _TYPE_FILE_BYTES * len(self.schema.tree.types)
            yield Piece(len(batch), nbytes, batch)

    def open(self, file: OutputFile) -> "_OrcWriter":
        return _OrcWriter(file, self, _STRIPE_SHELVES * self.new_shelf().most_bytes)


def _can_store(field: pa.Field) -> bool:
    from pyarrow import orc  # Few jobs need it.

    converter = converter_of(field)
    schema = pa.schema([field.with_type(converter.plain_type)])
    orc.write_table(pa.Table.from_batches([empty_batch(schema)]), pa.BufferOutputStream())
    return not any(isinstance(each, UnionConverter) for each in converter.walk())


class _OrcWriter:
    def __init__(self, file: OutputFile, encoder: OrcEncoder, stripe_bytes: int) -> None:
        from pyarrow import orc

        self._file, self._schema = file, encoder.schema.plain
        self._writes = Writes(bytes)
        self._writer = orc.ORCWriter(
            self._writes,
            batch_size=_STEP_ROWS,
            compression=encoder.codec,
            compression_block_size=_BLOCK_BYTES,
            stripe_size=max(stripe_bytes, _BLOCK_BYTES),
        )
        types = len(encoder.schema.tree.types)
        self._stripe_bytes, self._type_bytes = stripe_bytes, _TYPE_FILE_BYTES * types
        self._ending_bytes = len(self._schema.serialize()) + 2 * self._type_bytes
        self._pending_bytes = 0
        self.held_bytes = 0
        self._write(empty_batch(self._schema))

    @property
    def footer_bytes(self) -> int:
        return self._ending_bytes + self._pending_bytes

    def add(self, piece: Piece) -> None:
        self._pending_bytes += piece.nbytes
        if self._write(piece.contents):
            self._pending_bytes = piece.nbytes
            self._ending_bytes += self._type_bytes
        self.held_bytes = 2 * min(self._pending_bytes, self._stripe_bytes) + self._ending_bytes

    def finish(self) -> None:
        self._writer.close()
        self._file.append(self._writes.take())

    def _write(self, batch: pa.RecordBatch) -> bool:
        """Returns whether that ended a stripe."""
        self._writer.write(pa.Table.from_batches([batch]))
        self._file.append(written := self._writes.take())
        return bool(written)
