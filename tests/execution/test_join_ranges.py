"""A join does not read the groups of one side that lie beyond all the other's keys."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spill
from spill.sources import dataset
from support.files import write_file
from support.plans import collect

IDS = np.arange(1000)
with_statistics = pytest.mark.parametrize("suffix", [".parquet", ".spill"])


@pytest.fixture
def groups_read(monkeypatch):
    groups, batches = [], dataset.GroupRead.batches

    def noted(read, stretches, start):
        groups.append(start // 100)
        return batches(read, stretches, start)

    monkeypatch.setattr(dataset.GroupRead, "batches", noted)
    return groups


def ten_groups(path, keys):
    columns = {"items": [[i] for i in IDS], "key": keys, "id": IDS}
    return spill.scan(write_file(path, pa.table(columns), 100))


def ids_of(plan, **options):
    return collect(plan, **options)["id"].to_pylist()


@with_statistics
@pytest.mark.parametrize("lazy", ["always", "never"])
@pytest.mark.parametrize("how", ["inner", "semi", "right", "left", "full", "anti"])
@pytest.mark.sampled(5)
def test_groups_are_skipped_unless_their_rows_are_kept(how, lazy, suffix, tmp_path, groups_read):
    right = pa.Table.from_batches(
        pa.record_batch({"key": pa.array(keys, pa.int64())}) for keys in ([500], [None], [399, 450])
    )
    plan = ten_groups(tmp_path / f"t{suffix}", IDS).join(right, on="key", how=how)
    matched = [399, 450, 500]
    expected = {
        "right": [*matched, None],
        "left": [*IDS],
        "full": [*IDS, None],
        "anti": [i for i in IDS if i not in matched],
    }
    assert ids_of(plan, lazy=lazy) == expected.get(how, matched)
    # The first group is chosen before the job starts.
    assert groups_read == ([*range(10)] if how in ("left", "full", "anti") else [0, 3, 4, 5])


@with_statistics
@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (pa.array(IDS, pa.int16()), pa.array([700, 2**40])),
        (pa.array(IDS, pa.uint32()), pa.array([-5, 700], pa.int16())),
        (pa.array(IDS, pa.timestamp("ms")), pa.array([700], pa.timestamp("ms"))),
        (pa.array(IDS.astype("i4"), pa.date32()), pa.array([700], pa.date32())),
        (pa.array(IDS).dictionary_encode(), pa.array([700])),
    ],
    ids=lambda array: str(array.type),
)
@pytest.mark.sampled(3)
def test_no_type_of_key_loses_a_match(stored, wanted, suffix, tmp_path):
    plan = ten_groups(tmp_path / f"t{suffix}", stored).join(pa.table({"key": wanted}), on="key")
    assert ids_of(plan) == [700]


def test_skipping_does_not_change_which_rows_come_first(tmp_path):
    left, right = ten_groups(tmp_path / "t.parquet", IDS), pa.table({"key": [240, 260, 900]})
    assert ids_of(left.limit(250).join(right, on="key")) == [240]
    assert ids_of(left.filter(pc.field("id") >= 5).limit(250).join(right, on="key")) == [240]


def test_a_plan_that_is_used_again_reads_everything_again(tmp_path):
    left = ten_groups(tmp_path / "t.parquet", IDS)
    assert ids_of(left.join(pa.table({"key": [950]}), on="key")) == [950]
    assert ids_of(left) == [*IDS]
