"""`spill demo`: a sort that can be checked without ever holding the table.

Every value is a function of its row's id, so the check rebuilds each row that it reads.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from spill.api.inputs import scan
from spill.cli.run import run
from spill.runtime.compiling import load_all_kernels
from spill.runtime.heap import release_free_memory
from spill.runtime.options import ProcessLimit
from spill_memory import format_size

_DIMENSIONS = 384
_BATCH_ROWS = 2048
_KINDS = pa.array(["click", "view", "cart", "search", "purchase"])


def run_demo(memory_bytes: int, table_bytes: int, folder: str | None) -> None:
    load_all_kernels(ProcessLimit(memory_bytes))  # Now, while the process is at its smallest.
    row_count = max(table_bytes * _BATCH_ROWS // _rows(np.arange(_BATCH_ROWS)).nbytes, 1)
    with tempfile.TemporaryDirectory(prefix="spill-demo-", dir=folder) as scratch:
        source, result = Path(scratch, "samples.parquet"), Path(scratch, "sorted.parquet")
        click.echo(f"Making {row_count:,} nested rows, {format_size(table_bytes)} in memory.")
        # In pages of version 2, the vectors would stay in the file, and little would be spilled.
        options = {"use_dictionary": False, "data_page_version": "1.0"}
        with pq.ParquetWriter(source, _rows(np.arange(1)).schema, **options) as writer:
            for batch in _table(row_count):
                writer.write_batch(batch)

        release_free_memory()
        plan = scan(source).sort("key")
        click.echo(f"Sorting them in a process limited to {format_size(memory_bytes)}.\n")
        click.echo(f"{plan.explain()}\n")
        run(plan, output=str(result), memory=memory_bytes, spill_dir=folder)

        if problem := find_problem(result, row_count):
            raise click.ClickException(f"the result is wrong: {problem}")
        click.echo("\nVerified: every row is there once, intact and in order.")


def find_problem(path: Path, row_count: int) -> str | None:
    seen, last_key, rows_read = np.zeros(row_count, bool), np.zeros(0, np.int64), 0
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file:
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            ids, keys = batch["id"].to_numpy(), np.append(last_key, batch["key"].to_numpy())
            if not batch.equals(_rows(ids)):
                return "a row has changed"
            if (keys[1:] < keys[:-1]).any():
                return "the rows are out of order"
            seen[ids], last_key, rows_read = True, keys[-1:], rows_read + len(ids)
    return None if seen.all() and rows_read == row_count else "a row is missing or repeated"


def _table(row_count: int) -> Iterator[pa.RecordBatch]:
    for start in range(0, row_count, _BATCH_ROWS):
        yield _rows(np.arange(start, min(start + _BATCH_ROWS, row_count)))


def _noise(numbers: NDArray[np.int64], salt: int) -> NDArray[np.int64]:
    """Non-negative numbers that look random."""
    mixed = (numbers * 8 + salt).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(mixed >> np.uint64(16), np.int64)


def _items(
    ids: NDArray[np.int64], lengths: NDArray[np.int64]
) -> tuple[pa.Array, NDArray[np.int64]]:
    """The offsets of lists of these lengths, and a number for each item that its row decides."""
    offsets = np.append(0, np.cumsum(lengths))
    items = np.arange(offsets[-1]) + np.repeat(ids * 1024 - offsets[:-1], lengths)
    return pa.array(offsets, pa.int32()), items


def _rows(ids: NDArray[np.int64]) -> pa.RecordBatch:
    vector_offsets, coordinates = _items(ids, np.full(len(ids), _DIMENSIONS))
    token_offsets, tokens = _items(ids, _noise(ids, 1) % 256)
    event_offsets, events = _items(ids, _noise(ids, 2) % 12)
    event_fields = {
        "kind": _KINDS.take(_noise(events, 3) % len(_KINDS)),
        "seconds": pa.array(_noise(events, 4) % 86_400, mask=_noise(events, 5) % 10 == 0),
    }
    columns = {
        "id": ids,
        "key": _noise(ids, 0),
        "embedding": (vector_offsets, (_noise(coordinates, 6) / 2**48).astype(np.float32)),
        "tokens": (token_offsets, (_noise(tokens, 7) % 50_000).astype(np.int32)),
        "events": (event_offsets, pa.record_batch(event_fields).to_struct_array()),
    }
    return pa.record_batch(
        {n: pa.ListArray.from_arrays(*c) if isinstance(c, tuple) else c for n, c in columns.items()}
    )
