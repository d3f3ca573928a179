"""Our delta encoding of integers in lists, against other engines' in both directions."""

import random

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from spill.formats.parquet import delta
from spill.formats.parquet import values as values_module
from support.guard_page import guarded

LEAF = "x.list.element"
# Unsigned and temporal items begin with a dictionary, for fastparquet's sake.
PAST_THE_DICTIONARY = 900_000


def random_integers(rng, dtype, count, bits):
    """A spread of `bits` anywhere in the type's range, wrapping around at its ends."""
    spread = rng.integers(0, 2**bits, count, np.uint64)
    centre = [0, 2**31, 2**32, 2**63, int(rng.integers(2**63))][rng.integers(5)]
    return (spread + np.uint64((centre - 2**bits // 2) % 2**64)).astype(dtype)


def as_lists(rng, values, lists=20):
    items = pa.array(values, mask=rng.random(len(values)) < rng.choice([0, 0.1]))
    offsets = np.sort([0, *rng.integers(0, len(values) + 1, lists), len(values)])
    return pa.table({"x": pa.ListArray.from_arrays(offsets, items)})


def encodings_of(path):
    metadata = pq.read_metadata(path)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return {encoding for group in groups for encoding in group.column(0).encodings}


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(dtype, bits) for dtype in ("int32", "uint32") for bits in (17, 21, 25)]
    + [(dtype, bits) for dtype in ("int64", "uint64") for bits in (17, 24, 26)],
)
def test_other_engines_read_our_deltas(dtype, bits, tmp_path):
    rng, path = np.random.default_rng(bits), tmp_path / "t.parquet"
    count = int(rng.integers(2000, 9000)) + PAST_THE_DICTIONARY * dtype.startswith("u")
    table = as_lists(rng, random_integers(rng, dtype, count, bits), count // 200)
    spill.scan(table).write(path, memory="32MB", compression="none")
    assert "DELTA_BINARY_PACKED" in encodings_of(path)
    assert pq.read_table(path).equals(table)
    assert duckdb.read_parquet(str(path)).to_arrow_table().cast(table.schema).equals(table)
    assert pl.read_parquet(path).equals(pl.DataFrame(table))


@pytest.mark.parametrize(
    "data_type", [pa.int16(), pa.uint16(), pa.date32(), pa.time64("us"), pa.timestamp("us")]
)
def test_other_engines_read_deltas_of_types_stored_as_integers(data_type, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "t.parquet"
    count = 30_000 if data_type.bit_width == 16 else PAST_THE_DICTIONARY
    numbers = rng.permutation(count) - 9000 * (data_type == pa.int16())
    table = as_lists(rng, numbers.astype(f"int{data_type.bit_width}"), count // 200)
    table = table.cast(pa.schema({"x": pa.list_(data_type)}))
    if data_type == pa.uint16():  # In a list, so few values would all fit in the dictionary.
        table = pa.table({"x": table["x"].chunk(0).flatten()})
    spill.scan(table).write(path, memory="32MB")
    assert "DELTA_BINARY_PACKED" in encodings_of(path)
    assert pq.read_table(path).equals(table)
    assert duckdb.read_parquet(str(path)).to_arrow_table().cast(table.schema).equals(table)
    assert pl.read_parquet(path).equals(pl.DataFrame(table))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_values_that_widen_after_the_sample(dtype, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "t.parquet"
    parts = [random_integers(rng, dtype, 300_000, bits) for bits in (24, 64, 1)]
    values = np.concatenate([*parts, np.tile([np.iinfo(dtype).min, np.iinfo(dtype).max, 0], 99)])
    table = as_lists(rng, values.astype(dtype))
    spill.scan(table).write(path, memory="2GB", compression="none")
    assert "DELTA_BINARY_PACKED" in encodings_of(path)
    assert pq.read_table(path).equals(table)
    assert duckdb.read_parquet(str(path)).to_arrow_table().cast(table.schema).equals(table)
    assert pl.read_parquet(path).equals(pl.DataFrame(table))


def test_repeated_passages_are_left_to_the_codec(tmp_path):
    passages = np.random.default_rng(0).integers(0, 2**40, (300, 1, 1000))
    values = np.repeat(passages, 2, axis=1).ravel()
    table = pa.table({"x": pa.ListArray.from_arrays(np.arange(0, len(values) + 1, 2000), values)})
    spill.scan(table).write(path := tmp_path / "t.parquet", memory="2GB", compression="zstd")
    assert {"PLAIN", "DELTA_BINARY_PACKED"} & encodings_of(path) == {"PLAIN"}
    assert pq.read_table(path).equals(table)


@pytest.mark.parametrize("seed", range(80))
def test_we_read_pyarrows_deltas(seed, tmp_path, monkeypatch):
    rng, path, calls = np.random.default_rng(seed), tmp_path / "t.parquet", []
    dtype, count = rng.choice(["int32", "uint32", "int64", "uint64"]), rng.choice([0, 1, 129, 999])
    table = as_lists(rng, random_integers(rng, dtype, count, 64 - seed % 65))
    pq.write_table(
        table,
        path,
        use_dictionary=False,
        column_encoding={LEAF: "DELTA_BINARY_PACKED"},
        data_page_version=str(rng.choice(["1.0", "2.0"])),
    )
    monkeypatch.setattr(
        values_module, "decode_deltas", lambda *page: calls.append(1) or delta.decode_deltas(*page)
    )
    assert spill.scan(path).to_reader().read_all().equals(pq.read_table(path))
    assert calls or not count


@pytest.mark.parametrize("count", [0, 1, 2, 33, 128, 129, 130, 257])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_every_remainder_of_a_block_comes_back(dtype, count):
    values = random_integers(np.random.default_rng(count), dtype, count, 26)
    encoded = delta.encode_deltas(guarded(values.tobytes()), values.itemsize)
    decoded, _ = delta.decode_deltas(guarded(encoded.to_pybytes()), count, values.itemsize)
    assert decoded.to_pybytes() == values.tobytes()


def test_damaged_deltas_are_refused_or_stay_in_bounds():
    rng, errors = random.Random(0), 0
    values = random_integers(np.random.default_rng(0), "int64", 300, 26)
    sound = delta.encode_deltas(pa.py_buffer(values), 8).to_pybytes()
    for _ in range(3000):
        data = bytearray(sound[: rng.choice([len(sound), rng.randrange(1, len(sound))])])
        data[rng.randrange(min(len(data), rng.choice([30, 9999])))] = rng.randrange(256)
        try:
            assert delta.decode_deltas(guarded(data), 300, 8)[0].size == values.nbytes
        except ValueError:
            errors += 1
    assert 1500 < errors < 3000


def test_a_miniblock_that_lacks_its_padding_is_refused():
    values = np.array([5, 900_000, 3])
    sound = delta.encode_deltas(pa.py_buffer(values), 8).to_pybytes()
    with pytest.raises(ValueError, match="damaged"):
        delta.decode_deltas(guarded(sound[:-1]), 3, 8)
