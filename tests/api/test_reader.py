"""The reader by itself, with no filter after it. The first sixteen follow the proposal's cases."""

import gc
import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spill
from spill.formats.ipc import reader as ipc
from support.files import open_files, write_file
from support.plans import workload
from support.random_data import random_batch, random_schema
from support.values import assert_same, rows_of

ROWS = 1000
IDS = np.arange(ROWS)
TABLE = pa.table(
    {
        "id": IDS,
        "parity": IDS % 2,
        "text": [None if i % 7 == 0 else f"row {i} " * (i % 300) for i in IDS],
        "events": [[{"at": i, "tags": ["x"] * (i % 4)}] * (i % 3) if i % 11 else None for i in IDS],
    }
)
ID, PARITY = pc.field("id"), pc.field("parity")


@pytest.fixture(params=[".parquet", ".arrow", ".spill"])
def suffix(request, monkeypatch):
    monkeypatch.setattr(ipc, "_GROUP_BYTES", 200_000)
    return request.param


@pytest.fixture
def path(suffix, tmp_path):
    return write_file(tmp_path / f"table{suffix}", TABLE, 100)


@pytest.fixture
def open_reader(path, manager):
    readers = []

    def open_one(source=path, threads=1, memory="64MB", **options):
        readers.append(
            spill.open_reader(source, memory=manager(memory), threads=threads, **options)
        )
        return readers[-1]

    yield open_one
    for reader in readers:
        reader.close()


def assert_gives(reader, rows, table=TABLE):
    batches, numbers = [], []
    for batch in reader:
        assert batch.num_rows == len(reader.row_numbers) > 0
        batches.append(batch)
        numbers += reader.row_numbers.tolist()
    assert numbers == list(rows)
    expected = table.select(reader.schema.names).take(np.array(numbers, np.int64))
    assert pa.Table.from_batches(batches, reader.schema).to_pydict() == expected.to_pydict()
    assert (reader.next_batch(), reader.next_row) == (None, len(table))


def test_it_passes_through_without_a_predicate(open_reader):
    assert_gives(reader := open_reader(), IDS)
    assert (reader.metrics.probe_rows, reader.metrics.payload_rows) == (0, ROWS)


def test_it_passes_through_without_payload_but_still_filters(open_reader):
    (reader := open_reader()).set_read_schema(["parity"], predicate=PARITY == 1)
    assert_gives(reader, IDS[1::2])
    assert (reader.metrics.probe_rows, reader.metrics.payload_rows) == (0, ROWS)


def test_contiguous_matches_across_batches(open_reader):
    (reader := open_reader()).set_read_schema(predicate=(ID + 0 >= 150) & (ID + 0 < 420))
    assert_gives(reader, range(150, 420))
    assert reader.metrics.probe_rows == ROWS
    assert 270 <= reader.metrics.payload_rows <= 400


def test_alternating_matches(open_reader):
    (reader := open_reader()).set_read_schema(predicate=PARITY == 0)
    assert_gives(reader, IDS[::2])
    assert reader.metrics.payload_rows == ROWS // 2


def test_matches_are_intersected_with_the_selection(open_reader):
    reader = open_reader()
    for selection in (range(0, ROWS, 3), IDS % 3 == 0, IDS[::3][::-1], pa.array(IDS[::3])):
        reader.set_read_schema(predicate=PARITY == 0, selection=selection)
        assert_gives(reader, IDS[::6])


def test_no_match_ends_at_once_and_reads_no_payload(open_reader):
    (reader := open_reader()).set_read_schema(predicate=PARITY * 2 == 1)
    assert reader.next_batch() is None
    assert (reader.metrics.probe_rows, reader.metrics.payload_bytes) == (ROWS, 0)
    assert reader.metrics.probe_bytes > 0


def test_a_seek_realigns_both_phases(open_reader):
    (reader := open_reader()).set_read_schema(predicate=PARITY == 1)
    for row in (555, 20, 999, ROWS, 0):
        reader.seek(300)
        reader.next_batch()
        reader.seek(row)
        assert reader.next_row == row
        assert_gives(reader, range(row | 1, ROWS, 2))


def test_read_ranges_hold_in_both_phases(open_reader):
    (reader := open_reader()).set_read_ranges([(700, 710), range(95, 205), (100, 120)])
    reader.set_read_schema(predicate=PARITY == 0)
    assert_gives(reader, [*range(96, 205, 2), *range(700, 710, 2)])
    assert max(reader.metrics.probe_rows, reader.metrics.payload_rows) <= 400
    reader.set_read_ranges([])
    assert_gives(reader, [])
    reader.set_read_ranges(None)
    assert_gives(reader, IDS[::2])


