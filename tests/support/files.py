"""Tables as input files of each format, in groups of a chosen number of rows."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spill.formats.spill.writer import SpillEncoder
from spill.formats.writing import FileOptions
from spill.io.staging import StagedFile
from spill_rowformat.plain import PlainSchema

# The default from pyarrow 27. Only these pages are stored as they are where they do not shrink.
PAGES = {"data_page_version": "2.0"}
each_format = pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".spill"])


def write_file(path, table, rows=None, compression=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(
            table, path, row_group_size=rows, compression=compression or "snappy", **PAGES
        )
    elif path.suffix == ".spill":
        _write_spill(path, table, rows, compression)
    else:
        new_writer = pa.ipc.new_stream if path.suffix == ".arrows" else pa.ipc.new_file
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with new_writer(path, table.schema, options=options) as writer:
            writer.write_table(table, rows)
    return path


def _write_spill(path, table, rows, compression):
    """A plan would choose the segments by itself."""
    schema = PlainSchema(table.schema)
    output, file = SpillEncoder(schema, FileOptions(compression=compression)), StagedFile(path)
    writer = output.open(file)
    for batch in filter(len, map(schema.to_plain, table.to_batches(rows))):
        columns = [
            PlainSchema(pa.schema({"": c.type})).encoder.encode(pa.record_batch([c], [""]))
            if pa.types.is_nested(c.type)
            else c
            for c in batch.columns
        ]
        for piece in output.encode([pa.record_batch(columns, batch.schema.names)], int):
            writer.add(piece)
    writer.finish()
    file.publish(overwrite=True)


def open_files():
    """Not pipes or sockets, since pyarrow opens a pipe on first use, and keeps it."""
    links = (os.path.realpath(f"/dev/fd/{name}") for name in os.listdir("/dev/fd"))
    return sorted(link for link in links if not link.startswith("/proc/"))
