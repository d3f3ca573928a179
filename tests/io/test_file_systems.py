"""Inputs and outputs on an S3 server of our own, through pyarrow and through fsspec."""

import itertools
import pickle
import subprocess
import sys

import boto3
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import s3fs
from pyarrow import fs, orc

import spill
from spill.io import files, stores
from support.files import PAGES, write_file
from support.plans import collect, workload
from support.s3 import Server, is_copy

TABLE = workload("nested", 6)
BUCKETS = (f"bucket-{number}" for number in itertools.count())
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def server():
    with Server().running() as server:
        yield server


@pytest.fixture
def endpoint(server):
    return server.endpoint


@pytest.fixture
def client(endpoint):
    """For keys that a file system would not write."""
    return boto3.client("s3", endpoint_url=f"http://{endpoint}")


@pytest.fixture
def s3(endpoint):
    return fs.S3FileSystem(
        endpoint_override=endpoint, scheme="http", region="us-east-1", allow_bucket_creation=True
    )


@pytest.fixture(params=["pyarrow", "fsspec"])
def store(request, s3, endpoint):
    return (
        s3
        if request.param == "pyarrow"
        else s3fs.S3FileSystem(client_kwargs={"endpoint_url": f"http://{endpoint}"})
    )


@pytest.fixture
def bucket(s3):
    s3.create_dir(name := next(BUCKETS))
    return name


def upload(s3, path, key):
    with s3.open_output_stream(key) as stream:
        stream.write(path.read_bytes())
    return key


def keys_in(s3, bucket):
    found = s3.get_file_info(fs.FileSelector(bucket, recursive=True))
    return sorted(info.path.partition("/")[2] for info in found if info.is_file)


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".arrows", ".spill"])
@pytest.mark.sampled(3)
def test_in_and_out(suffix, store, s3, bucket, tmp_path):
    key = upload(s3, write_file(tmp_path / f"t{suffix}", TABLE, 1500), f"{bucket}/in{suffix}")
    plan = spill.scan(f"s3://{key}", filesystem=store).filter(some := pc.field("score") < 0.9)
    stats = pickle.loads(pickle.dumps(plan.sort("key"))).write(
        output := f"{bucket}/out{suffix}", filesystem=store, memory="200MB"
    )
    assert (stats.files, stats.output_bytes) == ((output,), s3.get_file_info(output).size)
    assert keys_in(s3, bucket) == [f"in{suffix}", f"out{suffix}"]
    found = collect(spill.scan(output, filesystem=store))
    assert found.equals(TABLE.filter(some).sort_by("key"))


def test_folders_globs_partitions_and_overwriting(store, s3, bucket):
    table = pa.table({"id": range(30), "day": [1, 2, 10] * 10})
    pq.write_to_dataset(table, f"{bucket}/in", ["day"], filesystem=s3)
    s3.open_output_stream(f"{bucket}/in/_SUCCESS").close()
    plan = spill.scan(f"{bucket}/in", filesystem=store).sort("id")
    assert collect(plan).equals(table)
    assert len(collect(spill.scan(f"{bucket}/in/day=1*/*.parquet", filesystem=store))) == 20

    options = {"filesystem": store, "partition_by": "id"}
    plan.write(output := f"{bucket}/out", partitions=3, **options)
    with pytest.raises(spill.OutputExistsError):
        plan.write(output, partitions=2, **options)
    plan.write(output, partitions=2, overwrite=True, **options)
    assert keys_in(s3, bucket)[4:] == ["out/part-00000.parquet", "out/part-00001.parquet"]
    assert pq.read_table(output, filesystem=s3).sort_by("id").equals(table)
    with pytest.raises(spill.OutputError, match="inside the input"):
        plan.write(f"{bucket}/in/more.parquet", filesystem=store)
    with pytest.raises(spill.InputNotFoundError, match="nowhere"):
        spill.scan(f"{bucket}/nowhere/*.parquet", filesystem=store)


@pytest.mark.parametrize("output", ["out.parquet", "out/"])
def test_a_failure_leaves_nothing(output, store, s3, bucket):
    def fail(progress):
        if progress.phase == "write" and progress.rows > len(TABLE) / 2:
            raise KeyError

    with pytest.raises(KeyError):
        spill.scan(TABLE).write(
            f"{bucket}/{output}", filesystem=store, memory="120MB", progress=fail
        )
    assert keys_in(s3, bucket) == []


