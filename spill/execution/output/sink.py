"""The end of a plan: tasks decode its lazy rows and encode the output, which comes in order."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from spill.batches.sizing import coalesce, cut, held_bytes, weight_of
from spill.execution.operator import Operator, Transform
from spill.execution.output.dictionaries import OrderedDictionaries
from spill.execution.output.labels import Labelled, labelled, regrouped
from spill.formats.writing import Encoder, Piece
from spill.runtime.job import Job
from spill.runtime.tail import Shelf
from spill.runtime.tasks import Task, drained
from spill_memory import Reservation
from spill_rowformat.plain import plain_schema
from spill_rowformat.sizes import bound_bytes
from spill_rowformat.type_tree import TypeTree

# Beside the piece itself, a task holds a batch being decoded, and the encoder's scratch.
_SCRATCH_BATCHES = 2
# The small pieces of a small job seldom fill the encoder's tables.
_MAX_TABLE_BATCHES = 4
# A piece may be this much over its aim, rather than leave a small one behind it.
_OVERSIZE = 1.25
# Several pieces to a file let the last one fill it closely.
_PIECES_PER_FILE = 4


class Sink:
    def __init__(
        self,
        job: Job,
        schema: pa.Schema,
        steps: Sequence[Transform],
        output: Encoder,
        max_file_bytes: int | None,
        dictionary_bytes: int,
    ) -> None:
        """`steps` turn the plan's batches into those of `schema`, whose ordered dictionaries
        are expected to take `dictionary_bytes`."""
        self._job, self._steps, self._encoder = job, steps, output
        self._tree = TypeTree(schema)
        column_bytes = output.column_bytes * len(self._tree.types)
        self._most_bytes = max(output.batches_per_piece * job.batch_bytes, column_bytes)
        self._most_group_bytes = math.inf
        if max_file_bytes:
            self._most_bytes = min(self._most_bytes, max(max_file_bytes // _PIECES_PER_FILE, 1))
            self._most_group_bytes = max_file_bytes - max_file_bytes // _PIECES_PER_FILE
        self._scratch_bytes = _SCRATCH_BATCHES * job.batch_bytes
        self._scratch_bytes += min(output.table_bytes, _MAX_TABLE_BATCHES * job.batch_bytes)
        self._scratch_bytes += column_bytes
        job.expect_task(self._scratch_bytes, f"writing {len(schema):,} columns")
        self._footer = job.reserve("footer", job.batch_bytes // 2)
        self._group = job.reserve("row group", job.batch_bytes * bool(output.group_rows))
        output.new_shelf = functools.partial(Shelf, job.scratch_file, job.batch_bytes // 4)
        output.make_room_for_row, output.piece_bytes = self._make_room_for_row, self._most_bytes
        self._dictionaries = OrderedDictionaries(job, output, dictionary_bytes)
        job.policy.expect_output(self._scratch_bytes, column_bytes, self._dictionaries.wanted_bytes)
        # Decoded bytes for each byte that arrives, as last seen.
        self._expansion = 1.0

    def pieces(self, source: Operator) -> Iterator[Piece]:
        """No piece mixes two partitions."""
        self._arriving = TypeTree(source.schema)
        job, group_rows = self._job, self._encoder.group_rows
        tasks: Iterator[Task[Labelled]]
        if (source.fills_parts and not group_rows) or not self._encoder.is_file:
            tasks = (task.then(functools.partial(labelled, source)) for task in source.tasks())
        else:
            tasks = regrouped(job, source, group_rows, self._arriving_bytes)
        pieces: Iterator[Piece] = job.run(map(self._encoding, tasks))
        if group_rows:
            pieces = self._encoder.in_groups(pieces, self._most_group_bytes, self._hold_group)
        for piece in pieces:
            self._dictionaries.reserve()
            self._job.count("write", piece.rows)
            yield piece
            del piece
        source.close()
        self._job.check_inputs()

    def hold_metadata(self, nbytes: int) -> None:
        """A file's footer grows with its pieces."""
        self._job.policy.footer_bytes = nbytes
        self._hold(self._footer, "the output's footer", nbytes)

    def _make_room_for_row(self, row_bytes: int, purpose: str, making_bytes: int) -> None:
        """No step comes after the encoder, so no room is foreseen for one."""
        self._job.expect_row(row_bytes)
        self._job.make_room(making_bytes, purpose)

    def _hold_group(self, nbytes: int) -> None:
        self._hold(self._group, "a row group", self._job.policy.counted_group_bytes(nbytes))

    def _hold(self, memory: Reservation, purpose: str, nbytes: int) -> None:
        if (more_bytes := nbytes - memory.held_bytes) > 0:
            self._job.grow(memory, more_bytes, purpose)

    def _arriving_bytes(self) -> int:
        piece_bytes = min(self._job.part_bytes(is_regrouped=True), self._most_bytes)
        return int(piece_bytes / max(self._expansion, 1))

    def _encoding(self, task: Task[Labelled]) -> Task[Piece]:
        """A task that has a part holds it whole, but has let go of what it made it from."""
        # A task that fetches its rows was given only their addresses.
        given_bytes = task.input_bytes * (task.input_bytes >= task.nbytes)
        wanted_bytes = max(task.nbytes, self._job.batch_bytes)
        if given_bytes:
            wanted_bytes = max(int(task.nbytes * self._expansion), wanted_bytes)
        piece_bytes = min(int(_OVERSIZE * wanted_bytes), self._most_bytes)
        nbytes = int(self._encoder.working_factor * piece_bytes) + self._scratch_bytes
        if not self._steps and given_bytes:  # Its input is the piece.
            nbytes -= min(piece_bytes, given_bytes)
        elif self._encoder.is_file and not given_bytes:
            nbytes = max(nbytes + task.nbytes * bool(self._steps) - task.working_bytes, 0)
        if dictionary_bytes := self._dictionaries.task_bytes():
            is_to_blame = 2 * dictionary_bytes > task.working_bytes + nbytes
            task = replace(task, purpose=self._dictionaries.purpose) if is_to_blame else task
            nbytes += dictionary_bytes
        if given_bytes and self._encoder.is_file:  # A large row is a piece by itself.
            encoding_bytes = int((self._encoder.working_factor - 1) * piece_bytes)
            task = replace(task, room_bytes=task.room_bytes + encoding_bytes)
        return task.through(functools.partial(self._encode, task.nbytes, piece_bytes), nbytes)

    def _encode(
        self, expected_bytes: int, piece_bytes: int, parts: Iterator[Labelled]
    ) -> Iterator[Piece]:
        for (partition, _), alike in itertools.groupby(parts, operator.attrgetter("place")):
            own = map(operator.attrgetter("batch"), alike)
            for group in self._groups(own, expected_bytes, piece_bytes):
                pieces = self._encoder.encode(group, self._job.heap.trim)
                if not self._encoder.expands:
                    pieces = drained(list(pieces))
                    group.clear()  # A piece may have to wait for its turn.
                yield from (replace(piece, partition=partition) for piece in pieces)

    def _groups(
        self, batches: Iterator[pa.RecordBatch], expected_bytes: int, piece_bytes: int
    ) -> Iterator[list[pa.RecordBatch]]:
        """Decoded batches, in groups of much the same size."""
        group: list[pa.RecordBatch] = []
        arrived_bytes = decoded_bytes = group_bytes = 0
        if self._steps:  # A filter leaves small batches, and each costs as much to set up.
            batches = coalesce(batches, self._arriving, self._job.batch_bytes)
        for arrived in batches:
            arrived_bytes += held_bytes(arrived)
            decoded, arrived = self._decode(arrived), None
            for batch in self._job.checked(decoded):
                size = weight_of(self._tree, batch)
                total_bytes = max(expected_bytes * self._expansion, 1)
                aim_bytes = total_bytes / math.ceil(total_bytes / piece_bytes)
                is_full = group_bytes >= aim_bytes and total_bytes > piece_bytes
                # Not its weight, by which any row of very many columns would be large.
                row_bytes = bound_bytes(self._tree.bind(batch)) if len(batch) == 1 else 0
                row_room_bytes = self._job.policy.row_room_bytes(row_bytes)
                if group and (is_full or row_room_bytes or group_bytes + size > piece_bytes):
                    yield group
                    group, group_bytes = [], 0
                self._job.make_room(row_room_bytes, "writing a row")
                group.append(batch)
                group_bytes, decoded_bytes = group_bytes + size, decoded_bytes + size
                del batch
                if row_room_bytes or not self._encoder.is_file:
                    yield group
                    group, group_bytes = [], 0
            self._expansion = decoded_bytes / arrived_bytes
        if group:
            yield group

    def _decode(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        batches = drained([batch])
        for step in self._steps:
            batches = itertools.chain.from_iterable(map(step.apply, batches))
        if self._encoder.is_file and self._most_bytes < 3 * self._job.batch_bytes:
            size = self._most_bytes  # Small files need small batches.
            batches = (part for b in batches for part in cut(b, plain_schema(b.schema), size))
        return filter(len, batches)
