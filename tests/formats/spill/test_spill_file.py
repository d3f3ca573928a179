import random
import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spill
from support.files import write_file
from support.plans import collect, workload
from support.public_files import each_public_file, read_public
from support.random_data import random_batch, random_schema
from support.values import assert_same, rows_of

NESTED = workload("nested", 24)


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    spill.scan(NESTED).write(path := tmp_path_factory.mktemp("input") / "in.spill", memory="64MB")
    return path


@pytest.mark.parametrize("seed", range(80))
@pytest.mark.sampled(3)
def test_random_tables_out_and_in(seed, tmp_path):
    rng = random.Random(seed)
    table, path = pa.table(random_batch(rng, random_schema(rng), 50)), tmp_path / "t.spill"
    for field in table.schema:
        if "values=extension" in str(field.type):
            table = table.drop_columns(field.name)
    codec = rng.choice([None, "lz4", "zstd", "snappy"])
    spill.scan(table).write(path, compression=codec, lazy=rng.choice(["auto", "always", "never"]))
    assert_same(collect(spill.scan(path), lazy=rng.choice(["auto", "never"])), table)
    spill.scan(path).shuffle(seed=1).write(tmp_path / "again.spill")
    shuffled = collect(spill.scan(table).shuffle(seed=1))
    assert_same(collect(spill.scan(tmp_path / "again.spill")), shuffled)


@each_public_file
def test_public_files_copy_to_spill_and_back(path, tmp_path):
    spill.scan(path).write(stored := tmp_path / "copy.spill")
    spill.scan(stored).write(back := tmp_path / f"back{path.suffix}")
    expected = read_public(path)
    for actual in (collect(spill.scan(stored)), read_public(back)):
        # Each format has its own names for a list's items and a map's entries.
        assert (actual.schema, actual.schema.metadata) == (
            expected.schema,
            expected.schema.metadata,
        )
        assert [f.metadata for f in actual.schema] == [f.metadata for f in expected.schema]
        assert rows_of(actual) == rows_of(expected)


def test_a_sort_from_file_to_file_touches_no_payload(nested, tmp_path, manager):
    stats = spill.scan(nested).sort("key").write(tmp_path / "out.spill", memory=manager("12MB"))
    assert (stats.values_encoded, stats.values_decoded) == (0, 0)
    assert stats.spilled_bytes > 0
    assert collect(spill.scan(tmp_path / "out.spill")).equals(NESTED.sort_by("key"))


def test_payload_is_encoded_once_on_its_way_in(tmp_path):
    stats = spill.scan(NESTED).sort("key").write(tmp_path / "out.spill", lazy="always")
    assert (stats.values_encoded, stats.values_decoded) == (4 * len(NESTED), 0)


def test_an_outer_join_stores_its_missing_rows(nested, tmp_path):
    left = spill.scan(pa.table({"id": [5, -1]}))
    stats = left.join(nested, on="id", how="left").write(tmp_path / "out.spill")
    rows = collect(spill.scan(tmp_path / "out.spill")).to_pylist()
    assert rows == [NESTED[5:6].to_pylist()[0], dict.fromkeys(NESTED.column_names) | {"id": -1}]
    assert stats.values_decoded == 0


def test_a_filter_decodes_only_the_rows_that_match(nested, tmp_path):
    expected = NESTED.filter(rare := pc.field("score") * 100 < 1)
    for is_late, rows in [(True, len(expected)), (False, len(NESTED))]:
        plan = spill.scan(nested, late_materialization=is_late).filter(rare)
        assert plan.write(tmp_path / "out.arrow", overwrite=True).values_decoded == 4 * rows
        assert pa.ipc.open_file(tmp_path / "out.arrow").read_all().equals(expected)
    assert spill.scan(nested).filter(rare).write(tmp_path / "out.spill").values_decoded == 0


def test_filters_reach_the_scan_through_selects_and_run_in_turn(nested):
    plan = spill.scan(nested).select("tokens", "id").rename(id="n").filter(pc.field("n") != 0)
    plan = plan.filter(pc.scalar(100) / pc.field("n") > 30).drop("n")
    assert "where (n != 0), where" in plan.explain()
    assert collect(plan).equals(NESTED[1:4].select(["tokens"]))


def test_lazy_columns_are_decoded_within_one_batch_size(tmp_path, manager):
    items = pa.ListArray.from_arrays(np.arange(501) * 2000, np.zeros(10**6, np.int64))
    spill.scan(pa.table(dict.fromkeys("abcdefgh", items))).write(path := tmp_path / "zeros.spill")
    assert path.stat().st_size < 200_000
    for lazy in ("auto", "never"):
        sizes = [b.nbytes for b in spill.scan(path).to_reader(memory=manager("30MB"), lazy=lazy)]
        assert max(sizes) < 1e6 < 64e6 <= sum(sizes)


def test_no_columns_no_rows_and_split_files(tmp_path):
    spill.scan(NESTED).select().write(tmp_path / "none.spill")
    assert collect(spill.scan(tmp_path / "none.spill")).shape == (len(NESTED), 0)
    spill.scan(NESTED[:0]).write(tmp_path / "empty.spill")
    assert_same(collect(spill.scan(tmp_path / "empty.spill")), NESTED[:0])
    stats = spill.scan(NESTED).write(f"{tmp_path}/parts/", format="spill", max_file_size="2MB")
    assert 1e6 < max(path.stat().st_size for path in (tmp_path / "parts").iterdir()) <= 2e6
    assert stats.files[1].endswith("part-00001.spill")
    assert collect(spill.scan(tmp_path / "parts")).equals(NESTED)


def test_any_flipped_bit_or_cut_is_an_error_or_harmless(tmp_path):
    table, rng = workload("nested", 2), random.Random(0)
    data, refusals = write_file(path := tmp_path / "t.spill", table, 900).read_bytes(), 0
    expected = table.filter(some := pc.field("score") < 0.2)
    for at in [*rng.sample(range(len(data)), 100), *range(0, 60, 3), *range(-2500, 0, 50)]:
        damaged = bytearray(data)
        damaged[at] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged if rng.random() < 0.9 else data[:at])
        with pytest.raises((spill.CorruptDataError, spill.InputError), match=r"t\.spill"):
            collect(spill.scan(path))
        try:
            assert collect(spill.scan(path).filter(some)).equals(expected)
        except (spill.CorruptDataError, spill.InputError):
            refusals += 1
    assert refusals > 100


def test_a_newer_version_is_refused_by_name(tmp_path):
    data = bytearray(write_file(path := tmp_path / "t.spill", NESTED[:5]).read_bytes())
    struct.pack_into("<I", data, 8, 7)
    path.write_bytes(data)
    with pytest.raises(spill.CorruptDataError, match=r"t.spill' has format version 7.*upgrade"):
        spill.scan(path)


def test_a_block_that_a_codec_leaves_the_same_size(tmp_path):
    """Somewhere in this range, the zeros that LZ4 saves just pay for its frame."""
    noise = random.Random(0).randbytes(100)
    table = pa.table({f"c{zeros}": [noise + bytes(zeros)] for zeros in range(80)})
    spill.scan(table).write(tmp_path / "t.spill", compression="lz4")
    assert collect(spill.scan(tmp_path / "t.spill")).equals(table)
