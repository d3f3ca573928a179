"""Our outputs, read by the tools that describe their columns in metadata."""

import datetime
import json

import datasets
import duckdb
import geopandas
import pandas as pd
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import shapely

import spill
from support.plans import collect

SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(plan, path="out.parquet"):
    plan.write(path, overwrite=True)
    return path


def test_pandas_labels_follow_their_rows_or_go():
    frame = pd.DataFrame({"v": [3, 1, 2]}, pd.RangeIndex(100, 103, name="doc"))
    frame.to_parquet("range.parquet")
    frame.set_axis(pd.Index([7, 9, 4], name="doc")).to_parquet("stored.parquet")
    assert pd.read_parquet(written(spill.scan("range.parquet"))).equals(frame)
    assert list(pd.read_parquet(written(spill.scan("range.parquet").sort("v"))).index) == [0, 1, 2]
    renamed = spill.scan("stored.parquet").sort("v").rename(v="w")
    assert pd.read_parquet(written(renamed))["w"].to_dict() == {9: 1, 4: 2, 7: 3}


def test_pandas_dtypes_stay_with_their_columns():
    pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [0.5, 1.5]}).to_parquet("in.parquet")
    swapped = pd.read_parquet(written(spill.scan("in.parquet").rename(a="b", b="a")))
    assert swapped.dtypes.map(str).to_dict() == {"b": "Int64", "a": "float64"}
    means = spill.scan("in.parquet").group_by("b").aggregate(a=("mean", "b"))
    assert list(pd.read_parquet(written(means))["a"]) == [0.5, 1.5]


def test_a_hugging_face_feature_follows_its_column():
    images = datasets.Dataset.from_dict({"id": [1], "image": [PIL.Image.new("L", (3, 2))]})
    images.to_parquet("in.parquet")
    renamed = spill.scan("in.parquet").rename(image="photo")
    for plan in renamed, spill.scan(pa.table({"id": [1], "n": [2]})).join(renamed, on="id"):
        loaded = datasets.Dataset(pq.read_table(written(plan)))
        assert loaded[0]["photo"].size == (3, 2)


def test_geoparquet_follows_its_columns_and_rows():
    points = [shapely.Point(0, 0), shapely.Point(5, 5)]
    frame = geopandas.GeoDataFrame({"id": [1, 2]}, geometry=points, crs=3857)
    frame.to_parquet("in.parquet", write_covering_bbox=True)
    plan = spill.scan("in.parquet").rename(geometry="place", bbox="box")
    found = geopandas.read_parquet(written(plan.filter(pc.field("id") > 1)), bbox=(4, 4, 6, 6))
    assert (list(found["place"]), found.crs) == (points[1:], frame.crs)
    assert (
        "bbox"
        not in json.loads(pq.read_metadata("out.parquet").metadata[b"geo"])["columns"]["place"]
    )
    assert b"geo" not in pq.read_metadata(written(plan.select("id"))).metadata


def test_sparks_schema_lists_the_columns_that_were_written(tmp_path):
    own = {"name": "id", "type": "long", "nullable": True, "metadata": {"comment": "kept"}}
    table = pa.table(
        {"id": [1]}, metadata={SPARK_KEY: json.dumps({"type": "struct", "fields": [own]})}
    )
    (tmp_path / "in/day=x").mkdir(parents=True)
    pq.write_table(table, "in/day=x/0.parquet")
    plan = spill.scan("in").rename(id="key").join(pa.table({"key": [1], "v": [[0.5]]}), on="key")
    key, day, v = json.loads(pq.read_metadata(written(plan)).metadata[SPARK_KEY])["fields"]
    assert (key, day["type"], v["type"]["elementType"]) == (
        own | {"name": "key"},
        "string",
        "double",
    )


def test_footer_keys_are_kept_and_field_ids_are_unique():
    for name in "ab":
        fields = [
            pa.field(n, pa.int64(), metadata={"PARQUET:field_id": str(i)})
            for i, n in enumerate(["k", name], 1)
        ]
        with pq.ParquetWriter(f"{name}.parquet", pa.schema(fields, {"inner": "1"})) as writer:
            writer.write_table(pa.table([[1], [2]], writer.schema))
            writer.add_key_value_metadata({f"late {name}": "2"})
    schema = pq.read_schema(written(spill.scan("a.parquet").join(spill.scan("b.parquet"), on="k")))
    assert schema.metadata.keys() == {b"inner", b"late a", b"late b"}
    assert [field.metadata[b"PARQUET:field_id"] for field in schema] == [b"1", b"2", b"3"]


@pytest.mark.parametrize("by_spark", [True, False])
def test_int96_beyond_the_range_of_nanoseconds(by_spark):
    instants = [datetime.datetime(9999, 12, 31), None, datetime.datetime(1, 1, 1, 0, 0, 0, 7)]
    table = pa.table({"t": instants, "inside": [[{"t": each}] for each in instants]})
    with pq.ParquetWriter(
        "in.parquet", table.schema, use_deprecated_int96_timestamps=True, store_schema=False
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"org.apache.spark.version": "4"} if by_spark else {})
    assert pq.read_table(written(spill.scan("in.parquet"))).equals(table)


def test_int96_keeps_its_nanoseconds_or_is_refused():
    columns = {"near": pa.array([1], pa.timestamp("ns")), "far": [datetime.datetime(9999, 1, 1)]}
    pq.write_table(
        pa.table(columns).select([0]), "near.parquet", use_deprecated_int96_timestamps=True
    )
    pq.write_table(pa.table(columns), "both.parquet", use_deprecated_int96_timestamps=True)
    assert collect(spill.scan("near.parquet"))["near"].chunk(0).equals(columns["near"])
    with pytest.raises(spill.InputError, match=r"both.parquet.*no Arrow type holds them all"):
        spill.scan("both.parquet")


@pytest.mark.parametrize(
    "value",
    ["to_days(n::int)", "[{'i': to_months(n::int)}]", "{'a': n}::variant", "'12:00:00+00'::timetz"],
)
def test_logical_types_that_arrow_lacks(value):
    duckdb.sql(f"COPY (SELECT n, {value} AS x FROM range(300) t(n)) TO 'in.parquet'")
    between = written(spill.scan("in.parquet").sort(("n", "descending")).rename(x="y"), "t.spill")
    written(spill.scan(between).sort("n"))
    query = "SELECT typeof({0}), {0}::varchar FROM '{1}.parquet'".format
    assert duckdb.sql(query("y", "out")).fetchall() == duckdb.sql(query("x", "in")).fetchall()
