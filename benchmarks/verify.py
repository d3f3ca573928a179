"""Checks a job's output against the same job done in memory by pyarrow."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import spill
from benchmarks.catalog import Job

_ROWS_PER_COMPARISON = 50_000


def read(path: Path) -> pa.Table:
    if path.suffix == ".spill":
        return spill.scan(path).to_reader().read_all()
    table = pa.ipc.open_file(path).read_all() if path.suffix == ".arrow" else pq.read_table(path)
    views = (field for field in table.schema if pa.types.is_string_view(field.type))
    for field in views:  # Arrow cannot `take` them.
        place = table.schema.get_field_index(field.name)
        table = table.set_column(place, field.name, table[place].cast(pa.string()))
    return table


def default_parquet_bytes(path: Path, compression: str) -> int:
    """The size of the same rows as pyarrow would write them."""
    pq.write_table(read(path), counter := pa.MockOutputStream(), compression=compression)
    return counter.size()


class Expected:
    def __init__(self, job: Job, inputs: list[Path]) -> None:
        self._operation, self._sort_keys = job.operation, job.sort_keys
        table, *others = (read(path).combine_chunks() for path in inputs)
        if job.operation == "pipeline":
            # Every table's ids are 0..n-1, so the join pairs rows by position.
            count = min(len(table), len(others[0]))
            table, right = table[:count], others[0][:count].drop_columns("id")
            for name, column in zip(right.column_names, right.columns, strict=True):
                table = table.append_column(
                    f"{name}_r" if name in table.column_names else name, column
                )
        if job.operation == "join":
            orders = others[0]
            rows = pc.index_in(table["l_orderkey"], orders["o_orderkey"])
            for name in orders.column_names[1:]:
                table = table.append_column(name, orders[name].take(rows))
        if job.operation == "group":
            groups = table.group_by("user").aggregate([([], "count_all"), ("quantity", "sum")])
            table = groups.rename_columns(["user", "n", "total"])
        self._table = table

    def problem_with(self, output: Path, keeps_nulls: bool = True) -> str | None:
        """An engine that has no null lists is held only to its other columns."""
        actual, expected = read(output), self._table
        if len(actual) != len(expected) or actual.column_names != expected.column_names:
            return "has the wrong shape"
        if self._operation in ("sort", "pipeline") and not _is_sorted(
            actual.select(self._sort_keys)
        ):
            return "is out of order"
        if not keeps_nulls:
            flat = [field.name for field in expected.schema if not field.type.num_fields]
            actual, expected = actual.select(flat), expected.select(flat)
        known, found = _identities(expected), _identities(actual)
        rows = np.empty(len(found), np.int64)
        rows[np.argsort(found)] = np.argsort(known)
        if self._operation == "shuffle" and not _is_shuffled(rows):
            return "is not shuffled"
        for start in range(0, len(rows), _ROWS_PER_COMPARISON):
            part = slice(start, start + _ROWS_PER_COMPARISON)
            if not _equal(actual[part], expected.take(rows[part])):
                return "has wrong rows"
        return None


def _identities(table: pa.Table) -> np.ndarray:
    first = table.column(0).to_numpy()
    return (
        8 * first + table["l_linenumber"].to_numpy()
        if "l_linenumber" in table.schema.names
        else first
    )


def _is_sorted(keys: pa.Table) -> bool:
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])
    return bool((np.diff(order.to_numpy().astype(np.int64)) == 1).all())


def _is_shuffled(rows: np.ndarray) -> bool:
    """Where a row came from must follow neither from its place nor from the row before it."""
    pairs = (rows, np.arange(len(rows))), (rows[1:], rows[:-1])
    return all(abs(np.corrcoef(*pair)[0, 1]) < 0.05 for pair in pairs)


def _equal(actual: pa.Table, expected: pa.Table) -> bool:
    """Peers may widen offsets and integers."""
    return bool(actual.cast(expected.schema).equals(expected))
