"""Files that version 1 of each format wrote. They must open for ever, so never write them again."""

import datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import spill
from support.plans import collect
from support.values import assert_same

GOLDEN = Path(__file__).parents[2] / "golden"
_CHOICES = pa.array([0, 1, 0], pa.int8())
BATCH = pa.record_batch(
    {
        "null": pa.nulls(3),
        "bool": [True, None, False],
        "int": [-(2**63), None, 300],
        "uint": pa.array([2**64 - 1, None, 0], pa.uint64()),
        "float": pa.array([float("nan"), None, -0.0], pa.float32()),
        "decimal": pa.array([Decimal("-1.29"), None, 10**30], pa.decimal128(38, 2)),
        "date": [datetime.date(2026, 1, 1), None, datetime.date(1969, 1, 1)],
        "interval": [pa.MonthDayNano([1, 2, 3]), None, pa.MonthDayNano([0, 0, -1])],
        "text": ["é", None, ""],
        "view": pa.array(["too long to be inlined", None, "short"], pa.string_view()),
        "uuid": pa.array([bytes(range(16)), None, bytes(16)], pa.uuid()),
        "vector": pa.array([[1.0, 2.0], None, [3.0, None]], pa.list_(pa.float32(), 2)),
        "sparse": [[None] * 50 + [99], None, []],
        "struct": [{"a": [1, 2], "b": "x"}, None, {"a": None, "b": None}],
        "map": pa.array([{"k": 1}, None, {}], pa.map_(pa.string(), pa.int32())),
        "union": pa.UnionArray.from_sparse(
            _CHOICES, [pa.array([1, 2, None]), pa.array(list("abc"))]
        ),
        "runs": pa.RunEndEncodedArray.from_arrays([2, 3], ["x", None]),
        "size": pa.DictionaryArray.from_arrays([1, None, 0], ["small", "large"], ordered=True),
    }
)


def test_rows():
    rows = [bytes.fromhex(line) for line in (GOLDEN / "rows-v1.hex").read_text().split()]
    assert_same(spill.decode_rows(pa.array(rows), BATCH.schema), BATCH)
    assert spill.encode_rows(BATCH).to_pylist() == rows


def test_a_packed_column():
    unpacked = spill.unpack(pa.ipc.open_file(GOLDEN / "packed-v1.arrow").get_batch(0))
    assert_same(unpacked, BATCH)
    assert unpacked["size"].equals(BATCH["size"])


def test_blocks_in_each_codec():
    batches = list(spill.decode_blocks((GOLDEN / "blocks-v1.bin").read_bytes(), BATCH.schema))
    assert_same(pa.Table.from_batches(batches), pa.Table.from_batches([BATCH] * 4))


def test_a_spill_file():
    table = pa.Table.from_batches([BATCH] * 2)
    for name in ("table-v1.spill", "table-v1-zstd.spill"):
        assert_same(found := collect(plan := spill.scan(GOLDEN / name)), table)
        assert found["size"].chunk(0).dictionary.equals(BATCH["size"].dictionary)
        assert collect(plan.filter(pc.field("int") > 299))["text"].to_pylist() == ["", ""]
        with spill.open_reader(GOLDEN / name) as reader:
            reader.set_read_schema(predicate=pc.field("text") > "é")
            assert (reader.next_batch(), reader.metrics.skipped_rows) == (None, 6)
