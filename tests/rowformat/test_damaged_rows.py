import pyarrow as pa
import pytest

import spill
from support.guard_page import guarded_rows
from support.random_data import seeded_batch
from support.reference_codec import varint

INTS, TEXT = pa.list_(pa.int64()), pa.string()
BILLION = varint(10**9).hex()


def decode(data_type, row, **options):
    rows = guarded_rows([bytes.fromhex(row)])
    return spill.decode_rows(rows, pa.schema({"value": data_type}), **options)


@pytest.mark.usefixtures("each_varint_path")
@pytest.mark.parametrize(
    ("data_type", "row"),
    [
        pytest.param(pa.int64(), "", id="empty"),
        pytest.param(pa.int64(), "01 01", id="bytes left over"),
        pytest.param(pa.int64(), "81 00", id="overlong varint"),
        pytest.param(pa.int64(), "80 00", id="overlong null"),
        pytest.param(pa.int64(), "81" + "80" * 8 + "02", id="over 65 bits"),
        pytest.param(pa.int64(), "80" * 10 + "01", id="eleven bytes"),
        pytest.param(pa.int8(), "81 02", id="too large for its width"),
        pytest.param(
            pa.list_(pa.int8()), "64 00 8102" + "01" * 99, id="too large, in a long array"
        ),
        pytest.param(INTS, "64 00 8100" + "01" * 99, id="overlong, in a long array"),
        pytest.param(pa.bool_(), "03", id="third truth value"),
        pytest.param(pa.null(), "01", id="value of the null type"),
        pytest.param(pa.float32(), "7FC00001 02", id="bad NaN selector"),
        pytest.param(pa.float32(), "7FC00001", id="missing NaN selector"),
        pytest.param(pa.decimal128(10), "02 01 00", id="padded decimal"),
        pytest.param(pa.decimal128(2), "02 01 7F", id="beyond the precision"),
        pytest.param(TEXT, "01 FF", id="not UTF-8"),
        pytest.param(TEXT, "81 00 41", id="overlong length"),
        pytest.param(TEXT, BILLION + "41", id="string of a gigabyte"),
        pytest.param(INTS, BILLION + "00 01", id="PLAIN of a billion"),
        pytest.param(INTS, BILLION + "02 01", id="RAW of a billion"),
        pytest.param(INTS, BILLION + "01 05 01", id="runs too short"),
        pytest.param(INTS, "02 01 03 01", id="run too long"),
        pytest.param(INTS, "01 01 8000 01 01 01", id="empty run"),
        pytest.param(INTS, "01 03 01", id="unknown encoding"),
        pytest.param(
            INTS, varint(2**31).hex() + "01" + varint(2**31).hex() + "00", id="too many items"
        ),
        pytest.param(pa.list_(TEXT), "01 01 01 0141", id="runs of strings"),
        pytest.param(pa.list_(pa.bool_()), "01 02 01", id="RAW bools"),
        pytest.param(pa.list_(pa.int8(), 2), "01 02 01", id="wrong fixed size"),
        pytest.param(pa.struct({"x": pa.int8()}), "02 01", id="bad struct tag"),
        pytest.param(pa.map_(TEXT, TEXT), "01 00 0141 8000", id="keys without values"),
        pytest.param(pa.map_(TEXT, TEXT), "01 00 00 01 00 0141", id="null key"),
        pytest.param(
            pa.sparse_union([pa.field("a", pa.int8())]), "01 05 00", id="no such union field"
        ),
    ],
)
def test_damage_is_a_typed_error(data_type, row):
    with pytest.raises(spill.CorruptDataError):
        decode(data_type, row)


def test_a_valid_bomb_is_refused_before_allocating():
    before = pa.system_memory_pool().total_bytes_allocated()
    with pytest.raises(spill.SizeLimitError, match="max_bytes"):
        decode(INTS, BILLION + "01" + BILLION + "00")
    assert pa.system_memory_pool().total_bytes_allocated() - before < 10_000


def test_null_tensors_count_at_their_full_size():
    with pytest.raises(spill.SizeLimitError):
        decode(pa.list_(pa.float64(), 10**9), "00")


def test_max_bytes_is_the_callers_to_choose():
    row = varint(1000).hex() + "01" + varint(1000).hex() + "03"
    assert decode(INTS, row, max_bytes=9000).column(0).to_pylist() == [[1] * 1000]
    with pytest.raises(spill.SizeLimitError):
        decode(INTS, row, max_bytes=7000)


def test_values_that_arrow_calls_invalid_can_be_let_through():
    assert decode(TEXT, "01 FF", validate=False).column(0).cast(pa.binary()).to_pylist() == [
        b"\xff"
    ]


def test_offsets_outside_the_buffer():
    offsets = pa.array([0, 1000, 1], pa.int64()).buffers()[1]
    rows = pa.Array.from_buffers(pa.large_binary(), 2, [None, offsets, pa.py_buffer(b"\1")])
    with pytest.raises(spill.CorruptDataError, match="row 0"):
        spill.decode_rows(rows, pa.schema({"value": pa.int8()}))


@pytest.mark.parametrize("seed", range(40))
def test_every_truncation_is_noticed(seed):
    batch = seeded_batch(seed)[:1]
    for row in spill.encode_rows(batch).to_pylist():
        for size in range(max(len(row) - 200, 0), len(row)):
            with pytest.raises(spill.CorruptDataError):
                spill.decode_rows(guarded_rows([row[:size]]), batch.schema)
