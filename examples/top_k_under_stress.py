"""The operator of `top_k.py`, under the stress harness.

spill-stress run --operator examples/top_k_under_stress.py:TOP_THREE
"""

import contextlib
import runpy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

import spill
from spill_stress import Operator

TopK = runpy.run_path(str(Path(__file__).with_name("top_k.py")))["TopK"]


def run(batches: pa.RecordBatchReader, memory: spill.MemoryManager) -> Iterator[pa.Table]:
    with contextlib.closing(TopK(batches.schema, "user", "score", 3, memory)) as top:
        for batch in batches:
            top.add(batch)
        yield from top.results()


def expected(table: pa.Table) -> pa.Table:
    ordered = table.sort_by([("user", "ascending"), ("score", "descending")])
    users = ordered["user"].to_numpy()
    # A row is among its user's best three if the row three places up is another user's.
    return ordered.filter(users != np.append([-1] * 3, users)[: len(users)])


def make_input(rng: np.random.Generator, nbytes: int) -> pa.Table:
    rows = nbytes // 16
    return pa.table({"user": rng.integers(0, rows // 4 + 1, rows), "score": rng.random(rows)})


TOP_THREE = Operator(run=run, expected=expected, make_input=make_input)
