"""ORC, against pyarrow's reading and writing of whole files."""

import functools
import random

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import orc

import spill
from spill_rowformat.plain import plain_schema
from support.plans import collect, workload
from support.random_data import random_batch, random_schema
from support.values import rows_of


def write_stripes(path, table, rows, **options):
    with orc.ORCWriter(path, stripe_size=1, batch_size=rows, **options) as writer:
        writer.write(table)
    assert orc.ORCFile(path).nstripes == -(-len(table) // rows)
    return path


@functools.cache
def numbered(count=10_000):
    ids = np.arange(count)
    return pa.table(
        {
            "id": ids,
            "tags": pa.array(
                [[("a", [i])] for i in ids], pa.map_(pa.string(), pa.list_(pa.int64()))
            ),
            "day": pa.array(ids.astype(np.int32) // 100 - 50).cast(pa.date32()),
            "rare": pa.array(ids.astype(np.int16), mask=ids != 4321),
            "text": [np.random.default_rng(i).bytes(50).hex() for i in ids],
        }
    )


@pytest.mark.parametrize("compression", ["uncompressed", "zlib", "snappy", "lz4", "zstd"])
def test_it_is_known_by_its_content(compression, tmp_path):
    path = write_stripes(tmp_path / "000000_0", numbered(), 1000, compression=compression)
    found = collect(spill.scan(tmp_path).sort(("id", "descending")))
    assert found.equals(orc.read_table(path)[::-1])


@pytest.mark.parametrize(
    ("condition", "skipped"),
    [
        ("id BETWEEN 2500 AND 3100", 8000),
        ("day = DATE '1969-12-31'", 9000),
        ("rare IS NOT NULL", 9000),
        ("rare < 0", 10_000),
        ("text < '001'", 0),
    ],
)
def test_statistics_and_the_probe_spare_the_payload(condition, skipped, tmp_path):
    path = write_stripes(tmp_path / "t.orc", table := numbered(), 1000)
    expected = collect(spill.scan(table).filter(condition))
    with spill.open_reader(path) as reader:
        reader.set_read_schema(predicate=condition)
        assert rows_of(pa.Table.from_batches(reader, reader.schema)) == rows_of(expected)
        assert reader.metrics.skipped_rows == skipped
        stripes = {each // 1000 for each in expected["id"].to_pylist()}
        assert reader.metrics.payload_rows == 1000 * len(stripes) < len(table)


def test_read_ranges_skip_stripes(tmp_path):
    path = write_stripes(tmp_path / "t.orc", numbered(), 1000)
    with spill.open_reader(path) as reader:
        reader.set_read_ranges([(1990, 2000), (8000, 8005)])
        found = pa.Table.from_batches(reader)["id"].to_pylist()
        assert found == [*range(1990, 2000), *range(8000, 8005)]
        assert reader.metrics.payload_rows == 2000
        assert reader.metrics.payload_bytes < 0.3 * path.stat().st_size


def test_a_stripe_that_is_too_large_is_read_some_columns_at_a_time(tmp_path, manager):
    rng = np.random.default_rng(1)
    table = pa.table({f"c{n}": rng.random(100_000) for n in range(30)})
    orc.write_table(table, path := tmp_path / "t.orc")
    assert collect(spill.scan(path), memory := manager("12MB")).equals(table)
    assert memory.report().spilled_bytes
    with pytest.raises(spill.MemoryLimitError, match=r"column 'c0' takes 800KB in one stripe"):
        collect(spill.scan(path), manager("2MB"))


def as_text(array):
    """The writer makes a signalling NaN quiet, and drops what lies under a null."""
    if pa.types.is_map(array.type):
        return as_text(array.view(pa.list_(array.type.field(0))))
    if pa.types.is_struct(array.type):
        return as_text(array.is_null()), list(map(as_text, array.flatten()))
    if pa.types.is_nested(array.type):
        return as_text(array.value_lengths()), as_text(array.flatten())
    return array.to_string(window=10**6, element_size_limit=10**6)


@pytest.mark.parametrize("seed", range(300))
@pytest.mark.sampled(5)
def test_we_write_what_pyarrow_writes(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "t.orc"
    table = pa.Table.from_batches([random_batch(rng, random_schema(rng, 2, depth=2), 50)])
    try:
        spill.scan(table).write(path, compression=rng.choice(["none", "gzip", "zstd", None]))
    except spill.UnsupportedTypeError:
        assert not path.exists()
        return
    found = orc.read_table(path)
    assert rows_of(collect(spill.scan(path))) == rows_of(found)
    structs = (
        each for each in plain_schema(table.schema).tree.types[1:] if pa.types.is_struct(each)
    )
    if any(len(set(each.names)) < len(each) for each in structs):
        return  # A cast would mix up their fields.
    plain = plain_schema(table.schema).to_plain(table.to_batches()[0])
    for column, expected in zip(found, pa.table(plain).cast(found.schema), strict=True):
        assert as_text(column.chunk(0)) == as_text(expected.chunk(0))


def test_a_job_into_files_of_a_size(tmp_path):
    table = workload("nested", 16)
    plan = spill.scan(table).sort("key")
    stats = plan.write(tmp_path / "out", format="orc", max_file_size="2MB", memory="64MB")
    assert len(stats.files) > 1
    assert max(path.stat().st_size for path in (tmp_path / "out").iterdir()) <= 2_000_000
    found = pa.concat_tables(map(orc.read_table, stats.files))
    assert found.cast(table.schema).equals(table.sort_by("key"))


@pytest.mark.parametrize("size", [3, 200, -20, -1])
def test_a_file_that_is_cut_short(size, tmp_path):
    path = write_stripes(tmp_path / "t.orc", numbered(2000), 1000)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(spill.InputError, match=r"t\.orc"):
        collect(spill.scan(path))


def test_no_rows(tmp_path):
    spill.scan(table := numbered()[:0]).write(path := tmp_path / "t.orc")
    assert collect(spill.scan(path)).schema.names == table.schema.names


def test_text_that_starts_like_it_is_not_taken_for_it(tmp_path):
    orc.write_table(table := pa.table({"a.b": [1], "a": [{"c": 2}]}), tmp_path / "t.orc")
    (tmp_path / "README.md").write_text("ORC files, one for each day")
    assert collect(spill.scan(tmp_path)).equals(table)
    (path := tmp_path / "people").write_text("ORCID,name\n1,a\n")
    assert collect(spill.scan(path)).to_pylist() == [{"ORCID": 1, "name": "a"}]
