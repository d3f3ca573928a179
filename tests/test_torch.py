"""With real loaders, workers and process groups. `make test-torch` installs what these need."""

import copy
import itertools
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import spill
from support.files import write_file
from support.plans import collect, workload

torch = pytest.importorskip("torch", reason="run make test-torch")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
DataLoader, Dataset = torch.utils.data.DataLoader, spill.torch.Dataset

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
]
ROWS, EXAMPLE = 1001, Path(__file__).parents[1] / "examples/training_loop.py"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    ids = np.arange(ROWS)
    columns = {
        "id": ids,
        "vector": pa.FixedSizeListArray.from_arrays(ids.repeat(3).astype(np.float32), 3),
        "tokens": [[each] * (each % 4) for each in ids],
        "name": [f"row {each}" for each in ids],
    }
    return spill.scan(
        write_file(tmp_path_factory.mktemp("in") / "t.parquet", pa.table(columns), 200)
    )


def ids_of(batches):
    return [batch["id"].tolist() for batch in batches]


def loaded(dataset, workers=0, **options):
    return ids_of(DataLoader(dataset, batch_size=None, num_workers=workers, **options))


def test_a_batch_is_a_dict_of_tensors(plan):
    batch = next(iter(DataLoader(Dataset(plan, batch_rows=4), batch_size=None, num_workers=1)))
    assert batch["vector"].equal(torch.arange(4.0)[:, None].expand(4, 3))
    assert batch["tokens"].values.tolist() == [1, 2, 2, 3, 3, 3]
    assert batch["tokens"].offsets.tolist() == [0, 0, 1, 3, 6]
    assert batch["name"] == ["row 0", "row 1", "row 2", "row 3"]
    padded = next(iter(Dataset(plan, batch_rows=3, pad={"tokens": -1})))
    assert padded["tokens"].tolist() == [[-1, -1], [1, -1], [2, 2]]
    assert list(Dataset(plan, batch_rows=1000, transform=len)) == [1000, 1]


def test_tensors_of_any_kind_cross_from_a_worker():
    columns = {"flag": [True] * 3, "none": pa.array([[]] * 3, pa.list_(pa.int8())), "x": [0.5] * 3}
    batches = [
        next(iter(DataLoader(Dataset(pa.table(columns), batch_rows=3, pad=0), None, num_workers=n)))
        for n in (0, 1)
    ]
    torch.testing.assert_close(*batches)
    text = Dataset(pa.table({"name": ["a"]}), batch_rows=1)
    assert list(DataLoader(text, None, num_workers=1)) == [{"name": ["a"]}]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("condition", [None, "id % 7 > 0"])
def test_each_row_comes_once_in_as_many_steps_on_every_rank(plan, workers, condition):
    """Without the filter, one rank's rows are just enough for ten batches, and the other's not."""
    plan = plan.filter(condition) if condition else plan
    ranks = [Dataset(plan, batch_rows=50, shuffle_seed=3, rank=r, world_size=2) for r in range(2)]
    epochs = [loaded(each, workers) for each in ranks]
    assert len(epochs[0]) == len(epochs[1]) == len(ranks[0]) == len(ranks[1])
    assert all(0 < len(batch) <= 50 for epoch in epochs for batch in epoch)
    ids = [each for epoch in epochs for batch in epoch for each in batch]
    expected = collect(plan.shuffle(seed=3))["id"].to_pylist()
    assert sorted(ids) == sorted(expected) if workers else ids == expected


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [[3, 1], [4, 1]]),
        ({"drop_last": True}, [[4], [4]]),
        ({"even": False}, [[4], [4, 1]]),
    ],
)
def test_nine_rows_on_two_ranks(plan, options, sizes, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, workers in itertools.product([0, 1], [0, 3]):
        monkeypatch.setenv("RANK", str(rank))
        batches = loaded(Dataset(plan.limit(9), batch_rows=4, **options), workers)
        assert list(map(len, batches)) == sizes[rank]


def test_workers_can_be_given(plan):
    parts = [Dataset(plan, batch_rows=100, worker=n, num_workers=2) for n in range(2)]
    assert loaded(parts[0]) + loaded(parts[1]) == loaded(Dataset(plan, batch_rows=100))
    assert sorted(loaded(parts[1], 2)) == loaded(parts[1])


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_each_epoch_is_another_shuffle_with_persistent_workers(plan, context):
    dataset = copy.deepcopy(Dataset(plan, batch_rows=64, shuffle_seed=1))
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    loader, epochs = DataLoader(dataset, batch_size=None, **options), []
    for epoch in 0, 1, 0:
        dataset.set_epoch(epoch)
        epochs.append(list(itertools.chain(*ids_of(loader))))
    assert epochs[0] == epochs[2] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(ROWS))


