"""Inputs that break buffers sized by rows, limits that cover only a pool, and 32-bit offsets."""

import importlib
import json
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from spill_stress.suites.bench import Bench, by_key, check, hard_case
from spill_stress.tables import read_output


def _one_row_group(bench: Bench) -> pa.Table:
    return bench.table(350_000, emb=bench.embeddings(350_000))


@hard_case
def one_row_group(bench: Bench) -> None:
    """A gigabyte of embeddings in one row group."""
    bench.sorts(table := _one_row_group(bench), bench.save(table, row_group_size=len(table)))


@hard_case
def left_in_the_file(bench: Bench) -> None:
    """The same in pages that are not compressed, into row groups larger than the limit."""
    table = _one_row_group(bench)
    bench.sorts(table, source := bench.save(table, data_page_version="2.0"))
    check(not bench.stats["spilled_bytes"], "nothing is spilled")
    output = bench.spill(f"sort {source} --by key --row-group-size 300000", "out.parquet")
    bench.expect(output, by_key(table))
    check(pq.read_metadata(output).row_group(0).num_rows == 300_000, "groups have their size")


@hard_case
def orc_stripes(bench: Bench) -> None:
    """The same in ORC's usual stripes of 64 MiB, and back to ORC."""
    orc, table = importlib.import_module("pyarrow.orc"), _one_row_group(bench)
    orc.write_table(table, path := bench.folder / "in.orc", compression="snappy")
    output = bench.spill(f"sort {path} --by key", "out.orc")
    check(orc.read_table(output).equals(by_key(table)), "the rows are right")


@hard_case
def duckdb_pages(bench: Bench) -> None:
    """The same as DuckDB writes it, in pages of 100 MB."""
    duckdb = importlib.import_module("duckdb")
    table, path = _one_row_group(bench), bench.folder / "in.parquet"
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.from_arrow(table).write_parquet(str(path), row_group_size=len(table))
    bench.sorts(table, str(path))


@hard_case
def polars_pages(bench: Bench) -> None:
    """The same as Polars writes it."""
    polars = importlib.import_module("polars")
    table, path = _one_row_group(bench), bench.folder / "in.parquet"
    polars.from_arrow(table).write_parquet(path, row_group_size=len(table))
    bench.sorts(table, str(path))


@hard_case
def megabyte_rows(bench: Bench) -> None:
    """A thousand lists of a million bytes."""
    items = bench.rng.integers(0, 256, 1000 << 20, np.uint8)
    table = bench.table(1000, image=pa.ListArray.from_arrays(np.arange(1001) << 20, items))
    bench.sorts(table, bench.save(table), output="out.parquet")
    check(bench.stats["spilled_bytes"] < 1.2 * table.nbytes, "spill is near the input's size")


@hard_case
def many_columns(bench: Bench) -> None:
    """200 float64 columns of half a million rows, in one row group."""
    table = bench.table(500_000, **{f"x{i}": bench.rng.random(500_000) for i in range(200)})
    timeline = bench.folder / "timeline.json"
    output = bench.spill(f"sort {bench.save(table)} --by key --timeline {timeline}", "out.parquet")
    bench.expect(output, by_key(table))
    peak_bytes = max(each["disk_bytes"] for each in json.loads(timeline.read_text())["samples"])
    check(peak_bytes < 1.2 * table.nbytes, f"{peak_bytes:,} on disk is near the input's size")


@hard_case
def width_jump(bench: Bench) -> None:
    """A million short strings, then 300 of 2 MiB in one page."""
    long = [bench.rng.bytes(1 << 20).hex() for _ in range(300)]
    text = pa.array([f"{number:010}" for number in range(10**6)] + long)
    bench.sorts(table := bench.table(len(text), text=text), bench.save(table))


@hard_case
def tiny_file(bench: Bench) -> None:
    """Sixty kilobytes that decode to a gigabyte."""
    bench.sorts(table := bench.table(1000, text=["x" * 10**6] * 1000), bench.save(table))


@hard_case
def cold_and_warm_cache(bench: Bench) -> None:
    """15 million narrow rows, first with no compiled kernels."""
    table = bench.table(15 * 10**6, **{f"x{i}": bench.rng.random(15 * 10**6) for i in range(10)})
    source = bench.save(table)
    for _ in ("cold", "warm"):
        bench.sorts(table, source, environment={"SPILL_CACHE_DIR": str(bench.folder / "cache")})


@hard_case
def long_strings(bench: Bench) -> None:
    """2.4 GiB of strings, sorted under 512 MB and under 8 GB."""
    rows, width = 630_000, 4096
    letters = bench.rng.integers(97, 123, rows * width, np.uint8)
    buffers = [None, pa.py_buffer(np.arange(rows + 1) * width), pa.py_buffer(letters)]
    table = bench.table(rows, text=pa.Array.from_buffers(pa.large_string(), rows, buffers))
    parts = (table["text"].chunk(0)[start : start + 10_000] for start in range(0, rows, 10_000))
    narrow = pa.chunked_array([pa.concat_arrays([part]).cast(pa.string()) for part in parts])
    source = bench.save(table.set_column(2, "text", narrow), "in.arrows")
    del narrow
    order = np.argsort(letters.view(f"S{width}").astype("S32"), kind="stable")
    for limit_bytes in (512 * 10**6, 8 * 10**9):
        output = bench.spill(f"sort {source} --by text", "out.parquet", limit_bytes)
        check(next(read_output(output))["text"].type == pa.string(), "the type is still string")
        bench.expect(output, table.take(order))


@hard_case
def long_lines(bench: Bench) -> None:
    """CSV with lines of 8 MB under 256 MB, and JSON Lines with lines of 12 MB under 512 MB."""
    table = bench.table(4, text=pa.array(["😀" + "x" * 8_000_000] * 4))
    pyarrow.csv.write_csv(table, source := bench.folder / "in.csv")
    bench.sorts(table, shlex.quote(str(source)), limit_bytes=256 * 10**6)
    table = table.append_column("items", pa.array([[{"n": n} for n in range(300_000)]] * 4))
    lines = (json.dumps(row) for row in table.to_pylist())
    (source := bench.folder / "in.jsonl").write_text("\n".join(lines))
    bench.sorts(table, shlex.quote(str(source)))
