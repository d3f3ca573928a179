import numpy as np
import pyarrow as pa
import pytest

import spill

ROWS = 200_000


def numbers():
    keys = np.random.default_rng(1).permutation(ROWS)
    payload = pa.FixedSizeListArray.from_arrays(np.repeat(keys, 16), 16)
    return spill.scan(pa.table({"key": keys, "payload": payload}))


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(
    "step",
    [
        lambda plan: plan.sort("key"),
        lambda plan: plan.join(numbers(), "key", suffix="_right"),
        lambda plan: plan.group_by("key").aggregate(payload=("first", "payload")),
    ],
    ids=["sort", "join", "group"],
)
@pytest.mark.sampled(2)
@pytest.mark.heavy
def test_disk_is_freed_behind_the_last_reading(step, threads, spill_dir):
    keys, late_bytes = [], None
    with spill.MemoryManager("8MB", spill_dir=spill_dir) as memory:
        options = {"memory": memory, "threads": threads, "lazy": "never", "ordered": False}
        for batch in step(numbers()).to_reader(**options):
            keys += batch["key"].to_pylist()
            assert batch["payload"].flatten().to_pylist()[::16] == keys[-len(batch) :]
            if late_bytes is None and len(keys) > 0.8 * ROWS:
                late_bytes = memory.report().disk_bytes
        peak_bytes = memory.report().peak_disk_bytes
    assert sorted(keys) == list(range(ROWS))
    assert late_bytes < peak_bytes / 2
