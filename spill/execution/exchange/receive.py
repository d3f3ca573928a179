"""A task's rows from an exchange: those of each sending task in turn."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.sizing import concat, cut
from spill.execution.exchange.blocks import REPLY_BYTES
from spill.execution.exchange.routing import Broadcast
from spill.execution.exchange.skew import Parcel, parcels_of, whole_partition
from spill.execution.exchange.stages import Send, Sent
from spill.execution.operator import Assignment
from spill.execution.scan import Scan
from spill.formats.reading import Context, Wanted, schema_of
from spill.runtime.tasks import Task
from spill.sources.request import Read, Request, Source
from spill_rowformat.parts import batch_of, schema_at
from spill_rowformat.plain import Converter, PlainSchema


class Receive(Scan):
    is_repeated = True

    def __init__(self, send: Send, columns: Sequence[int]) -> None:
        schema = send.root.schema
        wanted = [
            Wanted(column, schema[column], Converter(schema[column].type)) for column in columns
        ]
        super().__init__(Source(), Request(wanted))
        self.send, self.needs = send, [send.number]
        self._join: tuple[Sequence[Send], Collection[int]] | None = None

    def share_hot_keys(self, sides: Sequence[Send], divisible: Collection[int]) -> None:
        """As one of the sides of a join."""
        self._join = sides, divisible

    def bind(self, task: Assignment) -> None:
        self.source = _Senders(self.send, task, self._parcels(task))
        for sent in task.results[self.send.number]:
            for converter, order in zip(self.send.ordered_dictionaries, sent.orders, strict=True):
                converter.learn(order)

    def _parcels(self, task: Assignment) -> list[Parcel]:
        if self._join is None:
            is_broadcast = isinstance(self.send.routing, Broadcast)
            return whole_partition(0 if is_broadcast else task.number, self.send.tasks)
        sides, divisible = self._join
        rows = [np.array([sent.rows for sent in task.results[side.number]]) for side in sides]
        return parcels_of(task.number, rows, divisible)[sides.index(self.send)]


class _Senders(Source):
    def __init__(self, send: Send, task: Assignment, parcels: Sequence[Parcel]) -> None:
        self._send, self._task = send, task
        sent: Sequence[Sent] = task.results[send.number]
        self._parcels = [(sent[sender], partition) for sender, partition in parcels]
        self.row_count = sum(int(each.rows[partition]) for each, partition in self._parcels)

    def reads(self, request: Request, context: Context) -> Iterator[Read]:
        for sent, partition in self._parcels:
            if rows := int(sent.rows[partition]):
                # A reply is received, decompressed, and in part moved into alignment.
                working_bytes = 3 * (REPLY_BYTES // 2 + sent.largest_chunk_bytes)
                batches = self._batches(sent, partition, request, context)
                size = int(sent.body_bytes[partition])
                yield Task(batches, working_bytes, size, rows, "fetching blocks")

    def _batches(
        self, sent: Sent, partition: int, request: Request, context: Context
    ) -> Iterator[pa.RecordBatch]:
        wanted, all_streams = [column.position for column in request.columns], self._send.streams
        streams = [i for i, own in enumerate(all_streams) if set(own) & set(wanted)] or [0]
        schemas = [PlainSchema(schema_at(self._send.root.schema, all_streams[i])) for i in streams]
        fetched = [column for stream in streams for column in all_streams[stream]]
        plain = PlainSchema(schema := schema_of(request.columns))
        chunk: int | None = 0
        assert self._task.fetch is not None
        while chunk is not None:
            reply = self._task.fetch(sent.address, sent.name, partition, chunk, streams)
            for parts in reply.batches(schemas):
                columns = [column for part in parts for column in part.columns]
                batch = batch_of(schema, [columns[fetched.index(p)] for p in wanted], len(parts[0]))
                if batch.nbytes > 2 * context.batch_bytes * len(batch):
                    context.job.make_room_for_row(batch.nbytes, "a row from another task")
                context.count_input(batch.num_rows)
                # A copy, since the whole reply would live as long as any part of it.
                yield from (concat([part]) for part in cut(batch, plain, context.batch_bytes))
            chunk = reply.next_chunk
