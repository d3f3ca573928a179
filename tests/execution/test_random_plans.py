"""Random plans over random schemas, against the plain reference, whenever they spill."""

import random

import numpy as np
import pyarrow as pa
import pytest

import spill
from spill.runtime import policy
from spill.runtime.job import Job
from support.plans import collect, force_spills
from support.random_plans import Case
from support.values import rows_of


@pytest.fixture
def harass(monkeypatch):
    """Gives jobs batches of a few rows, and has everything spill at random moments."""

    def start(memory, rng, chance):
        obtain = Job.obtain

        def obtain_after_spills(job, *arguments):
            if rng.random() < chance:
                force_spills(memory)
            return obtain(job, *arguments)

        monkeypatch.setattr(policy, "BATCH_BYTES_RANGE", (rng.choice([500, 3000]),) * 2)
        monkeypatch.setattr(Job, "obtain", obtain_after_spills)
        return lambda progress: force_spills(memory) if rng.random() < chance else None

    return start


@pytest.mark.parametrize("seed", range(200))
@pytest.mark.sampled(9)
def test_rows_and_their_order_are_the_references(seed, manager, harass):
    case, rng = Case(seed), random.Random(seed)
    memory = manager("400MB")
    result = collect(case.plan, memory)
    assert result.schema.equals(case.plan.schema, check_metadata=True)
    assert rows_of(result) == case.rows
    assert memory.report().spilled_bytes == 0

    options = {
        "lazy": rng.choice(["auto", "always", "never"]),
        "spill_codec": rng.choice(["auto", "none", "lz4", "zstd", "snappy"]),
        "threads": rng.randint(1, 3),
        "progress": harass(memory, rng, rng.choice([0.05, 0.5])),
    }
    assert rows_of(collect(case.plan, memory, **options)) == case.rows


def test_the_harassment_makes_one_spill_and_recursive_ones(manager, harass, tmp_path):
    table = pa.table({"k": np.arange(3000)})
    plans = [
        spill.scan(table).join(table, on="k"),
        spill.scan(table).group_by("k").aggregate(n="count"),
    ]
    memory = manager("400MB")
    harass(memory, random.Random(0), 0.5)
    # On several threads, which call meets which draw would vary.
    options = {"memory": memory, "ordered": False, "overwrite": True, "threads": 1}
    for plan in plans:
        stats = plan.write(tmp_path / "out.arrow", **options)
        assert stats.spilled_bytes > 2 * table.nbytes
        assert stats.runs > 16
