"""A task's rows from an exchange: those of each sending task in turn."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from spill.batches.sizing import concat, cut
from spill.execution.exchange.blocks import REPLY_BYTES
from spill.execution.exchange.stages import Send, Sent
from spill.execution.operator import Assignment
from spill.execution.scan import Scan
from spill.formats.reading import Context, Wanted, schema_of
from spill.runtime.tasks import Task
from spill.sources.request import Read, Request, Source
from spill_rowformat.parts import batch_of, schema_at
from spill_rowformat.plain import Converter, PlainSchema


class Receive(Scan):
    def __init__(self, send: Send, columns: Sequence[int]) -> None:
        schema = send.root.schema
        wanted = [
            Wanted(column, schema[column], Converter(schema[column].type)) for column in columns
        ]
        super().__init__(Source(), Request(wanted))
        self.send, self.needs = send, [send.number]

    def bind(self, task: Assignment) -> None:
        self.source = _Senders(self.send, task)
        for sent in task.results[self.send.number]:
            for converter, order in zip(self.send.ordered_dictionaries, sent.orders, strict=True):
                converter.learn(order)


class _Senders(Source):
    def __init__(self, send: Send, task: Assignment) -> None:
        self._send, self._task = send, task
        self._sent: Sequence[Sent] = task.results[send.number]
        self.row_count = sum(int(each.rows[task.number]) for each in self._sent)

    def reads(self, request: Request, context: Context) -> Iterator[Read]:
        for sent in self._sent:
            if rows := int(sent.rows[self._task.number]):
                # A reply is received, decompressed, and in part moved into alignment.
                working_bytes = 3 * (REPLY_BYTES // 2 + sent.largest_chunk_bytes)
                batches, size = (
                    self._batches(sent, request, context),
                    sent.body_bytes[self._task.number],
                )
                yield Task(batches, working_bytes, int(size), rows, "fetching blocks")

    def _batches(self, sent: Sent, request: Request, context: Context) -> Iterator[pa.RecordBatch]:
        wanted, all_streams = [column.position for column in request.columns], self._send.streams
        streams = [i for i, own in enumerate(all_streams) if set(own) & set(wanted)] or [0]
        schemas = [PlainSchema(schema_at(self._send.root.schema, all_streams[i])) for i in streams]
        fetched = [column for stream in streams for column in all_streams[stream]]
        plain = PlainSchema(schema := schema_of(request.columns))
        chunk: int | None = 0
        assert self._task.fetch is not None
        while chunk is not None:
            reply = self._task.fetch(sent.address, sent.name, self._task.number, chunk, streams)
            for parts in reply.batches(schemas):
                columns = [column for part in parts for column in part.columns]
                batch = batch_of(schema, [columns[fetched.index(p)] for p in wanted], len(parts[0]))
                if batch.nbytes > 2 * context.batch_bytes * len(batch):
                    context.job.make_room_for_row(batch.nbytes, "a row from another task")
                context.count_input(batch.num_rows)
                # A copy, since the whole reply would live as long as any part of it.
                yield from (concat([part]) for part in cut(batch, plain, context.batch_bytes))
            chunk = reply.next_chunk
