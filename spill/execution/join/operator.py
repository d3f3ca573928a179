"""The join's strategy: one pass for the inputs, and one for each pair of spilled partitions."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from spill.batches.sizing import concat, held_bytes
from spill.execution.hash_partitions import MAX_DEPTH, HashPartitions, fan_out, read_partition
from spill.execution.hashing import Hashed
from spill.execution.join.bloom import BloomFilter
from spill.execution.join.ranges import KeyRanges
from spill.execution.join.sides import KeyTypes, Output, Side
from spill.execution.join.table import JoinTable, Probe
from spill.execution.operator import Operator
from spill.execution.pending_output import PendingOutput
from spill.runtime.job import Job
from spill.runtime.runs import Run


class Join(Operator):
    """For its columns, see `Output`. A left row's matches always come in the right side's order."""

    holds_rows = True

    def __init__(
        self,
        inputs: tuple[Operator, Operator],
        keys: tuple[Sequence[int], Sequence[int]],
        key_types: Sequence[KeyTypes],
        how: str,
        ordered: bool,
        expected_bytes: tuple[int | None, int | None],
    ) -> None:
        compared, merged = zip(*key_types, strict=True)
        self._sides = [
            Side(inputs[i].schema, keys[i], compared, i == 0, how, ordered) for i in (0, 1)
        ]
        self._output = Output(self._sides[0], self._sides[1], how, merged)
        super().__init__(self._output.schema, *inputs)
        self._key_types, self._expected_bytes = compared, expected_bytes
        self.is_in_order = True
        """Whether all the output so far has come in the order of its positions."""

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._memory = job.reserve("join", 6 * job.batch_bytes, self._reclaim)
        self._reading = job.reserve("join partitions", 4 * job.batch_bytes)
        self._scratch = job.reserve("join scratch", 7 * job.batch_bytes)
        self._formats = {side: job.run_format(side.schema) for side in self._sides}
        self._pending = PendingOutput(job, job.run_format(self.schema), self._memory, self._reading)
        # The pass under way, guarded by `_memory`. The first side owns the table's batches.
        self._partitioned_sides: list[HashPartitions] = []
        self._table: JoinTable | None = None
        self._probe: Probe | None = None
        self._unjoined: pa.RecordBatch | None = None
        self._must_spill = False

    def batches(self) -> Iterator[pa.RecordBatch]:
        left_bytes, right_bytes = self._expected_bytes
        # Building the right side keeps the left's order, so do that unless only the left may fit.
        fitting_bytes = self.job.share_bytes // 4
        self.is_in_order = not (
            left_bytes is not None and left_bytes < fitting_bytes < (right_bytes or 0)
        )
        sides = self._sides[::-1] if self.is_in_order else self._sides
        # Each pair of partitions builds its smaller side.
        partitions = fan_out(self.job, min(filter(None, self._expected_bytes), default=None))
        keys = BloomFilter(self.job.batch_bytes)
        inputs = self._built_input(sides[0], sides[1], keys), self._probing_input(sides[1], keys)
        yield from self._join(sides, inputs, partitions, 0)
        for reservation in (self._memory, self._reading, self._scratch):
            reservation.close()

    def _built_input(self, side: Side, other: Side, keys_seen: BloomFilter) -> Iterator[Hashed]:
        ranges = KeyRanges(side.hasher.columns, other.hasher.columns, self._key_types)
        for batch in self.inputs[not side.is_left].mapped(lambda each: side.hash_input(each, None)):
            keys_seen.add(batch.hashes)
            ranges.add(batch.batch)
            yield side.extend(batch)
        for wanted in () if other.keeps_unmatched else ranges.of_other_side():
            self.inputs[not other.is_left].narrow_to(wanted)

    def _probing_input(self, side: Side, partners: BloomFilter) -> Iterator[Hashed]:
        def hashed(batch: pa.RecordBatch) -> list[Hashed]:
            # Against a table in memory, a row that has no match costs next to nothing anyway.
            return side.hash_input(batch, partners if self._table is None else None)

        yield from map(side.extend, self.inputs[not side.is_left].mapped(hashed))

    def _hashed_run(
        self, side: Side, run: Run | None, depth: int, *, copy: bool
    ) -> Iterator[Hashed]:
        batches = read_partition(self.job, run, self._reading, copy=copy)
        return (side.hasher.hash(batch, depth) for batch in batches)

    def _join(
        self, sides: list[Side], inputs: Sequence[Iterable[Hashed]], partitions: int, depth: int
    ) -> Iterator[pa.RecordBatch]:
        """The first side is built, and the second probes it."""
        assert depth < MAX_DEPTH
        built, probing = (
            HashPartitions(self.job, self._formats[s], self._memory, partitions) for s in sides
        )
        with self._memory.guard():
            self._partitioned_sides = [built, probing]
        for batch in inputs[0]:
            built.hold(batch, JoinTable.cost(batch))
        with self._memory.guard():
            if built.has_spilled:
                built.spill()
            else:
                self._table = self._new_table(sides, built.batches)

        for batch in inputs[1]:
            yield from self._probe_or_hold(batch, sides[1], depth)
        with self._memory.guard():
            self._partitioned_sides = []
            if self._table is not None:
                self._pending.take_over(self._table.lone_rows(), built.hand_over()[1])
                self._table = None
            runs = [each.finish() if built.has_spilled else {} for each in (built, probing)]
        yield from self._pending.batches()

        if any(runs):
            self.is_in_order = False
            rest = self._join_partitions(sides, runs, built.has_one_key, depth + 1)
            yield from rest if depth else self.job.in_background(rest, held_bytes)

    def _join_partitions(
        self, sides: list[Side], runs: list[dict[int, Run]], has_one_key: bool, depth: int
    ) -> Iterator[pa.RecordBatch]:
        for number in sorted({*runs[0], *runs[1]}):
            pair = [each.get(number) for each in runs]
            yield from self._join_runs(sides, pair, has_one_key, depth)
            for run in filter(None, pair):
                run.close()

    def _new_table(self, sides: list[Side], batches: list[Hashed]) -> JoinTable:
        return JoinTable(sides[0], sides[1], batches, self._output, self.job.batch_bytes)

    def _probe_or_hold(self, batch: Hashed, side: Side, depth: int) -> Iterator[pa.RecordBatch]:
        """The table may be spilled between any two output batches. What is left then follows it."""
        with self._memory.guard():
            if has_table := self._table is not None:
                self._probe = Probe(self._table, batch, emits_lone_rows=True)
        while has_table:
            with self._memory.guard():
                if self._must_spill:
                    self._reclaim(0)
                if self._probe is None or self._probe.is_finished:
                    self._probe, rest, self._unjoined = None, self._unjoined, None
                    break
                output = self._probe.next_batch(only_this_row=self._must_spill)
            self.job.heap.trim()
            yield output
        if has_table:
            if rest is None:
                return
            batch = side.hasher.hash(concat([rest]), depth)
        elif depth:  # It points into a file.
            batch.batch = concat([batch.batch])
        self._partitioned_sides[1].hold(batch)

    def _reclaim(self, wanted_bytes: int) -> None:
        self._pending.spill()
        self._must_spill = self._probe is not None and not self._probe.is_between_rows
        if self._must_spill:  # A row cannot be half joined, so the spill waits for its end.
            return
        if self._probe is not None:
            self._unjoined = None if self._probe.is_finished else self._probe.rest()
        if self._table is not None:
            self._partitioned_sides[0].batches = list(self._table.flagged_batches())
        self._table = self._probe = None
        for partitioned in self._partitioned_sides:
            partitioned.spill()

    def _join_runs(
        self, sides: list[Side], runs: list[Run | None], has_one_key: bool, depth: int
    ) -> Iterator[pa.RecordBatch]:
        if None in runs and not sides[runs[0] is None].has_flag:
            return
        sizes = [run.nbytes + 100 * run.rows if run else 0 for run in runs]
        if has_one_key and min(sizes) > self.job.batch_bytes:
            yield from self._join_in_chunks(sides, runs, depth)
            return
        if sizes[1] < sizes[0]:
            sides, runs = sides[::-1], runs[::-1]
        if min(sizes) <= self.job.batch_bytes:  # Too small to be worth spilling again.
            yield from self._join_in_chunks(sides, runs, depth, is_one_chunk=True)
            return
        inputs = [self._hashed_run(sides[i], runs[i], depth, copy=i == 0) for i in (0, 1)]
        yield from self._join(sides, inputs, fan_out(self.job, min(sizes)), depth)

    def _join_in_chunks(
        self, sides: list[Side], runs: list[Run | None], depth: int, is_one_chunk: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """Unless it is one chunk, the first side has one key: every chunk matches the same rows."""
        for index, chunk in enumerate(
            self._chunks(self._hashed_run(sides[0], runs[0], depth, copy=True), is_one_chunk)
        ):
            table = self._new_table(sides, chunk)
            for batch in self._hashed_run(sides[1], runs[1], depth, copy=False):
                probe = Probe(table, batch, emits_lone_rows=index == 0)
                while not probe.is_finished:
                    self.job.heap.trim()
                    yield probe.next_batch(only_this_row=False)
            yield from table.lone_rows()
            table = probe = None  # type: ignore[assignment]
            if not (self._output.has_pairs or sides[0].has_flag):
                return

    def _chunks(self, batches: Iterator[Hashed], is_one_chunk: bool) -> Iterator[list[Hashed]]:
        """At least one. They cannot spill, so they take little more than the join's minimum."""
        chunk: list[Hashed] = []
        with contextlib.ExitStack() as held:
            for batch in batches:
                self._memory.grow(cost := JoinTable.cost(batch))
                held.callback(self._memory.shrink, cost)
                chunk.append(batch)
                if not is_one_chunk and self._memory.held_bytes > self._memory.minimum_bytes // 2:
                    yield chunk
                    chunk.clear()
                    held.close()
            if chunk or is_one_chunk:
                yield chunk
