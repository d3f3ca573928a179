import json
import random

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from benchmarks import workloads
from support.random_data import random_batch, random_schema
from support.values import assert_same

CARRIED = ["tokens", "events", "features", "sparse"]


@pytest.fixture(scope="module")
def table():
    return pa.Table.from_batches([next(workloads.batches("nested", 0))[:300]])


@pytest.mark.parametrize("seed", range(40))
def test_columns_return_to_their_places(seed):
    rng = random.Random(seed)
    batch = random_batch(rng, random_schema(rng, 5), 10)
    chosen = rng.sample(batch.schema.names, rng.randint(1, 5))
    packed = spill.pack(batch, chosen)
    assert packed.schema.names == [name for name in batch.schema.names if name not in chosen] + [
        "packed"
    ]
    assert packed.schema.field("packed").type == pa.large_binary()
    assert_same(spill.unpack(packed), batch)


def test_tables_and_streams_stay_what_they_are(table):
    assert_same(spill.unpack(spill.pack(table, CARRIED)), table)
    assert_same(spill.unpack(spill.pack(table[:0], CARRIED)), table[:0])
    stream = spill.unpack(spill.pack(table.to_reader(max_chunksize=70), CARRIED))
    assert isinstance(stream, pa.RecordBatchReader)
    assert_same(stream.read_all(), table)


def test_two_packed_columns(table):
    packed = spill.pack(spill.pack(table, ["tokens"], into="a"), ["events"], into="b")
    with pytest.raises(ValueError, match="pass column="):
        spill.unpack(packed)
    assert_same(spill.unpack(spill.unpack(packed, column="b")), table)


def test_through_a_parquet_file(table, tmp_path):
    pq.write_table(spill.pack(table, CARRIED), tmp_path / "packed.parquet")
    assert_same(spill.unpack(pq.read_table(tmp_path / "packed.parquet")), table)


def test_an_ordered_dictionary_keeps_its_order():
    sizes = pa.DictionaryArray.from_arrays([2, 0], ["small", "medium", "large"], ordered=True)
    batch = pa.record_batch({"size": sizes})
    assert spill.unpack(spill.pack(batch, ["size"])).equals(batch)

    later = pa.record_batch(
        {"size": pa.DictionaryArray.from_arrays([0], ["large", "huge"], ordered=True)}
    )
    both = pa.Table.from_batches([batch, later])
    restored = spill.unpack(spill.pack(both, ["size"]))["size"]
    assert restored.chunk(0).dictionary.to_pylist() == ["small", "medium", "large", "huge"]
    with pytest.raises(spill.UnsupportedTypeError, match="mid-stream"):
        spill.pack(both.to_reader(), ["size"]).read_all()


def _in_duckdb(packed, ids):
    query = "SELECT * FROM packed FULL JOIN ids USING (id) ORDER BY id DESC"
    connection = duckdb.connect().register("packed", packed).register("ids", ids)
    return connection.sql(query).to_arrow_table()


def _in_polars(packed, ids):
    joined = pl.DataFrame(packed).join(pl.DataFrame(ids), on="id", how="full", coalesce=True)
    return pa.table(joined.sort("id", descending=True))


@pytest.mark.parametrize("engine", [_in_duckdb, _in_polars])
def test_survives_an_outer_join_and_a_sort_in_another_engine(table, engine):
    result = engine(spill.pack(table, CARRIED), pa.table({"id": [5, 1000]}))
    unpacked = spill.unpack(result, schema=table.select(CARRIED).schema)
    assert unpacked.select(CARRIED)[:1].to_pylist() == [dict.fromkeys(CARRIED)]
    assert_same(unpacked.select(table.column_names)[1:], table.sort_by([("id", "descending")]))


def test_null_rows_make_required_fields_nullable():
    schema = pa.schema([pa.field("x", pa.int8(), nullable=False)])
    unpacked = spill.unpack(pa.table({"packed": [b"\3", None]}), schema=schema)
    assert unpacked.equals(pa.table({"x": pa.array([1, None], pa.int8())}))


def test_mistakes_are_named(table):
    with pytest.raises(ValueError, match="no column 'tokenz'"):
        spill.pack(table, ["tokenz"])
    with pytest.raises(ValueError, match="already a column 'id'"):
        spill.pack(table, CARRIED, into="id")
    with pytest.raises(ValueError, match="pass schema="):
        spill.unpack(pa.table({"packed": [b""]}))


def test_a_newer_version_is_refused(table):
    packed = spill.pack(table, CARRIED)
    description = json.loads(packed.schema.field("packed").metadata[b"spill.packed"]) | {
        "version": 2
    }
    newer = pa.table(
        [packed["packed"]], ["packed"], metadata={"spill.packed:packed": json.dumps(description)}
    )
    with pytest.raises(spill.CorruptDataError, match="version 2"):
        spill.unpack(newer)