def parquet_bytes(**columns):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("recovers", [True, False])
@pytest.mark.parametrize("output", ["out.parquet", "out/"])
def test_a_final_move_that_fails_leaves_the_old_output(output, recovers, store, s3, bucket, server):
    options = {"filesystem": store, "overwrite": True}
    options |= {"partition_by": "id", "partitions": 2} if output == "out/" else {}
    spill.scan(TABLE[:9]).write(f"{bucket}/{output}", **options)
    keys, refused = keys_in(s3, bucket), []

    def is_last_move(request):
        if is_copy(request) and request.path.endswith(keys[-1]) and ".spill-" not in request.path:
            refused.append(request)
            return len(refused) == 1 or not recovers
        return False

    with server.refusing(is_last_move), pytest.raises(spill.OutputError):
        spill.scan(TABLE[:50]).write(f"{bucket}/{output}", **options)
    assert keys_in(s3, bucket) == keys
    assert len(pq.read_table(f"{bucket}/{output}".rstrip("/"), filesystem=s3)) == 9


def test_an_object_replaced_by_one_of_the_same_size(store, client, bucket):
    client.put_object(Bucket=bucket, Key="t.parquet", Body=parquet_bytes(id=[1, 2]))
    plan = spill.scan(f"{bucket}/t.parquet", filesystem=store).filter(pc.field("id") > 0)
    client.put_object(Bucket=bucket, Key="t.parquet", Body=parquet_bytes(id=[3, 4]))
    with pytest.raises(spill.InputError, match=r"t\.parquet.*changed"):
        collect(plan)


@pytest.mark.parametrize("keys", [["in/a", "in//b"], ["in/a", "in/x//b"], ["in", "in/x", "in/x/a"]])
def test_odd_keys_are_read(keys, store, client, bucket):
    files = [key for key in keys if not any(other.startswith(f"{key}/") for other in keys)]
    for key in keys:
        body = parquet_bytes(key=[key]) if key in files else b""
        client.put_object(Bucket=bucket, Key=key, Body=body)
    found = collect(spill.scan(f"{bucket}/in", filesystem=store))
    assert sorted(found["key"].to_pylist()) == sorted(files)


@pytest.mark.parametrize("output", ["", "a[1].parquet", "a[1]/", "no/such/parent/t.parquet"])
def test_odd_outputs_are_written(output, store, s3, bucket):
    for rows in (9, 5):
        stats = spill.scan(TABLE[:rows]).write(
            f"{bucket}/{output}", filesystem=store, overwrite=True
        )
    assert [f"{bucket}/{key}" for key in keys_in(s3, bucket)] == list(stats.files)
    assert pq.ParquetFile(stats.files[0], filesystem=s3).read().equals(TABLE[:5])


def test_credentials_for_just_the_outputs_prefix(store, s3, bucket, server):
    def is_elsewhere(request):
        key = request.path.removeprefix(f"/{bucket}").lstrip("/") or request.args.get("prefix", "")
        return not key.startswith("out/")

    with server.refusing(is_elsewhere):
        for rows in (9, 5):
            spill.scan(TABLE[:rows]).write(f"{bucket}/out/", filesystem=store, overwrite=True)
    assert pq.read_table(f"{bucket}/out", filesystem=s3).equals(TABLE[:5])


def test_what_cannot_be_published_is_refused_before_the_work(store, s3, bucket, server):
    seen = []
    with server.refusing(is_copy), pytest.raises(spill.OutputError):
        spill.scan(TABLE).write(f"{bucket}/t.parquet", filesystem=store, progress=seen.append)
    assert (seen, keys_in(s3, bucket)) == ([], [])


