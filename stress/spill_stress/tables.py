"""A case's inputs on their way in, and its output checked against what was expected."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import spill
from spill_stress.cases import FOLDER_KEY, TEXT_FORMATS, Job, Layout
from spill_stress.steps import Relation, mix, row_count
from spill_stress.values import bare, in_parts

_COMPARED_ROWS = 20_000
_NULL_KEY = 2**62


def as_table(relation: Relation, batch_rows: int) -> pa.Table:
    """Each batch is a slice, and has dictionaries of its own."""
    batches = []
    for start, stop in in_parts(row_count(relation), batch_rows) or [(0, 0)]:
        lead = min(start, 3)
        columns = {name: c.dress(c.values(start - lead, stop)) for name, c in relation.items()}
        batches.append(pa.record_batch(columns)[lead:])
    return pa.Table.from_batches(batches)


def write_input(table: pa.Table, layout: Layout, folder: Path) -> None:
    folder.mkdir()
    for number, (start, stop) in enumerate(
        in_parts(len(table), len(table) // layout.files + 1) or [(0, 0)]
    ):
        part, path = table[start:stop], folder / f"{number}.{layout.kind}"
        if layout.kind == "parquet":
            _write_parquet(part, layout, path)
        elif layout.kind in ("spill", *TEXT_FORMATS):
            spill.scan(part).write(path, memory="64MB", compression=layout.compression)
        else:
            is_file = layout.kind == "arrow"
            options = pa.ipc.IpcWriteOptions(
                compression=layout.compression, unify_dictionaries=is_file
            )
            new_writer = pa.ipc.new_file if is_file else pa.ipc.new_stream
            with new_writer(path, table.schema, options=options) as writer:
                writer.write_table(part)


def _write_parquet(table: pa.Table, layout: Layout, path: Path) -> None:
    """Another engine writes it if it is installed, and keeps every value and name."""
    compression = layout.compression or "snappy"
    if layout.writer in ("duckdb", "polars") and layout.files == 1 and _is_portable(table):
        with contextlib.suppress(ModuleNotFoundError):
            engine = importlib.import_module(layout.writer)
            options = {"compression": compression, "row_group_size": layout.batch_rows}
            engine.from_arrow(table).write_parquet(str(path), **options)
            if difference(read_output(path), table) is None:
                return
    pq.write_table(
        table,
        path,
        layout.batch_rows,
        compression=compression,
        data_page_size=layout.page_bytes,
        dictionary_pagesize_limit=layout.page_bytes,
        write_batch_size=min(layout.page_bytes // 100, 1024),
        write_page_index=layout.page_bytes == 20_000,
        data_page_version="1.0" if layout.writer == "pyarrow 1" else "2.0",
    )


def _is_portable(table: pa.Table) -> bool:
    kinds = str(table.schema.types)  # A map's keys may repeat, which DuckDB refuses.
    return not any(
        kind in kinds for kind in ("null)", ": null", "Tensor", "fixed_size", "dictionary", "map<")
    )


def output_path(job: Job, folder: Path) -> Path:
    return folder / "output" / f"result.{'arrows' if job.output == 'reader' else job.output}"


def read_output(path: Path, expected: Relation | None = None) -> Iterator[pa.RecordBatch]:
    """Text takes its types from what is `expected`. Folders are read in their keys' order."""
    if not path.is_dir():
        yield from _read_file(path, path.suffix, expected or {})
        return
    for file in sorted(path.rglob("part-*"), key=lambda file: (_key_of(file.parent), file.name)):
        for batch in _read_file(file, path.suffix, expected or {}):
            if file.parent != path:
                key = _key_of(file.parent)
                keys = pa.repeat(pa.scalar(None if key == _NULL_KEY else key, "int64"), len(batch))
                batch = batch.append_column(FOLDER_KEY, keys)
            yield batch


def _key_of(folder: Path) -> int:
    value = folder.name.removeprefix(f"{FOLDER_KEY}=")
    return int(value) if value.isdecimal() else _NULL_KEY


def _read_file(file: Path, suffix: str, expected: Relation) -> Iterator[pa.RecordBatch]:
    """With pyarrow, unless the format is spill's own or is text, whose types it cannot all read."""
    if suffix == ".parquet":
        with pq.ParquetFile(file) as parquet:
            for group in range(parquet.num_row_groups):
                yield from parquet.read_row_group(group, use_threads=False).to_batches()
    elif suffix == ".spill":
        yield from spill.scan(file).to_reader(memory="1GB")
    elif suffix[1:] in TEXT_FORMATS:
        types = {name: each.pool.type for name, each in expected.items() if name != FOLDER_KEY}
        yield from spill.scan(file, schema=types).to_reader(memory="1GB")
    else:
        with pa.OSFile(str(file)) as source:
            reader = (pa.ipc.open_file if suffix == ".arrow" else pa.ipc.open_stream)(source)
            yield from reader.read_all().to_batches()


def partitioned(relation: Relation, partitions: int) -> Relation:
    """In the order of the files, by the documented hash of `id`."""
    column = relation["id"]
    key = np.zeros((len(column.picks), 16), np.uint8)
    key[:, 0] = np.where(column.picks < 0, 2, 1)
    flipped = np.where(column.picks < 0, 0, column.integers ^ -(2**63))
    key[:, 1:9] = flipped.astype(">i8").view(np.uint8).reshape(-1, 8)
    first, second = key.view("<u8").T
    numbers = (mix(mix(first) ^ second) & np.uint64(2**32 - 1)) * np.uint64(
        partitions
    ) >> np.uint64(32)
    rows = np.argsort(numbers, kind="stable")
    return {name: each.take(rows) for name, each in relation.items()}


def difference(batches: Iterable[pa.RecordBatch], expected: Relation | pa.Table) -> str | None:
    """The first, if there is one. It takes little memory, however long the expected table."""
    is_table = isinstance(expected, pa.Table)
    table: pa.Table = expected
    names = table.column_names if is_table else list(expected)
    total, done = len(expected) if is_table else row_count(expected), 0
    for whole in batches:
        whole.validate(full=True)
        if whole.column_names != names:
            return f"the columns are {whole.column_names}, not {names}"
        if done + len(whole) > total:
            return f"there are more than the {total:,} rows expected"
        for start, stop in in_parts(len(whole), _COMPARED_ROWS):
            for name in names:
                if is_table:
                    wanted = table[name][done + start : done + stop].combine_chunks()
                else:
                    wanted = expected[name].values(done + start, done + stop)
                if (row := _first_unequal(whole[name][start:stop], wanted)) is not None:
                    found, right = (
                        str(each)[:80] for each in (whole[name][start + row], wanted[row])
                    )
                    return f"row {done + start + row:,} has {found} in {name!r}, not {right}"
        done += len(whole)
    return None if done == total else f"there are {done:,} rows, not {total:,}"


def _first_unequal(one: pa.Array, other: pa.Array) -> int | None:
    one, other = bare(one), bare(other)
    if one.equals(other):
        return None
    low, high = 0, len(one)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if one[low:middle].equals(other[low:middle]) else (low, middle)
    return low
