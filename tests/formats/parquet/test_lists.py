"""Lists that our own kernels read, against pyarrow's reading of the same file."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from spill.formats.parquet import values
from spill.formats.parquet.assembly import ColumnReader
from spill.formats.parquet.leaves import leaves_by_field
from spill.formats.parquet.metadata import Footer
from spill.formats.parquet.page_table import ListedPages
from spill.formats.parquet.profile import ChunkPages
from spill.formats.reading import Wanted
from spill.io.files import InputFile
from spill_rowformat.plain import converter_of
from support.guard_page import guarded
from support.random_lists import random_field, random_value


def write_random_file(rng, path, rows, compressions):
    while True:
        field = random_field(rng, "x", rng.randint(1, 3), ("list", "large", "fixed", "map"))
        nulls = rng.choice([0, 0.1, 0.8])
        lists = pa.array([random_value(rng, field, nulls) for _ in range(rows)], field.type)
        try:
            pq.write_table(
                pa.table([lists], pa.schema([field])),
                path,
                compression=rng.choice(compressions),
                data_page_version=rng.choice(["1.0", "2.0"]),
                data_page_size=rng.choice([50, 2000, None]),
                write_batch_size=rng.choice([7, 1024]),
                dictionary_pagesize_limit=rng.choice([40, None]),
                use_dictionary=rng.random() < 0.7,
            )
            return pq.read_table(path).column(0)
        except pa.ArrowException:  # Not every mix of nulls and required fields can be stored.
            continue


def read_in_steps(rng, path, replace_reads=None):
    parquet = pq.ParquetFile(path)
    field, rows = parquet.schema_arrow.field(0), range(parquet.metadata.num_rows)
    with InputFile.at(path).open() as file:
        (leaves,) = leaves_by_field(parquet.schema_arrow)
        chunks = ChunkPages.read(file, Footer(file), 0, leaves)
        if replace_reads:
            file.read = replace_reads(file.read)
        column = Wanted(0, field, converter_of(field))
        reader, parts = ColumnReader(file, column, list(map(ListedPages, chunks)), int), []
        while rows:
            parts.append(reader.take(rows[: rng.choice([1, 5, 64, 1000])], int))
            parts[-1].validate()
            rows = rows[len(parts[-1]) :]
    return pa.chunked_array(parts)


@pytest.mark.parametrize("seed", range(150))
def test_random_lists_read_as_pyarrow_reads_them(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "t.parquet"
    expected = write_random_file(rng, path, rng.choice([1, 30, 200]), ["none", "snappy", "zstd"])
    found = read_in_steps(rng, path)
    found.validate(full=True)
    assert found.equals(expected)


@pytest.mark.parametrize("seed", range(20))
def test_damaged_pages_give_an_error_or_sound_arrays(seed, tmp_path):
    rng, path, errors = random.Random(seed), tmp_path / "t.parquet", []
    write_random_file(rng, path, 40, ["none"])

    def damaging(read):
        def damaged(offset, size):
            data = bytearray(read(offset, size))
            for _ in range(rng.choice([0, 1, 2]) * bool(size)):
                data[min(int(rng.expovariate(0.05)), size - 1)] = rng.choice([0, 1, 3, 128, 255])
            return guarded(data)

        return damaged

    for _ in range(40):
        try:
            read_in_steps(rng, path, damaging).validate(full=True)
        except (ValueError, IndexError) as error:
            errors.append(str(error))
    assert errors
    assert not [error for error in errors if "invariant" in error or "monotonic" in error]


def test_an_index_beyond_the_dictionary_is_an_error(tmp_path, monkeypatch):
    pq.write_table(pa.table({"tokens": [[5, 6, 5]]}), path := tmp_path / "t.parquet")
    indices = pa.array([0, 2, 0], pa.uint32())
    monkeypatch.setattr(values, "decode_indices", lambda *page: indices)
    with pytest.raises(spill.InputError, match="outside its dictionary"):
        spill.scan(path).to_reader().read_all()


@pytest.mark.parametrize("nullable", [True, False])
@pytest.mark.parametrize("first", [None, ["x" * 10_000, ""]])
def test_null_lists_of_a_fixed_size_borrow_no_items(first, nullable, tmp_path):
    pairs = pa.array([first, *[None] * 99], pa.list_(pa.field("element", pa.string(), nullable), 2))
    spill.scan(pa.table({"pairs": pairs})).write(path := tmp_path / "t.parquet")
    spill.scan(path).write(again := tmp_path / "again.parquet")
    (batch,) = spill.scan(again).to_reader()
    batch.validate(full=True)
    assert batch["pairs"].equals(pairs)
    assert batch.nbytes < 12_000