def test_the_limits_of_s3(s3, bucket, server, monkeypatch, tmp_path):
    """Scaled down: what one request can copy, and how many parts an upload can have."""
    monkeypatch.setattr(stores, "MAX_S3_COPY_BYTES", 1000)
    with server.refusing(lambda request: is_copy(request) and request.path.endswith("/t.arrow")):
        spill.scan(TABLE).write(f"{bucket}/t.arrow", filesystem=s3)
    assert collect(spill.scan(f"{bucket}/t.arrow", filesystem=s3)).equals(TABLE)

    monkeypatch.setattr(stores, "_MAX_PARTS", 1)
    large = pa.concat_tables([TABLE] * 9)
    for source in (large, write_file(tmp_path / "large.arrow", large)):
        seen = []
        with pytest.raises(spill.OutputError, match="max_file_size"):
            spill.scan(source).write(f"{bucket}/large.arrow", filesystem=s3, progress=seen.append)
        assert keys_in(s3, bucket) == ["t.arrow"]
    assert not seen  # The size of files is known before the work.


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".spill"])
def test_only_what_is_needed_is_fetched(suffix, s3, bucket, tmp_path, monkeypatch):
    table = workload("embeddings", 24)
    key = upload(s3, write_file(tmp_path / f"t{suffix}", table, 400), f"{bucket}/t{suffix}")
    fetched, read = [], files._RemoteFile._read_some
    monkeypatch.setattr(
        files._RemoteFile, "_read_some", lambda f, at, n: fetched.append(n) or read(f, at, n)
    )
    with spill.open_reader(key, filesystem=s3) as reader:
        reader.set_read_schema(selection=[5000, 5001])
        assert pa.Table.from_batches(reader).equals(table[5000:5002])
    assert sum(fetched) < table.nbytes / 3


@pytest.mark.parametrize("writer", ["spill", "pyarrow", "orc"])
def test_only_the_wanted_pages_are_fetched_and_neighbours_together(
    writer, s3, bucket, tmp_path, monkeypatch
):
    table, path = workload("embeddings", 24), tmp_path / "t"
    if writer == "spill":
        spill.scan(table).write(path, format="parquet", row_group_size=len(table), sync=False)
    elif writer == "orc":
        orc.write_table(table, path, stripe_size=1, batch_size=200)
    else:
        pq.write_table(table, path, data_page_size=200_000, write_batch_size=64, **PAGES)
    key, fetched, read = upload(s3, path, f"{bucket}/t"), [], files._RemoteFile._read_some
    monkeypatch.setattr(
        files._RemoteFile, "_read_some", lambda f, at, n: fetched.append(n) or read(f, at, n)
    )
    with spill.open_reader(key, filesystem=s3) as reader:
        reader.set_read_schema(["embedding"], selection=(rows := [3000, *range(5000, 5400), 7000]))
        found = pa.Table.from_batches(reader)["embedding"]
    assert found.to_pylist() == table["embedding"].take(rows).to_pylist()
    assert sum(fetched) < table.nbytes / (3 if writer == "pyarrow" else 5)
    assert writer != "spill" or (len(fetched) < 12 and max(fetched) > 1_000_000)


def test_the_command_takes_uris(s3, bucket, endpoint, tmp_path):
    upload(s3, write_file(tmp_path / "t.parquet", TABLE[:100]), f"{bucket}/in/t.parquet")
    query = f"?endpoint_override={endpoint}&scheme=http&region=us-east-1"
    arguments = f"s3://{bucket}/in{query}", "-o", f"s3://{bucket}/out/{query}", "--by", "key"
    subprocess.run([sys.executable, "-m", "spill", "sort", *arguments], check=True)
    assert pq.read_table(f"{bucket}/out/part-00000.parquet", filesystem=s3).equals(
        TABLE[:100].sort_by("key")
    )


def test_other_kinds_of_path(tmp_path):
    spill.scan(TABLE[:9]).write("memory://folder/t.spill")
    assert collect(spill.scan("memory://folder/*.spill")).equals(TABLE[:9])
    spill.scan(TABLE[:9]).write(
        "t.arrow", filesystem=fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    )
    assert collect(spill.scan(f"file://{tmp_path}/t.arrow")).equals(TABLE[:9])
    with pytest.raises(ValueError, match="cannot use a nosuch:// path") as refusal:
        spill.scan("nosuch://user:secret@place/t.parquet")
    assert "secret" not in str(refusal.value)


def test_text_and_hive_folders(store, s3, bucket):
    table = pa.table({"id": range(4), "day": ["a/b", "a/b", "c", None]})
    options = {"filesystem": store, "format": "jsonl", "compression": "gzip", "overwrite": True}
    for rows in (table.set_column(1, "day", [["old"] * 4]), table):
        spill.scan(rows).write(f"{bucket}/out", partition_by="day", **options)
    folders = "day=__HIVE_DEFAULT_PARTITION__", "day=a%2Fb", "day=c"
    assert keys_in(s3, bucket) == [f"out/{each}/part-00000.jsonl.gz" for each in folders]
    assert collect(spill.scan(f"{bucket}/out", filesystem=store).sort("id")) == table
