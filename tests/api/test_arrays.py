import datetime
import decimal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import spill
from support.plans import workload

INTS = pa.list_(pa.int32())


def converted(array, **options):
    """Each is a slice, so that no offset is zero."""
    whole = pa.concat_arrays([array, array])
    return spill.to_numpy(pa.record_batch({"x": whole[len(array) :]}), **options)["x"]


def as_rows(value):
    if isinstance(value, spill.Ragged):
        items = as_rows(value.values)
        return [items[a:b] for a, b in zip(value.offsets, value.offsets[1:], strict=False)]
    if isinstance(value, dict):
        rows = zip(*map(as_rows, value.values()), strict=True)
        return [dict(zip(value, row, strict=True)) for row in rows]
    return value.tolist() if isinstance(value, np.ndarray) else value


def filled(value, data_type):
    if pa.types.is_map(data_type):
        return [{"key": k, "value": filled(v, data_type.item_type)} for k, v in value or []]
    if pa.types.is_list(data_type):
        return [filled(each, data_type.value_type) for each in value or []]
    if pa.types.is_struct(data_type):
        return {f.name: filled((value or {}).get(f.name), f.type) for f in data_type}
    return -1 if value is None and data_type != pa.string() else value


def test_nested_rows_keep_their_values():
    table = pa.concat_tables([workload("nested", 1)[:150]] * 2)[7:]
    expected = [filled(row, pa.struct(table.schema)) for row in table.to_pylist()]
    assert as_rows(spill.to_numpy(table, fill=-1)) == expected


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([1, None], pa.uint16()), np.array([1, 0], np.uint16)),
        (pa.array([True, None]), np.array([True, False])),
        (pa.array([1.5, None], pa.float16()), np.array([1.5, 0], np.float16)),
        (pa.array([decimal.Decimal("1.25")]), np.array([1.25])),
        (pa.array([datetime.date(1970, 1, 3)]), np.array([2], np.int32)),
        (pa.array([5, None], pa.timestamp("ms", "UTC")), np.array([5, 0])),
        (pa.array([7, 7, 8]).dictionary_encode(), np.array([7, 7, 8])),
        (pa.RunEndEncodedArray.from_arrays([2, 3], [7, 8]), np.array([7, 7, 8])),
        (pa.Bool8Array.from_numpy(np.array([True, False])), np.array([True, False])),
        (pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), np.array([[1, 2], [0, 0]], np.int8)),
        (pa.array([[[1], [2]]], pa.list_(pa.list_(pa.int64(), 1), 2)), np.array([[[1], [2]]])),
        (pa.array([], pa.list_(pa.int64(), 3)), np.empty((0, 3), np.int64)),
    ],
)
def test_numbers(array, expected):
    np.testing.assert_array_equal(found := converted(array, fill=0), expected, strict=True)
    assert found.flags.writeable


@pytest.mark.parametrize(("permutation", "axes"), [(None, "nabc"), ([2, 0, 1], "ncab")])
def test_a_tensor_keeps_its_shape(permutation, axes):
    """By Arrow's specification. pyarrow's own conversion scrambles a cycle of three axes."""
    data_type = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=permutation)
    array = data_type.wrap_array(pa.FixedSizeListArray.from_arrays(np.arange(48), 24))
    expected = np.einsum(f"nabc->{axes}", np.arange(48).reshape(2, 2, 3, 4))
    np.testing.assert_array_equal(converted(array), expected, strict=True)


@pytest.mark.parametrize("data_type", [pa.string(), pa.large_string(), pa.string_view()])
def test_strings_come_as_lists(data_type):
    assert converted(pa.array(["é", None], data_type)) == ["é", None]
    assert converted(pa.array([["a"], [], ["b", "c"]], pa.list_(data_type)), pad=0, pad_to=1) == [
        ["a"],
        [],
        ["b", "c"],
    ]


@pytest.mark.parametrize("data_type", [INTS, pa.large_list(pa.int32()), pa.list_view(pa.int32())])
def test_lists_are_ragged_or_padded(data_type):
    array = pa.array([[1, 2], None, [3]], data_type)
    assert [each.tolist() for each in converted(array)] == [[1, 2, 3], [0, 2, 2, 3]]
    assert converted(array, pad=-1).tolist() == [[1, 2], [-1, -1], [3, -1]]
    found = converted(array, pad={"x": 0}, pad_to=3)
    np.testing.assert_array_equal(found, np.int32([[1, 2, 0], [0] * 3, [3, 0, 0]]), strict=True)


def test_padding_reaches_into_lists_and_structs():
    assert converted(pa.array([[[1], [2, 3]], []]), pad=0).tolist() == [
        [[1, 0], [2, 3]],
        [[0, 0]] * 2,
    ]
    found = converted(pa.array([{"a": [{"n": 1, "s": "x"}]}, None]), pad=9, pad_to=2)["a"]
    assert (found["n"].tolist(), found["s"]) == ([[1, 9], [9, 9]], [["x"], []])


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (pa.array([1, None]), {}, r"'x' has a null.*fill=\{'x': 0\}"),
        (pa.array([[1.0, None]]), {"pad": 0}, "'x' has a null"),
        (pa.array([1, None]), {"fill": float("nan")}, "fill is nan, but column 'x' has int64"),
        (pa.array([[1]], pa.list_(pa.uint8())), {"pad": -100}, "pad is -100.*uint8"),
        (pa.array([[1, 2]]), {"pad": 0, "pad_to": 1}, "a list of 2, and pad_to is 1"),
        (pa.array([[1]]), {"pad_to": 1}, "pad_to needs pad"),
        (pa.array([1]), {"fill": "x"}, "fill cannot be 'x'"),
        (pa.array([1]), {"fill": {"y": 0}}, "in fill, .*'y'"),
    ],
)
def test_mistakes(array, options, message):
    with pytest.raises(spill.PlanError, match=message):
        converted(array, **options)


def test_spill_does_not_import_torch():
    program = (
        "import sys; sys.modules['torch'] = None; from spill import *; import pyarrow as pa\n"
        "print(to_numpy(scan(pa.table({'x': [1]})).head()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"{'x': array([1])}\n"


def test_rare_layouts():
    assert converted(pa.array([[("a", None)]] * 2, pa.map_(pa.string(), pa.null()))).values == {
        "key": ["a", "a"],
        "value": [None, None],
    }
    views = pa.array([["a"], None], pa.list_(pa.string_view(), 1))
    assert converted(views) == [["a"], [None]]
    assert converted(pa.DictionaryArray.from_arrays([0, None], views.values[:1])) == ["a", None]
    runs = pa.RunEndEncodedArray.from_arrays([2], [7])
    masked = pa.StructArray.from_arrays([runs], ["n"], mask=pa.array([False, True]))
    assert converted(masked, fill=0)["n"].tolist() == [7, 0]
    tensors = pa.fixed_shape_tensor(pa.int8(), [2, 3], permutation=[0, 1])
    empty = pa.table({"x": pa.chunked_array([], tensors)})
    assert spill.to_numpy(empty)["x"].shape == (0, 2, 3)
    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])
    with pytest.raises(spill.UnsupportedTypeError, match="'x' has a union"):
        converted(pa.StructArray.from_arrays([union], ["n"]))
