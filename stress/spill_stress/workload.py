"""A scenario's jobs. Every value is a function of its row's id, so nothing is held or stored."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

import spill
from spill_stress.scenario import JobSpec
from spill_stress.steps import mix
from spill_stress.values import Ints

_BATCH_BYTES = 500_000
_ROWS_PER_KEY = 2


class Workload:
    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._width = spec, max(spec.row_size // 8 - 2, 1)
        self._rows = max(spec.size // (8 * self._width + 16), 1)
        self._key_count = max(self._rows // _ROWS_PER_KEY, 1)

    def plan(self) -> spill.Plan:
        plan = spill.scan(_stream(self._batches()))
        match self._spec.operation:
            case "sort":
                return plan.sort("key")
            case "shuffle":
                return plan.shuffle(seed=0)
            case "distinct":
                return plan.distinct("key")
            case "group":
                firsts = {"id": ("first", "id"), "payload": ("first", "payload")}
                return plan.group_by("key").aggregate(**firsts)
        keys = (np.arange(*part) for part in self._parts(self._key_count, _BATCH_BYTES // 8))
        left = spill.scan(_stream(pa.record_batch({"key": each}) for each in keys))
        return left.join(plan, on="key")

    def problem_with(self, batches: Iterable[pa.RecordBatch]) -> str | None:
        """Checks each row's values, the order, and that just the right rows came."""
        ordered_by = {"sort": "key", "join": "key", "distinct": "id", "group": "id"}
        column, last, found = ordered_by.get(self._spec.operation), -1, np.zeros(1, np.uint64)
        for batch in batches:
            ids = batch["id"].to_numpy()
            ends = batch["payload"].flatten().to_numpy().reshape(len(ids), -1)[:, -1]
            if (batch["key"].to_numpy() != self._keys(ids)).any() or (ends != ids).any():
                return "a row has changed"
            if column and (np.diff(batch[column].to_numpy(), prepend=last) < 0).any():
                return "the rows are out of order"
            last = batch[column][-1].as_py() if column else last
            found += _digest(ids)
        return None if found == self._expected_digest() else "rows are missing or repeated"

    def _expected_digest(self) -> Any:
        is_seen, digest = np.zeros(self._key_count, np.bool_), np.zeros(1, np.uint64)
        for part in self._parts(self._rows, 1 << 15):
            ids = np.arange(*part)
            if self._spec.operation in ("distinct", "group"):
                keys, firsts = np.unique(self._keys(ids), return_index=True)
                ids, is_seen[keys] = ids[firsts[~is_seen[keys]]], True
            digest += _digest(ids)
        return digest

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for part in self._parts(self._rows, _BATCH_BYTES // (8 * self._width + 16) + 1):
            ids = np.arange(*part)
            # Floats, which stay as they are in lazy rows, but which a codec can shrink.
            items = (ids[:, None] + np.arange(1.0 - self._width, 1)).ravel()
            payload = pa.FixedSizeListArray.from_arrays(items, self._width)
            yield pa.record_batch({"id": ids, "key": self._keys(ids), "payload": payload})

    def _keys(self, ids: Ints) -> Ints:
        noise = mix(ids.astype(np.uint64))
        is_hot = (noise >> np.uint64(44)) < self._spec.hot_share * 2**20
        return np.where(is_hot, 0, noise % np.uint64(self._key_count)).astype(np.int64)

    @staticmethod
    def _parts(count: int, step: int) -> Iterator[tuple[int, int]]:
        return ((start, min(start + step, count)) for start in range(0, count, step))


def _digest(ids: Ints) -> Any:
    return mix(ids.astype(np.uint64)).sum(keepdims=True)


def _stream(batches: Iterator[pa.RecordBatch]) -> pa.RecordBatchReader:
    first = next(batches)
    return pa.RecordBatchReader.from_batches(first.schema, itertools.chain([first], batches))
