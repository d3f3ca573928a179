import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    from support.spark import session

    yield (made := session(tmp_path_factory.mktemp("warehouse")))
    made.stop()


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Each column has nulls, at every depth. Some ids are on only one side."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("tables")

    def maybe(value):
        return None if rng.random() < 0.15 else value

    def numbers():
        return maybe([maybe(int(n)) for n in rng.integers(0, 3, rng.integers(0, 4))])

    docs = [
        {
            "id": number,
            "key": maybe(int(rng.integers(0, 7))),
            "lang": maybe(["en", "de", "it's"][number % 3]),
            "score": maybe([float("nan"), -0.0, 0.25, 0.75][number % 4]),
            "tokens": numbers(),
            "meta": maybe({"source": maybe(f"s{number % 5}"), "spans": numbers()}),
            "tags": maybe([(f"t{n}", numbers()) for n in range(number % 3)]),
        }
        for number in range(120)
    ]
    schema = pa.Table.from_pylist([row | {"tags": None} for row in docs]).schema
    schema = schema.set(6, pa.field("tags", pa.map_(pa.string(), pa.list_(pa.int64()))))
    schema = schema.set(1, pa.field("key", pa.int32()))
    (folder / "docs").mkdir()
    for part in range(2):
        table = pa.Table.from_pylist(docs[part::2], schema)
        pq.write_table(table, folder / "docs" / f"{part}.parquet", row_group_size=25)
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(rng.random(400, np.float32)), 4)
    pq.write_table(pa.table({"id": range(70, 170), "vector": vectors}), folder / "vectors.parquet")
    return {"docs": folder / "docs", "vectors": folder / "vectors.parquet"}
