"""Random rows of Parquet files, against the same rows of pyarrow's reading of the whole."""

import datetime
import decimal
import random

import duckdb
import fastparquet
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from fuzz.samples import write_sample
from spill.formats.parquet import thrift
from spill.formats.parquet.encodings import encode_levels
from spill.formats.parquet.page_writer import PageWriter, joined_levels
from spill_kernels.raw import moved
from support.files import write_file
from support.plans import collect, workload
from support.public_files import each_public_file
from support.values import rows_of


def selections(rng, count):
    yield [rng.randrange(count)]
    yield [count - 1]
    for share in 0.03, 0.5:
        yield [row for row in range(count) if rng.random() < share]
    yield range(*sorted(rng.choices(range(count + 1), k=2)))


def read_selected(reader, rows):
    reader.set_read_schema(selection=np.array(rows, np.int64))
    table = pa.Table.from_batches(reader, reader.schema)
    table.validate(full=True)
    return table


def check_selections(rng, path, memory="64MB"):
    """Returns whether no more rows were decoded than were asked for."""
    expected, asked = rows_of(pq.read_table(path)), 0
    with spill.open_reader(path, memory=memory, threads=1) as reader:
        for rows in selections(rng, len(expected)) if expected else ():
            assert rows_of(read_selected(reader, rows)) == [expected[row] for row in rows]
            asked += len(rows)
        return reader.metrics.payload_rows == asked


@pytest.mark.parametrize("first_seed", range(0, 3000, 30))
@pytest.mark.sampled(50)
def test_files_of_every_layout_from_pyarrow_and_from_us(first_seed, tmp_path):
    path, exact = tmp_path / "t.parquet", 0
    for rng in map(random.Random, range(first_seed, first_seed + 30)):
        while True:
            try:
                write_sample(rng, path, is_indexed=rng.random() < 0.5)
                pq.read_table(path).validate(full=True)
                break
            except (pa.ArrowException, OSError, spill.UnsupportedTypeError):
                continue  # Not every type can be stored.
        exact += check_selections(rng, path)
    assert exact > 15


def everyday_table(rng, count):
    def sometimes(make):
        return [None if rng.random() < 0.1 else make() for _ in range(count)]

    start = datetime.datetime(1960, 1, 1)
    return pa.table(
        {
            "id": range(count),
            "small": pa.array(sometimes(lambda: rng.randrange(-128, 128)), pa.int8()),
            "flag": sometimes(lambda: rng.random() < 0.5),
            "score": sometimes(rng.random),
            "word": sometimes(lambda: rng.choice(["a", "é", "", "longer" * 9])),
            "text": sometimes(lambda: rng.randbytes(rng.randrange(20)).hex()),
            "at": sometimes(lambda: start + datetime.timedelta(seconds=rng.random() * 3e9)),
            "price": sometimes(lambda: decimal.Decimal(rng.randrange(-(10**22), 10**22)) / 100),
            "tokens": sometimes(lambda: rng.choices(range(500), k=rng.randrange(9))),
            "point": sometimes(lambda: {"x": rng.random(), "tags": ["t"] * rng.randrange(3)}),
            "vector": [[rng.random() for _ in range(8)] for _ in range(count)],
        }
    )


@pytest.mark.parametrize("codec", ["uncompressed", "snappy", "zstd", "gzip", "lz4", "brotli"])
@pytest.mark.parametrize("writer", ["duckdb 1", "duckdb 2", "polars", "fastparquet", "int96"])
@pytest.mark.sampled(7)
def test_files_from_other_writers(writer, codec, tmp_path, monkeypatch):
    rng, path = random.Random(writer + codec), tmp_path / "t.parquet"
    table = everyday_table(rng, 2500)
    if writer.startswith("duckdb"):
        options = f"COMPRESSION {codec}, PARQUET_VERSION V{writer[-1]}, ROW_GROUP_SIZE 2048"
        duckdb.connect().register("t", table).sql(f"COPY t TO '{path}' ({options})")
    elif writer == "polars":
        pl.from_arrow(table).write_parquet(path, compression=codec, data_page_size=1000)
    else:
        monkeypatch.setattr(fastparquet.writer, "MAX_PAGE_SIZE", 2000)
        monkeypatch.setattr(fastparquet.writer, "DATAPAGE_VERSION", 1 + (writer != "int96"))
        frame = table.select(range(7)).to_pandas()
        frame["at"] = frame["at"].astype("datetime64[ns]")
        codec = {"lz4": "lz4_raw"}.get(codec, codec)
        times = "int96" if writer == "int96" else "int64"
        fastparquet.write(str(path), frame, compression=codec, times=times)
    assert check_selections(rng, path)


def test_an_int96_of_zeros_is_the_epoch(tmp_path):
    path, instants = tmp_path / "t.parquet", pa.array(range(100), pa.timestamp("ns"))
    options = {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"t": instants}), path, use_deprecated_int96_timestamps=True, **options)
    seventh = (7).to_bytes(8, "little") + (2_440_588).to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(seventh, bytes(12)))
    with spill.open_reader(path) as reader:
        assert read_selected(reader, [6, 7])["t"].cast(pa.int64()).to_pylist() == [6, 0]


@each_public_file
@pytest.mark.sampled(3)
def test_public_files(path):
    if path.suffix == ".parquet":
        try:
            expected = collect(spill.scan(path))
        except (spill.InputError, spill.MemoryLimitError):
            pytest.skip("it cannot be read whole either")
        with spill.open_reader(path, memory="256MB") as reader:
            for rows in selections(random.Random(1), len(expected)) if len(expected) else ():
                wanted = pa.concat_tables(
                    [expected[:0], *(expected[r : r + 1] for r in rows[:300])]
                )
                assert rows_of(read_selected(reader, rows[:300])) == rows_of(wanted)


