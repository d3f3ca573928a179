"""Which task of the next stage each row goes to."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from spill.execution.hashing import Hasher, buckets_of
from spill_kernels import Address, Int64s, kernel
from spill_kernels.intrinsics import compare_bytes
from spill_rowformat.keys import KeyEncoder, Keys, key_at
from spill_rowformat.parts import schema_at
from spill_rowformat.plain.converter import running_totals

Router: TypeAlias = Callable[[pa.RecordBatch], Int64s]

# Unlike any that an operator uses, or all the rows of a task would share its own partitions' bits.
_SEED = 1 << 32
_SAMPLES_PER_TASK = 256
# Any bytes will do for a boundary, so a long key need not travel whole.
_MAX_BOUNDARY_BYTES = 256


class KeySample(NamedTuple):
    keys: list[bytes]
    rows: int


class Sender(NamedTuple):
    number: int
    receivers: int
    samples: Sequence[KeySample] = ()
    """Of each sender, for a routing that needs them."""


@dataclass(frozen=True)
class Routing:
    """This base sends every row to one task."""

    name = ""

    def router(self, schema: pa.Schema, keys: Sequence[int], sender: Sender) -> Router:
        """For batches that have the key columns at these places."""
        return lambda batch: np.zeros(batch.num_rows, np.int64)


@dataclass(frozen=True)
class Broadcast(Routing):
    """The rows are kept once, and every task reads them all."""


@dataclass(frozen=True)
class ByHash(Routing):
    name = "hash"
    types: Sequence[pa.DataType] | None = None
    partitions: int | None = None
    """If set, each task gets consecutive ones of this many partitions of the documented hash."""

    def router(self, schema: pa.Schema, keys: Sequence[int], sender: Sender) -> Router:
        hasher, tasks = Hasher(schema, keys, self.types), sender.receivers
        count = self.partitions or tasks

        def route(batch: pa.RecordBatch) -> Int64s:
            hashes = hasher.hash(batch, 0 if self.partitions else _SEED).hashes
            return buckets_of(hashes, count) * tasks // count

        return route


@dataclass(frozen=True)
class ByRange(Routing):
    name = "range"
    descending: Sequence[bool] = ()
    splits_ties: bool = True
    """Whether equal keys may go to consecutive tasks, those of earlier senders first."""

    def router(self, schema: pa.Schema, keys: Sequence[int], sender: Sender) -> Router:
        encoder = KeyEncoder(schema_at(schema, keys), self.descending)
        boundaries = self._boundaries(sender)
        data = pa.py_buffer(b"".join(boundaries))
        offsets = running_totals(np.array(list(map(len, boundaries)), np.int64))

        def route(batch: pa.RecordBatch) -> Int64s:
            found = np.empty(batch.num_rows, np.int64)
            _search(
                encoder.encode(batch.select(keys)), data.address, offsets, len(boundaries), found
            )
            return found

        return route

    def sample(self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, seed: int) -> KeySample:
        """Of batches that have just the keys: the rows that draw the lowest numbers."""
        encoder, rng = KeyEncoder(schema, self.descending), np.random.default_rng(seed)
        kept: list[tuple[float, bytes]] = []
        rows = 0
        for batch in batches:
            draws, rows = rng.random(batch.num_rows), rows + batch.num_rows
            lowest = np.flatnonzero(draws < (kept[-1][0] if len(kept) == _SAMPLES_PER_TASK else 1))
            if len(lowest := lowest[np.argsort(draws[lowest])[:_SAMPLES_PER_TASK]]):
                keys = encoder.encode(batch)
                kept += [
                    (draws[row], keys.bytes_at(row)[:_MAX_BOUNDARY_BYTES])
                    for row in lowest.tolist()
                ]
                kept = sorted(kept)[:_SAMPLES_PER_TASK]
        return KeySample([key for _, key in kept], rows)

    def _boundaries(self, sender: Sender) -> list[bytes]:
        """For its rows: the normalised key at which each task but the first begins."""
        weighted = sorted(
            (key, number, each.rows / len(each.keys))
            for number, each in enumerate(sender.samples)
            for key in each.keys
        )
        if not (totals := list(itertools.accumulate(weight for *_, weight in weighted))):
            return []
        places = np.searchsorted(totals, np.linspace(0, totals[-1], sender.receivers + 1)[1:-1])
        # A zero after a key makes the least one that is above it.
        return [
            key + b"\0" * (self.splits_ties and sender.number < first_sender)
            for key, first_sender, _ in (weighted[place] for place in places)
        ]


@kernel
def _search(keys: Keys, data: Address, offsets: Int64s, count: int, out: Int64s) -> None:
    """For each key, how many boundaries are not above it."""
    for row in range(keys.count):
        key, size = key_at(keys, row)
        low, high = 0, count
        while low < high:
            middle = (low + high) >> 1
            length = offsets[middle + 1] - offsets[middle]
            order = compare_bytes(data + offsets[middle], key, min(length, size))
            if order < 0 or (order == 0 and length <= size):
                low = middle + 1
            else:
                high = middle
        out[row] = low
