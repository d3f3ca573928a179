"""The end of a plan: decodes lazy rows and encodes the output on several threads, in order."""

import collections
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import pyarrow as pa

from spill.batches.sizing import coalesce, cut, held_bytes
from spill.execution.operator import Transform
from spill.formats.writing import Encoder, Piece
from spill.runtime.job import Job
from spill.runtime.parallel import Part, Pipeline
from spill_rowformat.plain import plain_schema

_SHARE_OF_MEMORY = 0.46
_MAX_PIECE_BYTES = 128_000_000
# Beside the piece itself, a thread holds a batch being decoded, and the encoder's scratch.
_SCRATCH_BATCHES = 3
# The small pieces of a small job seldom fill the encoder's tables.
_MAX_TABLE_BATCHES = 4

_Group: TypeAlias = collections.deque[pa.RecordBatch]


class Sink:
    def __init__(
        self, job: Job, steps: Sequence[Transform], output: Encoder, max_piece_bytes: int | None
    ) -> None:
        """`steps` turn the plan's batches into the output's columns."""
        self._job, self._steps, self._format = job, steps, output
        self._wanted_piece_bytes = min(
            output.batches_per_piece * job.batch_bytes, max_piece_bytes or _MAX_PIECE_BYTES
        )
        self._least_piece_bytes = min(2 * job.batch_bytes, self._wanted_piece_bytes)
        self._scratch_bytes = _SCRATCH_BATCHES * job.batch_bytes + min(
            output.table_bytes, _MAX_TABLE_BATCHES * job.batch_bytes
        )
        self._metadata_bytes = job.batch_bytes
        self._memory = job.reserve("output", self._needed_bytes(self._least_piece_bytes, 1))
        self._pipeline: Pipeline[Piece] = job.pipeline(1, lambda piece: piece.nbytes)
        self._allowance = job.allowance(self._memory, self._pipeline)
        # Decoded bytes for each byte that arrives, as last seen. The first guess is a safe one.
        self._expansion = 3.0

    def pieces(self, batches: Iterator[tuple[int, pa.RecordBatch]]) -> Iterator[Piece]:
        """Each batch comes with the number of its partition, and no piece mixes two."""
        for piece in self._pipeline.run(self._parts(batches)):
            self._job.count("write", piece.rows)
            self._job.report_progress("write")
            yield piece
            del piece
        self._job.check_inputs()

    def hold_metadata(self, nbytes: int) -> None:
        """A file's footer grows with its pieces, and takes its memory from theirs."""
        if nbytes > self._metadata_bytes:  # In steps, since making room is slow.
            self._metadata_bytes = nbytes + self._job.batch_bytes // 2
        least_bytes = self._needed_bytes(self._least_piece_bytes, 1)
        self._job.require(self._memory, least_bytes, "the output, with its footer,")

    def _working_bytes(self, piece_bytes: int) -> int:
        return int(self._format.working_factor * piece_bytes) + self._scratch_bytes

    def _needed_bytes(self, piece_bytes: int, threads: int) -> int:
        """Besides those on the threads, one piece is being collected and one is being written."""
        return threads * self._working_bytes(piece_bytes) + 2 * piece_bytes + self._metadata_bytes

    def _piece_bytes(self) -> int:
        """As large as keeps every thread busy in the memory that can be had now."""
        threads = self._job.threads
        memory_bytes = self._allowance.obtain(
            self._needed_bytes(self._least_piece_bytes, 1),
            self._needed_bytes(self._wanted_piece_bytes, threads),
            _SHARE_OF_MEMORY * self._job.share_bytes,
        )
        # A piece holds its rows even while it waits, so take on no more than can be worked on.
        while threads > 1 and self._needed_bytes(self._least_piece_bytes, threads) > memory_bytes:
            threads -= 1
        self._pipeline.workers = threads
        fitting_bytes = (memory_bytes - self._needed_bytes(0, threads)) / (
            threads * self._format.working_factor + 2
        )
        piece_bytes = min(
            max(int(fitting_bytes), self._least_piece_bytes), self._wanted_piece_bytes
        )
        self._allowance.divide(memory_bytes, 2 * piece_bytes + self._metadata_bytes)
        return piece_bytes

    def _parts(self, batches: Iterator[tuple[int, pa.RecordBatch]]) -> Iterator[Part[Piece]]:
        for partition, labelled in itertools.groupby(batches, operator.itemgetter(0)):
            for group, piece_bytes in self._groups(map(operator.itemgetter(1), labelled)):
                pieces = map(
                    functools.partial(replace, partition=partition),
                    self._encode(group, piece_bytes),
                )
                yield Part(pieces, self._working_bytes(piece_bytes))

    def _groups(self, batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[_Group, int]]:
        group: _Group = collections.deque()
        group_bytes = piece_bytes = 0
        for batch in batches:
            piece_bytes = piece_bytes if group else self._piece_bytes()
            group.append(batch)
            group_bytes += (size := held_bytes(batch))
            del batch
            if (group_bytes + size) * max(self._expansion, 1) > piece_bytes:
                yield group, piece_bytes
                group, group_bytes = collections.deque(), 0
        if group:
            yield group, piece_bytes

    def _encode(self, group: _Group, piece_bytes: int) -> Iterator[Piece]:
        """Makes several pieces if the rows decode to more than was expected."""
        arrived_bytes = sum(map(held_bytes, group))
        decoded: list[pa.RecordBatch] = []
        decoded_bytes = total_bytes = 0
        for batch in self._job.checked(self._decode(_drained(group))):
            size = batch.nbytes
            if decoded and decoded_bytes + size > 1.1 * piece_bytes:
                yield from self._pieces_of(decoded)
                decoded, decoded_bytes = [], 0
            decoded.append(batch)
            decoded_bytes, total_bytes = decoded_bytes + size, total_bytes + size
        self._expansion = total_bytes / arrived_bytes
        if decoded:
            yield from self._pieces_of(decoded)

    def _pieces_of(self, batches: list[pa.RecordBatch]) -> Iterator[Piece]:
        """Lets go of the batches first, since a piece may have to wait for its turn."""
        pieces = list(self._format.encode(batches, self._job.heap.trim))
        batches.clear()
        while pieces:
            yield pieces.pop(0)

    def _decode(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        if self._steps:  # A filter leaves small batches, and each costs as much to set about.
            batches = coalesce(batches, self._job.batch_bytes)
        for step in self._steps:
            batches = itertools.chain.from_iterable(map(step.apply, batches))
        if self._wanted_piece_bytes < 3 * self._job.batch_bytes:  # Small files need small batches.
            size = self._wanted_piece_bytes
            batches = (part for b in batches for part in cut(b, plain_schema(b.schema), size))
        return (batch for batch in batches if batch.num_rows)


def _drained(group: _Group) -> Iterator[pa.RecordBatch]:
    while group:
        yield group.popleft()
