"""Which rows each task of a join takes, when a hot key has made one partition far too large.

The larger side of such a partition is dealt out among the tasks, a sender's rows at a time, and a
task that gets any of them reads all of the other side. Every task works out the same deal.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from spill_kernels import Int64s

_HOT_SHARE = 1.5


class Parcel(NamedTuple):
    """The rows that one sender has in one partition."""

    sender: int
    partition: int


def whole_partition(partition: int, senders: int) -> list[Parcel]:
    return [Parcel(sender, partition) for sender in range(senders)]


def parcels_of(task: int, rows: Sequence[Int64s], divisible: Collection[int]) -> list[list[Parcel]]:
    """For each side, given its rows by sender and partition. Only some sides may be dealt out."""
    totals = np.array([side.sum(axis=0) for side in rows])
    loads, larger = totals.sum(axis=0), totals.argmax(axis=0)
    is_hot = (loads > _HOT_SHARE * loads.mean()) & np.isin(larger, list(divisible))
    parcels = [[] if is_hot[task] else whole_partition(task, len(side)) for side in rows]
    loads[is_hot] = 0
    for partition in np.flatnonzero(is_hot).tolist():
        side = int(larger[partition])
        sizes = rows[side][:, partition]
        entry_costs = np.full_like(loads, totals[1 - side, partition])
        own = []
        for sender in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)].tolist():
            taker = int((loads + entry_costs).argmin())
            loads[taker] += sizes[sender] + entry_costs[taker]
            entry_costs[taker] = 0
            own += [Parcel(sender, partition)] * (taker == task)
        if own:
            parcels[side] += own
            parcels[1 - side] += whole_partition(partition, len(rows[1 - side]))
    return parcels
