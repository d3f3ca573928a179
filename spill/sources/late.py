"""Late materialization: probe a predicate's columns, then read payload for the matches alone.

Two cursors move through one group in step. Each probe batch is filtered, and the payload of its
survivors is read at once, so no list of matches outlives a batch.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from spill.batches.gather import keep_rows
from spill.batches.row_sets import Rows, as_array, picked, shifted
from spill.batches.sizing import beside, compact, with_column
from spill.formats.reading import Context, DataFile, Reading, schema_of
from spill.io.files import REQUEST_BYTES, reading
from spill.sources.request import Request
from spill_rowformat.parts import with_schema
from spill_rowformat.plain import plain_schema


class GroupRead(Reading):
    """The rows of some groups that meet a request. With nothing to gain, it has only one phase."""

    def __init__(self, file: DataFile, groups: range, request: Request, context: Context) -> None:
        self._file, self._request, self._context = file, request, context
        probed = {column.position: column for column in request.probed}
        others = {c.position: c for c in request.columns if c.position not in probed}
        if request.is_late and probed and others:
            probe, payload = replace(context, phase="probe"), replace(context, skips_rows=True)
            phases = [(probed, probe), (others, payload)]
        else:
            phases = [(probed | others, context)]
        columns = [[phase[position] for position in sorted(phase)] for phase, _ in phases]
        with reading(file.file):
            self._cursors = [
                file.cursor(groups, own, its_context)
                for own, (_, its_context) in zip(columns, phases, strict=True)
            ]
        self._probe_tree = plain_schema(schema_of(columns[0])).tree
        read = [column.position for own in columns for column in own]
        self._places = {position: place for place, position in enumerate(read)}

        self.weigh_like(*self._cursors)
        self.working_bytes += 2 * REQUEST_BYTES * file.file.is_remote

    def batches(self, stretches: Sequence[Rows], first_row: int) -> Iterator[pa.RecordBatch]:
        """`first_row` is the number of the first group's first row in the whole input."""
        schema = self._request.schema
        places = [self._places[column.position] for column in self._request.columns]
        with reading(self._file.file), contextlib.ExitStack() as cursors:
            for cursor in self._cursors:
                cursors.callback(cursor.close)
            for stretch in self._wanted(stretches, first_row):
                for rows, batch in self._assembled(stretch):
                    batch = batch.select(places)
                    if self._request.is_numbered:
                        own, ranks = as_array(shifted(rows, first_row)), self._request.ranks
                        batch = with_column(batch, schema[-1], ranks.ranks(own) if ranks else own)
                    if not self._file.file.is_remote:  # A download has been checked already.
                        self._file.file.check_unchanged()
                    yield with_schema(schema, batch)
                    del batch

    def _wanted(self, stretches: Sequence[Rows], first_row: int) -> Iterator[Rows]:
        if (ranks := self._request.ranks) is None:
            yield from stretches
            return
        for stretch in stretches:
            for rows, left_out in self._context.job.checked(ranks.among(stretch, first_row)):
                self._context.count_input(left_out)
                yield from filter(len, [rows])

    def _assembled(self, stretch: Rows) -> Iterator[tuple[Rows, pa.RecordBatch]]:
        for rows, probe in self._matches(stretch):
            if len(self._cursors) == 1:
                yield rows, probe
                continue
            done = 0
            for payload in self._cursors[1].take(rows):
                part = slice(done, done := done + payload.num_rows)
                yield rows[part], beside([compact(probe[part]), payload])
                del payload

    def _matches(self, stretch: Rows) -> Iterator[tuple[Rows, pa.RecordBatch]]:
        job = self._context.job
        for batch in job.checked(self._cursors[0].take(stretch)):
            rows, stretch = stretch[: batch.num_rows], stretch[batch.num_rows :]
            self._context.count_input(batch.num_rows)
            for predicate in self._request.conditions:
                positions = predicate.columns
                places = predicate.matches(batch.select([self._places[p] for p in positions]))
                rows, batch = picked(rows, places), keep_rows(self._probe_tree, batch, places)
            if len(rows):
                yield rows, batch
            del batch