def test_setting_the_schema_again_resets_it(open_reader):
    (reader := open_reader()).set_read_schema(["text"], predicate=ID > 500, selection=[600, 900])
    assert reader.next_batch().column_names == ["text"]
    reader.set_read_schema(["events", "id"], predicate=ID < 3)
    assert_gives(reader, [0, 1, 2])
    reader.set_read_schema()
    assert_gives(reader, IDS)


def test_the_row_count_and_file_schema_are_the_files(open_reader):
    (reader := open_reader()).set_read_schema(["text"], predicate=ID < 0)
    assert (reader.num_rows, reader.file_schema) == (ROWS, TABLE.schema)


def test_columns_come_in_the_order_asked_for(open_reader):
    names = ["text", "parity", "events", "id"]
    (reader := open_reader()).set_read_schema(names, predicate=(ID < 250) & (PARITY == 1))
    assert reader.next_batch().column_names == reader.schema.names == names
    reader.seek(0)
    assert_gives(reader, range(1, 250, 2))


def test_nested_payload_and_a_nested_probe(open_reader):
    (reader := open_reader()).set_read_schema(["events"], predicate=ID.isin([1, 11, 500, 998]))
    assert_gives(reader, [1, 11, 500, 998])
    reader.set_read_schema(predicate=pc.list_value_length(pc.field("events")) == 2)
    assert_gives(reader, [i for i in IDS if i % 3 == 2 and i % 11])


def test_a_predicate_that_does_not_bind_is_an_error_at_once(open_reader):
    (reader := open_reader()).set_read_schema(["id"], predicate=ID < 2)
    for predicate in (ID == "one", pc.field("missing") > 0, ID + 1):
        with pytest.raises(spill.PlanError, match=r"the (filter|expression)"):
            reader.set_read_schema(["text"], predicate=predicate)
    assert reader.schema.names == ["id"]
    assert_gives(reader, [0, 1])


def test_under_prefetch(open_reader):
    (reader := open_reader(threads=3)).set_read_schema(predicate=PARITY == 1)
    assert_gives(reader, IDS[1::2])


def test_setting_the_schema_again_under_prefetch(open_reader):
    (reader := open_reader(threads=3)).set_read_ranges([(50, 850)])
    reader.set_read_schema(["text"], predicate=PARITY == 1)
    reader.next_batch()
    reader.set_read_schema(["events", "parity"], predicate=ID >= 640)
    assert_gives(reader, range(640, 850))


def test_parallel_readers_with_seeks(open_reader):
    ranges = [(start, start + 30) for start in range(0, ROWS, 70)]
    (reader := open_reader(threads=4)).set_read_ranges(ranges)
    reader.set_read_schema(predicate=PARITY == 0)
    for row in (430, 75, 900):
        reader.seek(10)
        reader.next_batch()
        reader.seek(row)
        assert_gives(reader, [i for i in range(row, ROWS) if i % 70 < 30 and i % 2 == 0])


def test_the_switch_makes_it_one_phase(open_reader):
    (reader := open_reader(late_materialization=False)).set_read_schema(predicate=PARITY == 1)
    assert_gives(reader, IDS[1::2])
    assert (reader.metrics.probe_rows, reader.metrics.payload_rows) == (0, ROWS)


def test_rows_are_numbered_across_files(open_reader, suffix, tmp_path):
    paths = [write_file(tmp_path / f"{i}{suffix}", TABLE[i : i + 250], 90) for i in IDS[::250]]
    (reader := open_reader(paths, threads=2)).set_read_schema([], predicate=PARITY == 1)
    reader.seek(240)
    assert np.concatenate([reader.row_numbers for _ in reader]).tolist() == [*range(241, ROWS, 2)]


def test_bad_arguments(open_reader):
    reader = open_reader()
    for error, call in [
        (ValueError, lambda: reader.seek(ROWS + 1)),
        (ValueError, lambda: reader.set_read_ranges([(5, 2)])),
        (ValueError, lambda: reader.set_read_ranges([range(0, 9, 2)])),
        (ValueError, lambda: reader.set_read_schema(selection=[ROWS])),
        (ValueError, lambda: reader.set_read_schema(selection=[True])),
        (TypeError, lambda: reader.set_read_schema(selection=[0.5])),
        (spill.PlanError, lambda: reader.set_read_schema(["txt"])),
    ]:
        with pytest.raises(error):
            call()
    reader.close()
    with pytest.raises(ValueError, match="closed"):
        reader.next_batch()