def write_with_rows_across_pages(path, lists, levels_per_page):
    """No current writer does, but the format allows it, and older ones did."""
    schema = pa.schema({"x": pa.list_(pa.int64())})
    pq.write_table(pa.table([lists], schema), path, use_dictionary=False, compression="none")
    levels = [
        (index > 0, 3 if own else 1 - (own is None), item)
        for own in lists
        for index, item in enumerate(own or [None])
    ]
    body = b""
    for start in range(0, len(levels), levels_per_page):
        *kinds, items = zip(*levels[start : start + levels_per_page], strict=True)
        encoded = joined_levels(
            encode_levels(moved(pa.py_buffer(bytes(kind)), len(kind), len(kind)), len(kind), most)
            for kind, most in zip(kinds, (1, 3), strict=True)
        )
        values = pa.py_buffer(np.array([each for each in items if each is not None], np.int64))
        body += b"".join(PageWriter(None).data_page(encoded, len(items), 0, values).buffers)
    data = path.read_bytes()
    footer, _ = thrift.read_struct(data[-8 - int.from_bytes(data[-8:-4], "little") :])
    footer[4][1][0][1][1][0][3].update({6: len(body), 7: len(body)})
    ending = footer.to_bytes()
    path.write_bytes(b"PAR1" + body + ending + len(ending).to_bytes(4, "little") + b"PAR1")


@pytest.mark.parametrize("seed", range(12))
def test_rows_that_span_pages(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "t.parquet"
    lengths = [[4], [None, 0, 1, 3, 40], [300]][seed % 3]
    lists = [
        None if length is None else rng.choices(range(10**6), k=length)
        for length in rng.choices(lengths, k=60)
    ]
    write_with_rows_across_pages(path, lists, rng.choice([3, 8, 100]))
    assert pq.read_table(path)["x"].to_pylist() == lists
    assert collect(spill.scan(path))["x"].to_pylist() == lists
    assert check_selections(rng, path)


@pytest.mark.parametrize("seed", range(8))
def test_vectors_among_which_a_few_differ(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "t.parquet"
    lists = [[rng.random() for _ in range(40)] for _ in range(600)]
    lists[200], lists[201] = lists[200][:39], [*lists[201], 0.5]  # Its page keeps its size.
    lists[333], lists[444][7] = None, None
    pq.write_table(
        pa.table({"x": lists}),
        path,
        compression="none",
        use_dictionary=seed & 1 == 0,
        dictionary_pagesize_limit=100,
        max_rows_per_page=10,
        write_page_index=bool(seed & 2),
        data_page_version="2.0" if seed & 4 else "1.0",
    )
    assert collect(spill.scan(path))["x"].to_pylist() == lists
    assert check_selections(rng, path)


@pytest.mark.parametrize("writer", ["spill", "pyarrow"])
def test_a_scattered_filter_reads_under_a_tenth_of_the_payload(writer, tmp_path):
    table, path = workload("embeddings", 60), tmp_path / "t.parquet"
    spill.scan(table).write(path, sync=False) if writer == "spill" else write_file(path, table)
    with spill.open_reader(path) as reader:
        reader.set_read_schema(predicate="id % 1000 = 777")
        assert pa.Table.from_batches(reader)["embedding"].equals(table[777::1000]["embedding"])
        assert reader.metrics.payload_rows == len(table[777::1000])
        assert reader.metrics.payload_bytes < path.stat().st_size / 10


@pytest.mark.parametrize("writer", ["spill", "pyarrow", "polars"])
@pytest.mark.parametrize(
    "condition",
    ["id BETWEEN 150000 AND 150010", "name = 'n0222222' OR id = 3", "rare IS NOT NULL", "x < 0"],
)
@pytest.mark.sampled(5)
def test_the_column_index_rules_out_pages(condition, writer, tmp_path):
    ids, path = np.arange(300_000), tmp_path / "t.parquet"
    table = pa.table(
        {
            "id": ids,
            "name": np.char.add("n", np.char.zfill(ids.astype(str), 7)),
            "rare": pa.array(ids, mask=ids != 99_999),
            "x": np.where(
                ids == 5, -1, np.where(ids % 7, ids, np.nan) if writer != "polars" else ids
            ),
        }
    )
    if writer == "spill":
        spill.scan(table).write(path, row_group_size=len(table), sync=False)
    elif writer == "pyarrow":
        pq.write_table(table, path, write_page_index=True)
    else:
        pl.from_arrow(table).write_parquet(path, data_page_size=100_000, row_group_size=len(table))
    expected = duckdb.connect().register("t", table).sql(f"SELECT id FROM t WHERE {condition}")
    with spill.open_reader(path) as reader:
        reader.set_read_schema("id", predicate=condition)
        assert rows_of(pa.Table.from_batches(reader)) == rows_of(expected.to_arrow_table())
        assert reader.metrics.skipped_rows > 150_000


def test_a_damaged_page_is_noticed_only_where_it_matters(tmp_path):
    table, path = workload("embeddings", 3), tmp_path / "t.parquet"
    spill.scan(table).write(path, sync=False)
    data = bytearray(path.read_bytes())
    data[data.index(np.array(table["embedding"][500].as_py(), np.float32).tobytes())] ^= 1
    path.write_bytes(data)
    with spill.open_reader(path) as reader:
        assert rows_of(read_selected(reader, [3, 900])) == rows_of(table.take([3, 900]))
        with pytest.raises(spill.InputError, match="fails its checksum"):
            read_selected(reader, [500])
