import random
import re

import numpy as np
import pyarrow as pa
import pytest

import spill
from support.files import write_file
from support.plans import collect, workload
from support.public_files import each_public_file, read_public
from support.random_data import random_batch, random_schema
from support.values import assert_same


def read_ipc(path):
    return (pa.ipc.open_stream if path.suffix == ".arrows" else pa.ipc.open_file)(path).read_all()


@pytest.mark.parametrize("seed", range(60))
def test_random_tables_out_and_in(seed, tmp_path):
    rng = random.Random(seed)
    table, path = (
        pa.table(random_batch(rng, random_schema(rng), 50)),
        tmp_path / rng.choice(["t.arrow", "t.arrows"]),
    )
    for field in table.schema:
        if re.search(
            r">\[0]|values=extension.*indices", str(field.type)
        ):  # pyarrow cannot write these.
            with pytest.raises(spill.UnsupportedTypeError):
                spill.scan(table.select([field.name])).write(path)
            table = table.drop_columns(field.name)
    spill.scan(table).write(path, compression=rng.choice([None, "lz4", "zstd"]))
    assert_same(read_ipc(path), table)
    assert_same(collect(spill.scan(path)), table)


@each_public_file
def test_public_files_are_read_as_pyarrow_reads_them(path):
    assert_same(collect(spill.scan(path)), read_public(path))


@pytest.mark.parametrize("suffix", [".arrow", ".arrows"])
@pytest.mark.parametrize(("rows", "compression"), [(None, None), (50, None), (500, "zstd")])
def test_batches_of_any_size_come_back_near_the_jobs_size(
    suffix, rows, compression, tmp_path, manager
):
    table = workload("nested", 30).combine_chunks()
    path = write_file(tmp_path / f"in{suffix}", table, rows, compression)
    result = collect(spill.scan(path), manager("20MB"))
    assert result.equals(table)
    assert max(batch.nbytes for batch in result.to_batches()) < 700_000


def test_a_compressed_batch_that_cannot_fit_is_refused(tmp_path):
    path = write_file(
        tmp_path / "in.arrow", pa.table({"x": np.zeros(10_000_000)}), compression="zstd"
    )
    with pytest.raises(spill.MemoryLimitError, match=r"compressed batch of 8\d\S*MB.*would do"):
        collect(spill.scan(path), "64MB")


def test_a_file_gets_one_growing_dictionary(tmp_path, manager):
    words = pa.array(np.arange(100_000) // 100).cast(pa.string()).dictionary_encode()
    table = pa.table({"word": words, "lists": pa.ListArray.from_arrays(np.arange(100_001), words)})
    spill.scan(table).write(tmp_path / "out.arrow", memory=manager("8MB"))
    assert pa.ipc.open_file(tmp_path / "out.arrow").num_record_batches > 10
    assert_same(read_ipc(tmp_path / "out.arrow"), table)


@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.heavy
def test_a_dictionary_column_may_begin_with_batches_of_nulls(is_ordered, tmp_path, manager):
    polars, path = pytest.importorskip("polars"), tmp_path / "out.arrow"
    kind = pa.dictionary(pa.int32(), pa.string(), is_ordered)
    parts = [pa.nulls(100_000, kind)] * 3 + [pa.array(["a", "b", None]).cast(kind)]
    table = pa.table({"word": pa.chunked_array(parts)})
    spill.scan(table.to_reader()).write(path, memory=manager("8MB"))
    assert_same(read_ipc(path), table)
    assert_same(pa.ipc.open_stream(path.read_bytes()[8:]).read_all(), table)
    assert_same(collect(spill.scan(path)), table)
    assert polars.read_ipc(path)["word"].to_list() == table["word"].to_pylist()


def test_a_file_refuses_an_order_that_gains_a_value_in_its_middle(tmp_path, manager):
    indices = pa.array(np.arange(300_000) % 2, pa.int32())
    orders = pa.array(["low", "high"]), pa.array(["low", "middle", "high"])
    parts = [pa.DictionaryArray.from_arrays(indices, order, ordered=True) for order in orders]
    plan = spill.scan(pa.table({"level": pa.chunked_array(parts)}).to_reader())
    with pytest.raises(spill.UnsupportedTypeError, match=r"a stream \(.arrows\) can"):
        plan.write(tmp_path / "out.arrow", memory=manager("8MB"), threads=1)


@pytest.mark.parametrize("suffix", [".arrow", ".arrows"])
def test_damage_is_an_error_that_names_the_file(suffix, tmp_path):
    path = write_file(tmp_path / f"in{suffix}", pa.table({"x": [["a"], ["b"], ["c"], ["d"]]}))
    data, offsets = path.read_bytes(), np.arange(5, dtype=np.int32).tobytes()
    for damaged in (
        data[:-30],
        data.replace(offsets, np.array([0, 10**9, 2, 3, 4], np.int32).tobytes()),
    ):
        path.write_bytes(damaged)
        with pytest.raises(spill.InputError, match=path.name):
            collect(spill.scan(path).sort("x"))
