"""Folders as other tools leave them."""

import datetime
import os

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import spill
from support.files import each_format, write_file
from support.plans import collect


def ids(*values):
    return pa.table({"id": pa.array(values, pa.int64())})


def read_ids(source):
    return collect(spill.scan(source))["id"].to_pylist()


def test_folders_and_patterns_hold_only_data(tmp_path):
    for number, name in enumerate(["a/part-2.parquet", "a/part-10.spill", "b/c.arrows", "d.arrow"]):
        write_file(tmp_path / name, ids(number))
    (tmp_path / "d.arrow").rename(tmp_path / "d.PARQUET")
    write_file(tmp_path / "e.parquet", ids(4)).rename(tmp_path / "e")
    for name in ("_temporary/0/x.parquet", ".cache/x.parquet", "a/.hidden.parquet"):
        write_file(tmp_path / name, ids(99))
    for name in ("_SUCCESS", "a/part-2.parquet.crc", "README.md", "LICENSE", "_metadata"):
        (tmp_path / name).write_text("not data")
    (tmp_path / "a/part-3.parquet").touch()
    assert read_ids(tmp_path) == read_ids(f"{tmp_path}/*") == [0, 1, 2, 3, 4]
    assert read_ids(f"{tmp_path}/**/*") == [0, 1, 2, 3, 4]
    assert read_ids(f"{tmp_path}/**/*.parquet") == [0]
    assert read_ids([tmp_path / "e", tmp_path / "a", tmp_path / "e"]) == [4, 0, 1, 4]
    assert read_ids(f"{tmp_path}/_temporary") == read_ids(f"{tmp_path}/a/.hid*") == [99]


@each_format
def test_files_without_rows_have_no_say(suffix, tmp_path):
    write_file(tmp_path / f"0{suffix}", pa.table({"other": pa.array([], pa.string())}))
    assert collect(spill.scan(tmp_path)).column_names == ["other"]
    write_file(tmp_path / f"1{suffix}", ids(1))
    write_file(tmp_path / f"2{suffix}", ids())
    assert collect(spill.scan(tmp_path)).equals(ids(1))


@pytest.mark.parametrize("writer", ["pyarrow", "duckdb"])
def test_hive_partitions_are_columns(writer, tmp_path):
    table = pa.table(
        {
            "id": np.arange(60),
            "year": [2025, None, -3] * 20,
            "day": [datetime.date(2026, 1, 1 + i % 2) for i in range(60)],
            "_name": ["a/b=c é", "007", "1", "x", "y"] * 12,
        }
    )
    if writer == "pyarrow":
        pq.write_to_dataset(table, folder := tmp_path / "t", ["year", "day", "_name"])
    else:
        keys, folder = "(year, day, _name)", tmp_path / "t"
        duckdb.sql(f"COPY (FROM \"table\") TO '{folder}' (FORMAT parquet, PARTITION_BY {keys})")
    assert collect(spill.scan(folder).sort("id")).equals(table)
    assert spill.scan(folder / "year=2025").schema.names == ["id", "day", "_name"]
    assert spill.scan(sorted(folder.glob("year=2025/*"))).schema.names == ["id", "day", "_name"]
    assert collect(spill.scan(folder).group_by("year").aggregate(n="count"))["n"][0].as_py() == 20
    with spill.open_reader(f"{folder}/*/*/*/*.parquet") as reader:
        reader.set_read_schema(["id"], predicate=pc.field("year") == 2025)
        assert sorted(pa.Table.from_batches(reader)["id"].to_pylist()) == list(range(0, 60, 3))
    assert reader.metrics.skipped_rows == 40


def test_a_files_own_column_beats_its_folder_and_a_missing_key_is_named(tmp_path):
    write_file(tmp_path / "id=7/k=1/a.parquet", ids(1))
    assert collect(spill.scan(tmp_path)).to_pylist() == [{"id": 1, "k": 1}]
    write_file(tmp_path / "stray.parquet", ids(2))
    with pytest.raises(spill.InputError, match=r"stray.parquet' lacks the partition column 'k'"):
        collect(spill.scan(tmp_path))
    assert collect(spill.scan(tmp_path, union_by_name=True))["k"].to_pylist() == [1, None]


@each_format
@pytest.mark.parametrize("order", [1, -1])
def test_shards_that_differ_harmlessly(suffix, order, tmp_path):
    vector, point = pa.list_(pa.float32(), 2), pa.struct({"x": pa.string()})
    strict = pa.schema(
        [("id", pa.int64(), False), ("s", pa.string()), ("v", vector), ("l", pa.list_(point))]
    )
    shards = [
        pa.table({"id": [0], "s": ["a"], "v": [[1, 2]], "l": [[{"x": "p"}]]}, strict),
        pa.table(
            {"l": [[{"x": None}]], "v": [None], "s": pa.array(["b"], "large_string"), "id": [1]}
        ),
        pa.table(
            {
                "s": pa.array(["c"], pa.string_view()),
                "id": [None],
                "l": pa.array([[None]], pa.large_list(pa.null())),
                "v": pa.array([[3, 4]], vector),
            }
        ),
        pa.table({"s": pa.array(["d"]).dictionary_encode(), "id": [3], "l": [None], "v": [None]}),
    ][::order]
    paths = [write_file(tmp_path / f"{i}{suffix}", shard) for i, shard in enumerate(shards)]
    result = collect(plan := spill.scan(paths))
    assert result.to_pylist() == [row for shard in shards for row in shard.to_pylist()]
    assert result.column_names == shards[0].column_names
    types = {"id": pa.int64(), "s": pa.large_string(), "v": vector, "l": pa.large_list(point)}
    assert {field.name: field.type for field in result.schema if field.nullable} == types
    assert collect(plan.filter(pc.field("s") > "a").sort("s"))["id"].to_pylist() == [1, None, 3]


