"""One process's part of a plan's rows, as a stream of batches."""

import operator
import sys
from collections.abc import Generator
from dataclasses import dataclass, replace

import pyarrow as pa

from spill.errors import PlanError, check_choice, check_count
from spill.logical.node import Node
from spill.logical.ordering import Shuffle
from spill.logical.rows import Slice
from spill.logical.scan import Scan
from spill.planner.detector import LAZY_MODES
from spill.planner.planning import make_blueprint
from spill.planner.sharing import counted, is_worth_counting
from spill.planner.unused import only, without_reordering
from spill.runtime.options import RunOptions

Batches = Generator[pa.RecordBatch, None, None]


@dataclass(frozen=True)
class Shard:
    rank: int
    world: int
    batch_rows: int | None
    skip_rows: int
    drop_last: bool

    def __post_init__(self) -> None:
        check_count("batch_rows", self.batch_rows)
        if not 0 <= operator.index(self.rank) < operator.index(self.world):
            shard = self.rank, self.world
            raise PlanError(f"a shard is (rank, world) with 0 <= rank < world, not {shard}")
        if operator.index(self.skip_rows) < 0:
            raise PlanError(f"skip_rows cannot be negative: {self.skip_rows}")
        if self.drop_last and self.batch_rows is None:
            raise PlanError("drop_last needs batch_rows, the size of a full batch")

    def batches(self, node: Node, options: RunOptions, lazy: str, ordered: bool) -> Batches:
        """Mistakes are refused now, but nothing runs until the first is read."""

        def run(node: Node) -> Batches:
            return stream_of(node, options, self.batch_rows, lazy, ordered)

        def once_counted() -> Batches:
            count = count_first(node, options)
            yield from run(Slice((counted(node, count),), self._every_nth(count)))

        check_choice("lazy", lazy, LAZY_MODES)
        is_part = self.world > 1 or self.skip_rows > 0
        if is_part:
            check_seeded(node)
        if is_part and node.row_count is not None:
            return run(Slice((node,), self._stretch(node.row_count)))
        if is_part and (is_worth_counting(node) or (self.drop_last and self.world > 1)):
            return once_counted()
        batches = run(Slice((node,), self._every_nth(None)) if is_part else node)
        return _only_full(batches, self.batch_rows) if self.drop_last else batches

    def _stretch(self, count: int) -> range:
        """So that the others' rows need not be read."""
        return self._what_is_left(stretch_of(count, self.rank, self.world), count)

    def _every_nth(self, count: int | None) -> range:
        """For a plan that has to run before its rows can be counted."""
        if count is None:
            return range(self.rank, sys.maxsize, self.world)[self.skip_rows :]
        return self._what_is_left(range(self.rank, count, self.world), count)

    def _what_is_left(self, rows: range, count: int) -> range:
        rows = rows[self.skip_rows :]
        if not (self.drop_last and self.batch_rows):
            return rows
        in_every_shard = max(count // self.world - self.skip_rows, 0)
        return rows[: in_every_shard - in_every_shard % self.batch_rows]


def stretch_of(count: int, rank: int, world: int) -> range:
    return range(count * rank // world, count * (rank + 1) // world)


def stream_of(
    node: Node,
    options: RunOptions,
    batch_rows: int | None = None,
    lazy: str = "auto",
    ordered: bool = True,
) -> Batches:
    room_bytes = options.likely_budget_bytes
    program = make_blueprint(node, lazy=lazy, ordered=ordered, room_bytes=room_bytes).program()
    return program.stream(options, batch_rows)


def count_rows(node: Node, options: RunOptions) -> int:
    if node.row_count is not None:
        return node.row_count
    quietly = replace(options, progress=None, timeline=None)
    return sum(map(len, stream_of(only(without_reordering(node), []), quietly, ordered=False)))


def count_first(node: Node, options: RunOptions) -> int:
    """Of a plan that is then to run again."""
    for scan in (each for each in node.walk() if isinstance(each, Scan)):
        if not scan.source.is_parallel:
            raise PlanError(
                f"{scan.source.description} can be read only once, but even shards need the rows "
                "counted first: write them to a file, and scan that"
            )
    return count_rows(node, options)


def check_seeded(node: Node) -> None:
    if any(isinstance(each, Shuffle) and each.is_seed_drawn for each in node.walk()):
        raise PlanError(
            "to shard or resume a shuffle, give it a seed: each process would draw another"
        )


def _only_full(batches: Batches, rows: int | None) -> Batches:
    try:
        yield from (batch for batch in batches if len(batch) == rows)
    finally:
        batches.close()
