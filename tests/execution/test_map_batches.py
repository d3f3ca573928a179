import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spill
from support.plans import collect

TABLE = pa.table({"id": np.arange(30_000), "text": ["a b", "c"] * 15_000})
WORDS = pa.schema({"words": pa.list_(pa.string())})


def test_a_function_of_some_columns_adds_its_own():
    def words(batch):
        seen.append((batch.column_names, len(batch)))
        return {"words": [text.split() for text in batch["text"].to_pylist()]}

    seen = []
    plan = spill.scan(TABLE).map_batches(words, columns="text", schema=WORDS, batch_rows=500)
    assert "map text through words" in plan.explain()
    assert collect(plan).equals(TABLE.append_column("words", pc.split_pattern(TABLE["text"], " ")))
    assert max(seen) == (["text"], 500)


def test_a_function_of_whole_batches_gives_any_rows():
    plan = spill.scan(TABLE).map_batches(lambda batch: batch.filter(pc.field("id") > 20_000))
    assert collect(plan.limit(5), "25MB").equals(TABLE[20_001:20_006])


@pytest.mark.parametrize(
    ("options", "fewest", "most"),
    [({}, 1, 1), ({"threads": 3}, 2, 3), ({"threads": 3, "memory": "2MB"}, 1, 1)],
)
def test_a_class_is_made_for_each_caller_that_memory_allows(options, fewest, most, manager):
    class Model:
        def __init__(self):
            made.append(self)
            self.is_busy = False

        def __call__(self, batch):
            assert not self.is_busy
            self.is_busy = True
            time.sleep(0.01)
            self.is_busy = False
            return batch

    made, table = [], pa.concat_tables([TABLE] * 4).combine_chunks()
    plan = spill.scan(table).map_batches(Model, **options)
    assert collect(plan, manager("6MB"), threads=4).equals(table)
    assert fewest <= len(made) <= most


def test_a_function_may_reuse_its_buffer():
    def negated(batch):
        return {"id": np.negative(batch["id"].to_numpy(), out=buffer[: len(batch)])}

    buffer, options = np.empty(100, np.int64), {"batch_rows": 100, "threads": 1}
    plan = spill.scan(TABLE).select("id").map_batches(negated, **options)
    assert np.array_equal(collect(plan)["id"], -np.arange(len(TABLE)))


def test_its_own_memory_counts():
    plan = spill.scan(TABLE).map_batches(lambda batch: batch, memory="1GB")
    with pytest.raises(spill.MemoryLimitError, match=r"the function <lambda>.*GB would do"):
        collect(plan)


@pytest.mark.parametrize("kind", [KeyError, FileNotFoundError, pa.ArrowInvalid])
def test_its_exception_reaches_the_caller_with_its_traceback(kind, tmp_path):
    def tokenize(batch):
        raise kind("no vocabulary")

    with pytest.raises(kind, match="no vocabulary") as caught:
        spill.scan(TABLE).map_batches(tokenize).sort("id").write(f"{tmp_path}/out/")
    assert (type(caught.value), caught.traceback[-1].name) == (kind, "tokenize")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: None, "it is a NoneType"),
        (lambda batch: batch, r"its columns are \['text'\], not the \['words'\]"),
        (lambda batch: {"words": batch["text"]}, "'words' is string, not list"),
        (lambda batch: {"words": [[]]}, "it has 1 rows for"),
        (lambda batch: {"words": ["abc"] * len(batch)}, "'words' is not list.* from string"),
        (lambda batch: next(iter([])), "raised StopIteration"),
    ],
)
def test_a_wrong_result_is_a_clear_error(function, message):
    with pytest.raises(spill.ExpressionError, match=message):
        collect(spill.scan(TABLE).map_batches(function, columns="text", schema=WORDS))


def mapped(values, data_type):
    plan, schema = spill.scan(TABLE[:2]), pa.schema({"x": data_type})
    return collect(plan.map_batches(lambda _: {"x": values}, columns="id", schema=schema))["x"]


def test_a_fraction_is_not_cut_to_an_integer():
    with pytest.raises(spill.ExpressionError, match=r"1\.9.* truncated"):
        mapped([{"a": [1]}, {"a": [1.9]}], pa.struct({"a": pa.list_(pa.int32())}))
    assert mapped([1.0, 2], pa.int8()).to_pylist() == [1, 2]


@pytest.mark.parametrize(
    ("shape", "data_type"),
    [
        ((2, 6), pa.list_(pa.float32(), 6)),
        ((2, 6), pa.list_(pa.float32())),
        ((2, 2, 3), pa.large_list(pa.list_(pa.float32(), 3))),
        ((2, 2, 3), pa.fixed_shape_tensor(pa.float32(), [2, 3])),
    ],
)
def test_a_model_may_return_a_matrix(shape, data_type):
    values = np.arange(12, dtype=np.float32).reshape(shape)[::-1]
    found = mapped(values, data_type)
    assert found.type == data_type
    assert np.reshape(found.to_pylist(), shape).tolist() == values.tolist()
    with pytest.raises(spill.ExpressionError, match="its column 'x' is not"):
        mapped(values.reshape(2, 3, 2), pa.list_(pa.float32(), 6))