@pytest.mark.parametrize(("workers", "is_persistent"), [(0, False), (2, False), (3, True)])
def test_resumption_is_exact(plan, workers, is_persistent):
    def new_loader():
        dataset = Dataset(plan.filter("id > 9"), batch_rows=100, shuffle_seed=1)
        options = {"num_workers": workers, "persistent_workers": is_persistent}
        return StatefulDataLoader(dataset, batch_size=None, **options)

    (loader := new_loader()).dataset.set_epoch(3)
    epoch, states = [], []
    for batch in loader:
        epoch += ids_of([batch])
        states.append(copy.deepcopy(loader.state_dict()))
    after_the_end = loader.state_dict()
    loader.dataset.set_epoch(4)
    next_epoch = ids_of(loader)
    for done in 1, 5, len(epoch):
        (loader := new_loader()).load_state_dict(states[done - 1])
        assert ids_of(loader) == epoch[done:]
        loader.dataset.set_epoch(4)
        assert ids_of(loader) == next_epoch
    (loader := new_loader()).load_state_dict(after_the_end)
    loader.dataset.set_epoch(4)
    assert ids_of(loader) == next_epoch


def test_a_datasets_own_state(plan):
    def resumed(state, epoch):
        (other := Dataset(plan, batch_rows=100, shuffle_seed=1)).load_state_dict(state)
        other.set_epoch(epoch)
        return other

    (dataset := Dataset(plan, batch_rows=100, shuffle_seed=1)).set_epoch(2)
    states = [dataset.state_dict() for _ in dataset]
    assert loaded(resumed(states[2], 2)) == loaded(dataset)[3:]
    dataset.set_epoch(3)
    assert loaded(resumed(states[-1], 3)) == loaded(dataset)
    with pytest.raises(spill.PlanError, match=r"from epoch 2, but set_epoch\(0\)"):
        loaded(resumed(states[2], 0))
    with pytest.raises(spill.PlanError, match="another num_workers"):
        loaded(resumed(states[2], 2), workers=2)


def test_a_state_of_something_else_is_refused(plan):
    options = {"batch_rows": 10, "shuffle_seed": 1}
    state = json.loads(json.dumps(Dataset(plan, **options).state_dict()))
    others = {
        "plan": Dataset(plan.filter("id >= 0"), **options),
        "shuffle_seed": Dataset(plan, **options | {"shuffle_seed": 2}),
        "batch_rows": Dataset(plan, **options | {"batch_rows": 9}),
        "world_size": Dataset(plan, rank=0, world_size=2, **options),
        "num_workers": Dataset(plan, worker=0, num_workers=2, **options),
    }
    for name, other in others.items():
        with pytest.raises(spill.PlanError, match=f"a state with another {name}"):
            other.load_state_dict(state)


def test_a_loaders_state_from_another_number_of_workers_is_refused(plan):
    for before, after in (2, 1), (1, 2), (0, 2), (2, 0):
        old, new = (
            StatefulDataLoader(Dataset(plan, batch_rows=10), batch_size=None, num_workers=count)
            for count in (before, after)
        )
        next(iter(old))
        new.load_state_dict(old.state_dict())
        with pytest.raises((AssertionError, spill.PlanError), match=r"worker|process"):
            next(iter(new))


def test_mistakes(plan):
    with pytest.raises(spill.PlanError, match="give both"):
        Dataset(plan, batch_rows=1, rank=1)
    with pytest.raises(spill.PlanError, match="give it a seed"):
        Dataset(plan.shuffle(), batch_rows=1)
    with pytest.raises(spill.PlanError, match="'n' has a null"):
        loaded(Dataset(pa.table({"n": [1, None]}), batch_rows=2), 1)
    loaded(dataset := Dataset(plan, batch_rows=500), 1)
    with pytest.raises(spill.PlanError, match="StatefulDataLoader"):
        dataset.state_dict()
    with pytest.raises(Exception, match="3 divide memory=30MB"):
        loaded(Dataset(plan, batch_rows=1, memory="30MB"), 3)


def test_workers_share_the_memory_and_leave_no_files_when_killed(tmp_path, spill_dir):
    def spill_files(process):
        links = map(os.path.realpath, Path(f"/proc/{process}/fd").iterdir())
        return [link for link in links if link.startswith(str(spill_dir))]

    path = write_file(tmp_path / "t.parquet", workload("nested", 120), 2000)
    options = {"batch_rows": 8, "shuffle_seed": 1, "spill_dir": spill_dir}
    dataset = Dataset(path, memory="80MB", transform=lambda _: os.getpid(), **options)
    batches = iter(DataLoader(dataset, batch_size=None, num_workers=2))
    processes = set(itertools.islice(batches, 2))
    assert len(processes) == 2
    assert all(map(spill_files, processes))  # Its rows would fit in the whole of the memory.

    def kill_and_go_on():
        for process in processes:
            os.kill(process, signal.SIGKILL)
        list(batches)

    with pytest.raises(RuntimeError, match="worker"):
        kill_and_go_on()
    assert os.listdir(spill_dir) == []


def train(folder, *options, ranks=1):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher = [*launcher, "--nproc-per-node", str(ranks)] * (ranks > 1)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher, EXAMPLE, folder, *options]
    printed = subprocess.check_output(command, env=environment, text=True, timeout=120)
    return re.findall(r"epoch (\d+), step (\d+): loss (\S+)", printed)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_example_trains_stops_and_resumes(ranks, tmp_path):
    whole = train(tmp_path / "whole", ranks=ranks)
    assert {epoch for epoch, _, _ in whole} == {"0", "1"}
    assert float(whole[-1][2]) < float(whole[0][2]) / 10
    before = train(tmp_path / "cut", "--stop-after", "47", ranks=ranks)
    assert before + train(tmp_path / "cut", ranks=ranks) == whole
    assert len(before) == 2
