import random

import numpy as np
import pyarrow as pa
import pytest

import spill
from benchmarks import workloads
from support import reference_codec
from support.public_files import each_public_file, read_public
from support.random_data import random_batch, random_schema, seeded_batch
from support.values import assert_same, rows_of


def column(values, data_type=None):
    return pa.record_batch({"value": pa.array(values, data_type)})


def round_trip(batch, **options):
    return spill.decode_rows(spill.encode_rows(batch), batch.schema, **options)


@pytest.mark.usefixtures("each_varint_path")
class TestOnBothVarintPaths:
    @pytest.mark.parametrize(
        ("batch", "expected"),
        [
            (
                pa.record_batch(
                    {"id": pa.array([None], pa.int32()), "score": [1.5], "name": ["Bolt"]}
                ),
                "00 3FF8000000000000 04426F6C74",
            ),
            (column([[10, None, -5]]), "03 00 15000A"),
            (column([[None] * 50 + [99]]), "33 01 3200 01C701"),
        ],
    )
    def test_the_figures_of_the_proposal(self, batch, expected):
        assert spill.encode_rows(batch).to_pylist() == [bytes.fromhex(expected)]
        assert_same(spill.decode_rows(pa.array([bytes.fromhex(expected)]), batch.schema), batch)

    @pytest.mark.parametrize("seed", range(400))
    def test_random_schemas_match_the_reference(self, seed):
        batch = seeded_batch(seed)
        rows, values = spill.encode_rows(batch), rows_of(batch)
        assert rows.to_pylist() == [reference_codec.encode_row(batch.schema, row) for row in values]
        assert [reference_codec.decode_row(batch.schema, row) for row in rows.to_pylist()] == values
        assert spill.measure_rows(batch).tolist() == [len(row) for row in rows.to_pylist()]
        assert_same(spill.decode_rows(rows, batch.schema), batch)

    @pytest.mark.parametrize("data_type", [pa.int64(), pa.uint64()])
    def test_integers_around_every_change_of_length(self, data_type):
        limits = np.iinfo(str(data_type))
        near = [
            sign * 2**bits + step for bits in range(65) for step in range(-2, 3) for sign in (1, -1)
        ]
        numbers = [n for n in near if limits.min <= n <= limits.max]
        # Small neighbours keep each list in PLAIN.
        for batch in (
            column(numbers, data_type),
            column([[1, n, 2, 3] for n in numbers], pa.list_(data_type)),
        ):
            expected = [reference_codec.encode_row(batch.schema, row) for row in rows_of(batch)]
            assert spill.encode_rows(batch).to_pylist() == expected
            assert_same(round_trip(batch), batch)

    @pytest.mark.parametrize("name", workloads.WORKLOADS)
    def test_the_workloads(self, name):
        batch = next(workloads.batches(name, 0))
        assert round_trip(batch).equals(batch)


@each_public_file
def test_public_files(path):
    table = read_public(path)
    for data in [table, *table.to_batches()]:
        assert_same(round_trip(data), data)


def test_every_half_float_survives():
    batch = column(np.arange(2**16, dtype=np.uint16).view(np.float16))
    assert_same(round_trip(batch), batch)


def test_null_empty_and_lists_of_nulls_differ():
    batch = column([None, [], [None], [None, None]], pa.list_(pa.float32()))
    assert len(set(spill.encode_rows(batch).to_pylist())) == 4
    assert_same(round_trip(batch), batch)


def test_zero_columns_keep_their_rows():
    batch = column([1, 2, 3]).select([])
    assert spill.encode_rows(batch).to_pylist() == [b""] * 3
    assert round_trip(batch).num_rows == 3


def test_a_row_larger_than_any_scratch_buffer():
    batch = column([["x" * 3_000_000], ["y"]], pa.list_(pa.dictionary(pa.int8(), pa.string())))
    assert spill.measure_rows(batch).tolist() == [3_000_006, 4]
    assert_same(round_trip(batch), batch)


@pytest.mark.parametrize("seed", range(60))
def test_decoding_some_fields(seed):
    rng = random.Random(seed)
    batch = random_batch(rng, random_schema(rng, 5), 20)
    chosen = rng.sample(batch.schema.names, rng.randint(0, 5))
    assert_same(round_trip(batch, columns=chosen), batch.select(chosen))