def test_reading_ahead_stays_in_the_budget_and_closing_frees_it(suffix, tmp_path, manager, request):
    gc.disable()  # A collection would close what the reader had left open.
    request.addfinalizer(gc.enable)
    path = write_file(tmp_path / f"wide{suffix}", table := workload("embeddings", 60), 1000)
    descriptors, memory = open_files(), manager("30MB")
    with spill.open_reader(path, memory=memory, threads=4) as reader:
        reader.set_read_schema(predicate=pc.field("score") < 0.9)
        batch = reader.next_batch()
        assert 0 < memory.report().reserved_bytes <= 30e6
    assert reader.metrics.payload_rows < len(table) * 0.6
    assert open_files() == descriptors
    assert pa.table(batch).equals(table.filter(pc.field("score") < 0.9)[: len(batch)])


def test_a_spill_file_is_read_only_where_rows_match(tmp_path):
    spill.scan(table := workload("embeddings", 40)).write(path := tmp_path / "wide.spill")
    with spill.open_reader(path) as reader:
        reader.set_read_schema(predicate=(predicate := pc.field("score") < 0.01))
        expected = table.filter(predicate)
        assert pa.Table.from_batches(reader).equals(expected)
    assert reader.metrics.payload_rows == len(expected)
    assert reader.metrics.payload_bytes < 0.05 * path.stat().st_size


def test_row_numbers_have_64_bits(tmp_path):
    path = write_file(tmp_path / "nulls.arrow", pa.table({"x": pa.chunked_array([NULLS] * 5)}))
    with spill.open_reader(path) as reader:
        reader.set_read_schema(selection=[7, 2**32 + 5, 5 * 2**30 - 1])
        reader.seek(2**32)
        assert [n for _ in reader for n in reader.row_numbers] == [2**32 + 5, 5 * 2**30 - 1]


NULLS = pa.Array.from_buffers(pa.null(), 2**30, [None])


@pytest.mark.parametrize("seed", range(50))
@pytest.mark.sampled(9)
def test_random_reads_match_an_eager_read_and_filter(seed, suffix, tmp_path, manager):
    rng = random.Random(seed)
    table = pa.table(random_batch(rng, random_schema(rng), count := rng.choice([1, 40, 200])))
    for field in list(table.schema):
        try:
            spill.scan(table.select([field.name])).write(tmp_path / f"x{suffix}", overwrite=True)
            spill.scan(tmp_path / f"x{suffix}").to_reader().read_all()
        except (spill.UnsupportedTypeError, spill.InputError, pa.ArrowNotImplementedError):
            assert suffix != ".spill" or "values=extension" in str(field.type)
            table = table.drop_columns(field.name)
    marks = [rng.choice([None, *range(5)]) for _ in range(count)]
    marks = sorted(marks, key=str) if rng.random() < 0.5 else marks
    table = table.add_column(rng.randint(0, table.num_columns), "mark", pa.array(marks, pa.int8()))
    codec, has_dictionaries = rng.choice([None, "zstd"]), "dictionary" in str(table.schema)
    spill.scan(table).write(
        folder := f"{tmp_path}/parts/",
        format="arrow-stream" if has_dictionaries and suffix == ".arrow" else suffix[1:],
        compression=codec,
        max_file_size=rng.choice([8000, 10**9]),
    )
    whole = spill.scan(folder).to_reader().read_all()
    if suffix != ".parquet":
        assert_same(whole, table)

    bound, names = (
        rng.randrange(6),
        rng.sample(table.column_names, rng.randint(1, table.num_columns)),
    )
    selection = rng.choice([None, rng.sample(range(count), count // 2)])
    start, stop = sorted(rng.choices(range(count + 1), k=2)) if rng.random() < 0.5 else (0, count)
    with spill.open_reader(folder, memory=manager("50MB"), threads=rng.randint(1, 3)) as reader:
        reader.set_read_schema(names, predicate=pc.field("mark") < bound, selection=selection)
        reader.set_read_ranges([(start, stop)])
        actual = [row for batch in reader for row in rows_of(batch)]
    assert actual == [
        row
        for i, row in enumerate(rows_of(whole.select(names)))
        if marks[i] is not None and marks[i] < bound
        if start <= i < stop and (selection is None or i in selection)
    ]
