"""Our own reader of Arrow IPC, against pyarrow's."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

import spill
from support.files import write_file
from support.plans import collect
from support.random_data import random_batch, random_schema
from support.values import rows_of


@pytest.mark.parametrize("seed", range(150))
def test_any_rows_of_any_type(seed, tmp_path):
    rng = random.Random(seed)
    schema = random_schema(rng, 3)
    table = pa.Table.from_batches(random_batch(rng, schema, rng.choice([1, 30])) for _ in range(3))
    try:
        path = write_file(tmp_path / "t.arrows", table, None, rng.choice([None, "lz4", "zstd"]))
        expected = rows_of(pa.ipc.open_stream(path).read_all())
    except pa.ArrowException:
        pytest.skip("pyarrow cannot store this type")
    chosen = [row for row in range(len(table)) if rng.random() < 0.6]
    with spill.open_reader(path) as reader:
        reader.set_read_schema(selection=chosen)
        found = pa.Table.from_batches(reader, reader.schema)
    found.validate(full=True)
    assert rows_of(found) == [expected[row] for row in chosen]


@pytest.mark.parametrize("new_writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("version", [pa.ipc.MetadataVersion.V4, pa.ipc.MetadataVersion.V5])
def test_deltas_unions_and_compression_in_each_version(new_writer, version, tmp_path):
    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([5])])
    batches = [
        pa.record_batch(
            {"d": pa.DictionaryArray.from_arrays([n], list("abc"[: n + 1])), "u": union}
        )
        for n in range(3)
    ]
    options = pa.ipc.IpcWriteOptions(
        emit_dictionary_deltas=True, metadata_version=version, compression="lz4"
    )
    with new_writer(path := tmp_path / "t", batches[0].schema, options=options) as writer:
        writer.write_table(pa.Table.from_batches(batches))
    assert collect(spill.scan(path)).to_pydict() == {"d": list("abc"), "u": [5] * 3}


def test_rows_far_wider_than_their_batchs_mean_come_a_few_at_a_time(tmp_path, manager):
    table = pa.table({"x": ["y" * 100_000] * 100 + [""] * 400_000})
    batches = list(
        spill.scan(write_file(tmp_path / "t.arrow", table)).to_reader(memory=manager("16MB"))
    )
    assert pa.Table.from_batches(batches).equals(table)
    assert max(batch.get_total_buffer_size() for batch in batches) < 1_000_000


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_feather_version_1_is_named(tmp_path):
    pyarrow.feather.write_feather(pa.table({"x": [1]}), path := tmp_path / "t.feather", version=1)
    with pytest.raises(spill.InputError, match="Feather version 1"):
        spill.scan(path)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_buffers_of_many_megabytes(compression, tmp_path):
    numbers = np.arange(1 << 20)
    union = pa.UnionArray.from_dense(
        pa.array(0 * numbers, pa.int8()), pa.array(numbers, pa.int32()), [pa.array(numbers)]
    )
    table = pa.table({"n": numbers, "union": union})
    path = write_file(tmp_path / "t.arrow", table, compression=compression)
    assert collect(spill.scan(path), "2GB").equals(table)