def test_skipped_fields_are_not_allocated():
    schema = pa.schema({"huge": pa.list_(pa.int64()), "small": pa.int8()})
    two_billion = reference_codec.varint(2_000_000_000)
    rows = pa.array([two_billion + b"\1" + two_billion + b"\0" + b"\3"])
    assert spill.decode_rows(rows, schema, columns=["small"], max_bytes=100).to_pydict() == {
        "small": [1]
    }


def test_repeated_names_are_chosen_by_position():
    batch = pa.RecordBatch.from_arrays([pa.array([1]), pa.array(["a"])], ["x", "x"])
    assert round_trip(batch, columns=[1]).column(0).to_pylist() == ["a"]
    with pytest.raises(ValueError, match="several columns are named 'x'"):
        round_trip(batch, columns=["x"])


@pytest.mark.parametrize("holder", [pa.binary(), pa.large_binary(), pa.binary_view()])
@pytest.mark.parametrize("seed", range(20))
def test_rows_in_any_binary_array_with_nulls(holder, seed):
    rng = random.Random(seed)
    batch = random_batch(rng, random_schema(rng, has_order=True), 5)
    rows = spill.encode_rows(batch).to_pylist()
    chunks = pa.chunked_array(
        [pa.array([b"skipped", *rows[:2], None], holder)[1:], pa.array(rows[2:], holder)]
    )
    decoded, expected = spill.decode_rows(chunks, batch.schema), rows_of(batch)
    decoded.validate(full=True)
    assert rows_of(decoded) == [*expected[:2], (None,) * 4, *expected[2:]]


def test_required_fields_under_a_null_struct_are_not_null():
    inner = pa.struct([pa.field("x", pa.int32(), False), pa.field("s", pa.string(), False)])
    decoded = round_trip(column([None, {"x": 1, "s": "a"}], inner)).column(0)
    assert [decoded.field(i).null_count for i in range(2)] == [0, 0]


class TestOrderedDictionaries:
    sizes = column(
        pa.DictionaryArray.from_arrays([2, 0, None], ["small", "medium", "large"], ordered=True)
    )

    def test_like_restores_the_order_and_unused_entries(self):
        assert round_trip(self.sizes, like=self.sizes.slice(0, 0)).equals(self.sizes)

    def test_without_it_values_are_sorted(self):
        assert round_trip(self.sizes).column(0).dictionary.to_pylist() == ["large", "small"]


def test_a_dictionary_that_outgrows_its_index_is_refused():
    halves = [
        pa.array(map(str, range(n, n + 100)))
        .dictionary_encode()
        .cast(pa.dictionary(pa.int8(), pa.string()))
        for n in (0, 100)
    ]
    with pytest.raises(spill.SizeLimitError, match="wider index"):
        round_trip(pa.table({"value": pa.chunked_array(halves)}))


def test_dictionaries_of_extension_types_are_not_mistaken_for_each_other():
    for values in (pa.array([bytes(16)], pa.uuid()), pa.array(["{}"], pa.json_())):
        batch = column(pa.DictionaryArray.from_arrays([0], values))
        assert_same(round_trip(batch), batch)


def test_the_view_of_a_null_is_never_followed():
    views = pa.py_buffer(np.array([10**9, 0, 77, 10**9, 1, ord("a"), 0, 0], np.int32))
    array = pa.Array.from_buffers(pa.string_view(), 2, [pa.py_buffer(b"\2"), views])
    assert round_trip(column(array)).column(0).to_pylist() == [None, "a"]


def test_depth_is_limited():
    data_type, value = pa.int8(), 1
    for _ in range(60):
        data_type, value = pa.list_(data_type), [value]
    assert round_trip(column([value], data_type)).column(0).to_pylist() == [value]
    with pytest.raises(spill.UnsupportedTypeError, match=r"'value'.*60 levels"):
        spill.encode_rows(column([[value]], pa.list_(data_type)))


def test_max_bytes_gives_every_row_or_none():
    batch = pa.record_batch({"x": range(100)})
    rows = spill.encode_rows(batch)
    for max_bytes in range(800):
        with pytest.raises(spill.SizeLimitError):
            spill.decode_rows(rows, batch.schema, max_bytes=max_bytes)
    assert spill.decode_rows(rows, batch.schema, max_bytes=830).equals(batch)
