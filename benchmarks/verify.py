"""Checks a job's output against the same job done in memory by pyarrow."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import spill
from benchmarks.catalog import Job

_ROWS_PER_COMPARISON = 50_000


def read(path: Path) -> pa.Table:
    if path.suffix == ".spill":
        return spill.scan(path).to_reader().read_all()
    return pa.ipc.open_file(path).read_all() if path.suffix == ".arrow" else pq.read_table(path)


def default_parquet_bytes(path: Path) -> int:
    """The size of the same rows as pyarrow would write them."""
    pq.write_table(read(path), counter := pa.MockOutputStream())
    return counter.size()


class Expected:
    def __init__(self, job: Job, inputs: list[Path]) -> None:
        self._operation = job.operation
        table, *others = (read(path).combine_chunks() for path in inputs)
        if job.operation == "pipeline":
            # Every table's ids are 0..n-1, so the join pairs rows by position.
            count = min(len(table), len(others[0]))
            table, right = table[:count], others[0][:count].drop_columns("id")
            for name, column in zip(right.column_names, right.columns, strict=True):
                table = table.append_column(
                    f"{name}_r" if name in table.column_names else name, column
                )
        if job.operation == "group":
            groups = table.group_by("user").aggregate([([], "count_all"), ("quantity", "sum")])
            table = groups.rename_columns(["user", "n", "total"])
        self._table = table

    def problem_with(self, output: Path) -> str | None:
        actual, expected = read(output), self._table
        if len(actual) != len(expected) or actual.column_names != expected.column_names:
            return "has the wrong shape"
        if self._operation in ("sort", "pipeline"):
            rows = np.argsort(expected["key"].to_numpy(), kind="stable")
        else:  # Any order will do, so find each row's place by its unique first column.
            known, found = expected.column(0).to_numpy(), actual.column(0).to_numpy()
            rows = np.empty(len(found), np.int64)
            rows[np.argsort(found)] = np.argsort(known)
        if self._operation == "shuffle" and not _is_shuffled(rows):
            return "is not shuffled"
        for start in range(0, len(rows), _ROWS_PER_COMPARISON):
            part = slice(start, start + _ROWS_PER_COMPARISON)
            if not _equal(actual[part], expected.take(rows[part])):
                return "has wrong rows"
        return None


def _is_shuffled(rows: np.ndarray) -> bool:
    """Where a row came from must follow neither from its place nor from the row before it."""
    pairs = (rows, np.arange(len(rows))), (rows[1:], rows[:-1])
    return all(abs(np.corrcoef(*pair)[0, 1]) < 0.05 for pair in pairs)


def _equal(actual: pa.Table, expected: pa.Table) -> bool:
    """Peers may widen offsets and integers."""
    return bool(actual.cast(expected.schema).equals(expected))
