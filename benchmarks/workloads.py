"""The reference workloads: seeded synthetic tables that the performance targets are stated on.

    python -m benchmarks.workloads NAME GIGABYTES OUTPUT [--seed N]

OUTPUT ends in .parquet (Snappy, or zstd for text; row groups of about 64 MB) or .arrow (IPC file,
batches of about 8 MB). GIGABYTES is the size as Arrow arrays. Every table has `id` (0..n-1) and
`key` (random int64); `id` joins any two of them.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

Rng = np.random.Generator
BATCH_BYTES = 8_000_000
BATCHES_PER_ROW_GROUP = 8
WORDS = pa.array([f"{stem}_{n}" for stem in ("click", "view", "cart", "q") for n in range(250)])


def _offsets(lengths: np.ndarray) -> pa.Array:
    return pa.array(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32))


def _lists(rng: Rng, rows: int, longest: int, values: Callable[[int], pa.Array]) -> pa.Array:
    lengths = rng.integers(0, longest + 1, rows)
    nulls = rng.random(rows) < 0.02
    lengths[nulls] = 0
    items = values(int(lengths.sum()))
    return pa.ListArray.from_arrays(_offsets(lengths), items, mask=pa.array(nulls))


def _words(rng: Rng, count: int) -> pa.Array:
    return WORDS.take(rng.integers(0, len(WORDS), count))


def embeddings(rng: Rng, rows: int) -> dict[str, pa.Array]:
    """A 768-float embedding per row: wide and incompressible."""
    values = pa.array(rng.standard_normal(rows * 768, dtype=np.float32))
    return {
        "score": pa.array(rng.random(rows)),
        "source": _words(rng, rows),
        "embedding": pa.ListArray.from_arrays(_offsets(np.full(rows, 768)), values),
    }


def nested(rng: Rng, rows: int) -> dict[str, pa.Array]:
    """Training samples: token ids, an event history, a feature map and a sparse vector."""

    def tokens(count: int) -> pa.Array:
        return pa.array((50_000 ** rng.random(count)).astype(np.int32))

    def events(count: int) -> pa.Array:
        fields = {
            "age": pa.array(rng.integers(0, 86_400, count)),
            "kind": _words(rng, count),
            "weight": pa.array(rng.random(count, np.float32), mask=rng.random(count) < 0.1),
            "items": _lists(rng, count, 6, lambda n: pa.array(rng.integers(0, 5_000, n))),
        }
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))

    def sparse(count: int) -> pa.Array:
        return pa.array(rng.random(count), mask=rng.random(count) < 0.95)

    sizes = rng.integers(0, 13, rows)
    entries = int(sizes.sum())
    names = WORDS.take(np.arange(entries) % len(WORDS))
    counts = _lists(rng, entries, 6, lambda n: pa.array(rng.integers(-100, 100, n)))
    return {
        "score": pa.array(rng.random(rows)),
        "tokens": _lists(rng, rows, 128, tokens),
        "events": _lists(rng, rows, 16, events),
        "features": pa.MapArray.from_arrays(_offsets(sizes), names, counts),
        "sparse": _lists(rng, rows, 64, sparse),
    }


def flat(rng: Rng, rows: int) -> dict[str, pa.Array]:
    """Narrow scalar rows, where a lazy payload gives no advantage."""
    return {
        "score": pa.array(rng.random(rows)),
        "user": pa.array(rng.integers(0, 20_000_000, rows)),
        "quantity": pa.array(rng.integers(1, 50, rows, dtype=np.int32)),
        "source": _words(rng, rows),
    }


@functools.cache
def vocabulary() -> pa.Array:
    rng = np.random.default_rng(0)
    offsets = _offsets(rng.integers(2, 11, 50_000))
    letters = rng.integers(ord("a"), ord("z") + 1, offsets[-1].as_py(), np.uint8)
    return pa.StringArray.from_buffers(50_000, offsets.buffers()[1], pa.py_buffer(letters))


def text(rng: Rng, rows: int) -> dict[str, pa.Array]:
    """Documents of a few hundred words, some far longer, with a natural language's frequencies."""
    lengths = rng.lognormal(5.3, 0.8, rows).astype(np.int64) + 1
    words = vocabulary().take((50_000 ** rng.random(int(lengths.sum()))).astype(np.int64))
    documents = pc.binary_join(pa.ListArray.from_arrays(_offsets(lengths), words), " ")
    return {"source": _words(rng, rows), "text": documents}


WORKLOADS = {make.__name__: make for make in (embeddings, nested, flat, text)}


def batches(name: str, gigabytes: float, seed: int = 0) -> Iterator[pa.RecordBatch]:
    """Stream the named workload in batches of about 8 MB."""
    make = WORKLOADS[name]
    sample = pa.record_batch(make(np.random.default_rng(0), 1000))
    rows = int(BATCH_BYTES / (sample.nbytes / 1000 + 16))
    rng = np.random.default_rng(seed)
    for index in range(max(1, round(gigabytes * 1e9 / BATCH_BYTES))):
        ids = np.arange(index * rows, (index + 1) * rows)
        keys = rng.integers(-(2**62), 2**62, rows)
        yield pa.record_batch({"id": ids, "key": keys, **make(rng, rows)})


def write(name: str, gigabytes: float, path: str, seed: int = 0) -> None:
    """Write the named workload as Parquet or Arrow IPC, by the path's extension."""
    first = next(batches(name, 0, seed))
    reader = pa.RecordBatchReader.from_batches(first.schema, batches(name, gigabytes, seed))
    if path.endswith(".arrow"):
        with pa.ipc.new_file(path, first.schema) as writer:
            for batch in reader:
                writer.write_batch(batch)
        return
    with pq.ParquetWriter(
        path,
        first.schema,
        compression="zstd" if name == "text" else "snappy",
        data_page_version="2.0",
    ) as writer:
        while group := list(itertools.islice(reader, BATCHES_PER_ROW_GROUP)):
            table = pa.Table.from_batches(group)
            writer.write_table(table, row_group_size=table.num_rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("gigabytes", type=float)
    parser.add_argument("output")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    write(args.name, args.gigabytes, args.output, args.seed)