def test_a_column_of_nulls_that_becomes_vectors_comes_in_bounded_batches(tmp_path, manager):
    write_file(tmp_path / "0.parquet", pa.table({"v": pa.nulls(20_000)}))
    write_file(tmp_path / "1.parquet", pa.table({"v": pa.nulls(1, pa.list_(pa.int8(), 3000))}))
    sizes = [batch.nbytes for batch in spill.scan(tmp_path).to_reader(memory=manager("20MB"))]
    assert max(sizes) < 500_000 < 60e6 <= sum(sizes)


def test_formats_mix_and_an_ordered_dictionary_keeps_its_order(tmp_path):
    for name, index, bits in [
        ("0.spill", 1, "int8"),
        ("1.arrow", 0, "int16"),
        ("2.spill", 2, "int8"),
    ]:
        sizes = pa.DictionaryArray.from_arrays(pa.array([index], bits), list("SML"), ordered=True)
        write_file(tmp_path / name, pa.table({"size": sizes, "tags": [[index]]}))
    result = collect(spill.scan(tmp_path))
    assert result.to_pydict() == {"size": list("MSL"), "tags": [[1], [0], [2]]}
    assert result["size"].chunk(0).dictionary.to_pylist() == list("SML")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"id": ["x"], "v": [[1]]}, r"column 'id' is string in '.*1.parquet', but int64"),
        ({"id": [1], "v": [[0.5]]}, r"column 'v' is list<.*double> in '.*1.parquet'"),
        ({"id": [1]}, r"1.parquet' lacks the column 'v', which '.*0.parquet' has"),
        (
            {"id": [1], "v": [[1]], "w": [1]},
            r"0.parquet' lacks the column 'w', which '.*1.parquet' has",
        ),
    ],
)
def test_other_differences_name_the_file_and_the_column(other, message, tmp_path):
    write_file(tmp_path / "0.parquet", pa.table({"id": [1], "v": [[1]]}))
    write_file(tmp_path / "1.parquet", pa.table(other))
    with pytest.raises(spill.InputError, match=message):
        collect(spill.scan(tmp_path))


def test_an_output_may_not_become_an_input(tmp_path):
    write_file(tmp_path / "in/a.parquet", ids(1))
    (tmp_path / "link").symlink_to(tmp_path / "in")
    for source, output in [
        ("in", "in/out.parquet"),
        ("link", "in/shards/"),
        ("in/*.parquet", "link/out.parquet"),
        ("**/*.parquet", "shards/"),
    ]:
        with pytest.raises(spill.OutputError, match=f"{output[-5:-1]}.* is inside the input"):
            spill.scan(f"{tmp_path}/{source}").write(f"{tmp_path}/{output}")
    assert os.listdir(tmp_path / "in") == ["a.parquet"]
    spill.scan(f"{tmp_path}/in/*.parquet").write(tmp_path / "in/out.spill")
    spill.scan(tmp_path / "in/a.parquet").write(tmp_path / "in/b.parquet")


@pytest.mark.parametrize(
    ("name", "text"), [("a.CSV", "id\n1\n"), ("a", "id,x\n1,2\n"), ("a.txt", '{"id": 1}\n')]
)
def test_text_is_known_by_its_name_or_its_content(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert collect(spill.scan(tmp_path / name))["id"].to_pylist() == [1]


def test_what_cannot_be_read_rightly_is_refused(tmp_path):
    path = write_file(tmp_path / "t/a.parquet", ids(1))
    plan = spill.scan(path)
    write_file(path, ids(1, 2))
    with pytest.raises(spill.InputError, match="has changed since it was scanned"):
        collect(plan)
    (tmp_path / "t/loop").symlink_to(tmp_path / "t")
    with pytest.raises(spill.InputError, match="leads to a folder that holds it"):
        spill.scan(tmp_path)
    (tmp_path / "t/_delta_log").mkdir()
    with pytest.raises(spill.InputError, match="Delta Lake"):
        spill.scan(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(spill.InputError, match="not a regular file"):
        spill.scan(tmp_path / "pipe")


@pytest.mark.heavy
def test_hugging_face_folders_in_and_streams_out(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    import datasets

    features = datasets.Features(
        id=datasets.Value("int64"),
        label=datasets.ClassLabel(names=["no", "yes"]),
        image=datasets.Array2D((2, 2), "uint8"),
    )
    columns = {
        "id": range(30),
        "label": [0, 1] * 15,
        "image": [[[1, 2], [3, i]] for i in range(30)],
    }
    made = datasets.Dataset.from_dict(columns, features)
    datasets.DatasetDict(train=made, test=made).save_to_disk(
        tmp_path / "all", num_shards={"train": 12, "test": 1}
    )
    datasets.load_from_disk(train := tmp_path / "all/train").map(lambda row: {"id": -1})
    assert list(train.glob("cache-*.arrow"))

    spill.scan(train).sort(("id", "descending")).write(
        tmp_path / "out.arrow", format="arrow-stream"
    )
    loaded = datasets.Dataset.from_file(str(tmp_path / "out.arrow"))
    assert (loaded.features, loaded.to_list()) == (features, made.to_list()[::-1])
    with pytest.raises(spill.InputError, match="has the splits test, train"):
        spill.scan(tmp_path / "all")
