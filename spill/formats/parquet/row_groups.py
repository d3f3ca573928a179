"""A Parquet file's schema and row groups, as its cursors need them."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from spill.formats.parquet import int96
from spill.formats.parquet.annotations import annotated
from spill.formats.parquet.leaves import leaves_by_field
from spill.formats.parquet.metadata import Footer
from spill.formats.reading import (
    DataFile,
)
from spill.io.files import InputFile, OpenFile
from spill_kernels.raw import POOL
from spill_rowformat.plain.converter import running_totals

_COLUMN_BYTES = 2000  # In pyarrow's schemas, and ours.
_LIKELY_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 24}


class RowGroups(DataFile):
    def __init__(self, file: InputFile) -> None:
        self.file, self._int96_unit = file, "ns"
        with file.open() as opened:
            self.footer = footer = Footer(opened)
            if int96.has_int96(footer) and int96.is_by_spark(footer):
                self._int96_unit = "us"
            elif int96.has_int96(footer):
                if "INT96" not in file.facts:
                    file.facts["INT96"] = int96.lossless_unit(opened, footer)
                self._int96_unit = file.facts["INT96"]
            if self._int96_unit not in (schemas := footer.shared.schemas):
                schemas[self._int96_unit] = self._read_schema(opened)
        self.schema, self.leaves = schemas[self._int96_unit]
        self.held_bytes = len(footer.data) + _COLUMN_BYTES * footer.leaf_count
        self.exceeds_nanoseconds = self._int96_unit == "us"
        self.group_starts = running_totals(footer.groups["rows"])

    def _read_schema(self, opened: OpenFile) -> tuple[pa.Schema, list[range]]:
        footer = self.footer
        schema = self.for_pyarrow(opened.native, footer.without_groups).schema_arrow
        # pyarrow takes the keys inside its own for all that there are.
        keys = (schema.metadata or {}) | (footer.without_groups.metadata or {})
        keys.pop(b"ARROW:schema", None)
        schema = annotated(schema.with_metadata(keys) if keys else schema, footer)
        if sum(map(len, leaves := leaves_by_field(schema))) != footer.leaf_count:
            raise ValueError("its schema is damaged")
        return schema, leaves

    def likely_bytes(self, group: int, leaves: Sequence[int]) -> int:
        """Of these chunks once they are decoded, going by the footer alone."""
        types = (self.footer.columns[leaf].physical_type for leaf in leaves)
        return sum(
            max(chunk.uncompressed_bytes, chunk.values * _LIKELY_BYTES.get(physical_type, 8))
            for physical_type, chunk in zip(types, self.footer.chunks(group, leaves), strict=True)
        )

    def for_pyarrow(
        self, source: pa.NativeFile, metadata: pq.FileMetaData, buffer_bytes: int = 0
    ) -> pq.ParquetReader:
        (reader := pq.ParquetReader(POOL)).open(
            source,
            metadata=metadata,
            pre_buffer=False,
            buffer_size=buffer_bytes,
            coerce_int96_timestamp_unit=self._int96_unit,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
        )
        return reader
