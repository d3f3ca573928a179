"""A plan as a PyTorch dataset. It needs the extra `torch`."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from spill.api.arrays import ByColumn, Conversion, map_arrays
from spill.api.epochs import Steps, fingerprint
from spill.api.plan import node_of
from spill.api.shards import check_seeded, count_first
from spill.errors import PlanError, check_count
from spill.logical.ordering import Shuffle
from spill.planner.sharing import counted
from spill.runtime.options import RunOptions
from spill_memory import MemoryLimitError, Size, format_size, parse_size, system
from spill_memory.manager import default_limit_bytes

try:
    import torch
    import torch.distributed
    from torch.utils.data import IterableDataset, get_worker_info
except ModuleNotFoundError as error:
    error.add_note("spill.torch needs PyTorch: install spill with the extra 'torch'")
    raise

__all__ = ["Dataset"]

_EPOCH, _IS_EPOCH_SET, _HAS_WORKERS = range(3)
_ALIGNMENT = 64


class Dataset(IterableDataset):  # type: ignore[misc]
    """Batches for `DataLoader(dataset, batch_size=None)`. Each row comes once an epoch.

    Args:
        plan: Or anything that `spill.scan` takes. It runs once now if its rows must be counted.
        shuffle_seed: With one, each epoch is another uniform shuffle of all the rows.
        memory: What this rank's workers may add between them. So too `max_disk` and `threads`.
        even: Every rank gives as many batches, though its last two may be short.
        drop_last: Give only full batches.
        rank, world_size: By default those of `torch.distributed`, or of the environment.
        worker, num_workers: By default those of the `DataLoader`.
        fill, pad, pad_to: As for `spill.to_numpy`, whose arrays become tensors.
        transform: Takes each `pyarrow.RecordBatch`, in place of that conversion.
    """

    def __init__(
        self,
        plan: Any,
        *,
        batch_rows: int,
        shuffle_seed: int | None = None,
        memory: Size | None = None,
        even: bool = True,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        worker: int | None = None,
        num_workers: int | None = None,
        fill: ByColumn = None,
        pad: ByColumn = None,
        pad_to: int | Mapping[str, int] | None = None,
        transform: Callable[[pa.RecordBatch], Any] | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        max_disk: Size | None = None,
        threads: int | None = None,
    ) -> None:
        check_seeded(node := node_of(plan))
        if transform is not None and (fill, pad, pad_to) != (None, None, None):
            raise PlanError("transform replaces the conversion that fill, pad and pad_to are for")
        self._convert = transform or TensorConversion(node.schema, fill, pad, pad_to)
        self._shard = _given("rank", rank, "world_size", world_size)
        self._worker = _given("worker", worker, "num_workers", num_workers)
        self._seed = None if shuffle_seed is None else operator.index(shuffle_seed)
        check_count("batch_rows", batch_rows)
        self._batch_rows, self._even, self._drop_last = int(batch_rows), even, drop_last
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._memory = default_limit_bytes() // ranks_here if memory is None else parse_size(memory)
        self._threads = max(system.usable_cores() // ranks_here, 1) if threads is None else threads
        self._spill_dir, self._max_disk = spill_dir, max_disk
        self._rows = count_first(node, self._options(1))
        self._node = counted(node, self._rows) if node.row_count is None else node
        self._fingerprint = fingerprint(self._node)
        # Persistent workers have copies of everything else.
        self._shared = torch.zeros(3, dtype=torch.int64, device="cpu").share_memory_()
        self._resumed: dict[str, Any] | None = None
        self._position = 0, 0  # The epoch of the latest iteration, and the batches it has given.

    def set_epoch(self, epoch: int) -> None:
        """Call it on every rank, before the loader starts the epoch."""
        if operator.index(epoch) < 0:
            raise PlanError(f"an epoch cannot be negative: {epoch}")
        self._shared[_EPOCH], self._shared[_IS_EPOCH_SET] = int(epoch), True
        self._position = self._position if self._resumed else (int(epoch), 0)

    def __len__(self) -> int:
        """This rank's batches in an epoch."""
        steps = self._steps()
        return len(steps.of_worker(*self._worker)) if self._worker else steps.count

    def __iter__(self) -> Iterator[Any]:
        self._shared[_HAS_WORKERS] = get_worker_info() is not None
        epoch, state, self._resumed = int(self._shared[_EPOCH]), self._resumed, None
        self._position = (state["epoch"], state["batches"]) if state else (epoch, 0)
        return self._batches(epoch, state)

    def state_dict(self) -> dict[str, Any]:
        """Where this worker is in its epoch. It serves any rank, as they keep step."""
        if self._shared[_HAS_WORKERS] and get_worker_info() is None:
            raise PlanError(
                "the loader's workers have the state: "
                "use torchdata's StatefulDataLoader, and its own state_dict()"
            )
        epoch, batches = self._position
        return {**self._identity(), "epoch": epoch, "batches": batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration gives the rest of the state's epoch, and skips the earlier work."""
        self._check(state)
        self._resumed, self._position = dict(state), (state["epoch"], state["batches"])
        if not self._shared[_IS_EPOCH_SET]:
            self._shared[_EPOCH] = state["epoch"]

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is in no process group, so it is told its rank."""
        return vars(self) | {"_shard": self._shard or _rank_in_group()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._shared.share_memory_()  # A copy that was not made for a worker has lost that.

    def _check(self, state: Mapping[str, Any]) -> None:
        for name, own in self._identity().items():
            if name not in state:
                raise PlanError(f"this is not the state of a spill dataset: it lacks {name!r}")
            if state[name] != own:
                raise PlanError(
                    f"cannot resume from a state with another {name}: "
                    f"it has {state[name]!r}, and this dataset {own!r}"
                )

    def _batches_done(self, epoch: int, state: Mapping[str, Any]) -> int:
        self._check(state)  # It may have been loaded before there were workers.
        if state["epoch"] == epoch:
            return int(state["batches"])
        if state["batches"] == self._steps().count and state["num_workers"] == 1:
            return 0
        raise PlanError(
            f"the state is from epoch {state['epoch']}, but set_epoch({epoch}) was called: "
            "give it the state's epoch, to have what is left of that"
        )

    def _batches(self, epoch: int, state: Mapping[str, Any] | None) -> Iterator[Any]:
        done = self._batches_done(epoch, state) if state else 0
        node, steps, (worker, workers) = self._node, self._steps(), self._own_worker()
        if self._seed is not None:
            node = Shuffle.of(node, self._seed + (epoch << 32))
        own, options = steps.of_worker(worker, workers)[done:], self._options(workers)
        try:
            batches = steps.batches(node, own, options)
            for count, batch in enumerate(map(self._convert, batches), done + 1):
                self._position = epoch, count
                yield batch
        except MemoryLimitError as error:
            if workers > 1:
                whole = format_size(self._memory)
                error.add_note(f"That is one worker's share: {workers} divide memory={whole}.")
            raise

    def _options(self, workers: int) -> RunOptions:
        return RunOptions(
            memory=self._memory // workers,
            spill_dir=self._spill_dir,
            max_disk=None if self._max_disk is None else parse_size(self._max_disk) // workers,
            threads=-(-self._threads // workers),
        )

    def _steps(self) -> Steps:
        rank, world = self._own_shard()
        return Steps.of(self._rows, rank, world, self._batch_rows, self._even, self._drop_last)

    def _own_shard(self) -> tuple[int, int]:
        """Found late, as a dataset may be made before its process joins a group."""
        return self._shard or _rank_in_group() or _rank_in_environment()

    def _own_worker(self) -> tuple[int, int]:
        """A loader's workers divide the part that was given, if one was."""
        (given, of), info = self._worker or (0, 1), get_worker_info()
        return (given * info.num_workers + info.id, of * info.num_workers) if info else (given, of)

    def _identity(self) -> dict[str, Any]:
        worker, workers = self._own_worker()
        return {
            "plan": self._fingerprint,
            "shuffle_seed": self._seed,
            "batch_rows": self._batch_rows,
            "even": self._even,
            "drop_last": self._drop_last,
            "world_size": self._own_shard()[1],
            "num_workers": workers,
            "worker": worker,
        }


class TensorConversion(Conversion):
    def __call__(self, batch: pa.RecordBatch) -> dict[str, Any]:
        arrays = super().__call__(batch)
        convert = torch.from_numpy if get_worker_info() is None else _in_one_storage(arrays)
        tensors: dict[str, Any] = map_arrays(convert, arrays)
        return tensors


def _in_one_storage(arrays: dict[str, Any]) -> Callable[[np.ndarray], Any]:
    """A worker hands over each storage by a descriptor of its own, which is slow."""
    sizes: list[int] = []
    map_arrays(lambda array: sizes.append(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT), arrays)
    parts = iter(torch.empty(sum(sizes), dtype=torch.uint8, device="cpu").split(sizes or 1))

    def moved(array: np.ndarray) -> Any:
        given = torch.from_numpy(array)
        return next(parts)[: array.nbytes].view(given.dtype).view(given.shape).copy_(given)

    return moved


def _given(name: str, own: int | None, of_name: str, of: int | None) -> tuple[int, int] | None:
    if own is None and of is None:
        return None
    if own is None or of is None or not 0 <= operator.index(own) < operator.index(of):
        raise PlanError(f"give both, with 0 <= {name} < {of_name}, not {own} and {of}")
    return int(own), int(of)


def _rank_in_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _rank_in_environment() -> tuple[int, int]:
    rank, world = (os.environ.get(name) for name in ("RANK", "WORLD_SIZE"))
    return (rank and world and _given("RANK", int(rank), "WORLD_SIZE", int(world))) or (0, 1)
