"""What passes between two stages, and the source through which the later one reads it."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from spill.batches.sizing import concat, cut
from spill.cluster.blocks import REPLY_BYTES, Reply
from spill.readers.base import Context, schema_of
from spill.readers.request import Read, Request, Source
from spill_rowformat.jit import Int64s
from spill_rowformat.parts import batch_of
from spill_rowformat.plain import Form, PlainSchema, form_of
from spill_rowformat.plain.repeats import OrderedDictionaryForm

# From a worker's address, an output's name, a task, a first chunk and some streams.
Fetch: TypeAlias = Callable[[str, str, int, int, Sequence[int]], Reply]


class MapResult(NamedTuple):
    """Where a map task's output is, and what it holds for each task of the next stage."""

    address: str
    name: str
    rows: Int64s
    body_bytes: Int64s
    largest_chunk_bytes: int
    orders: dict[int, list[pa.Array]]
    """By column, what was learned of each of its ordered dictionaries."""


@dataclass
class Layout:
    """Which columns cross, and how. Eager ones share a stream, and each lazy one has its own."""

    schema: pa.Schema
    columns: list[int] = field(default_factory=list)
    lazy: frozenset[int] = frozenset()
    name: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def streams(self) -> list[list[int]]:
        return [
            [c for c in self.columns if c not in self.lazy],
            *([c] for c in self.columns if c in self.lazy),
        ]

    def stream_schema(self, stream: int) -> PlainSchema:
        types = (
            pa.large_binary() if column in self.lazy else form_of(self.schema[column]).plain_type
            for column in self.streams[stream]
        )
        return PlainSchema(pa.schema([("", each) for each in types]))


class ExchangeSource(Source):
    """One task's rows, from each map task in turn."""

    description = "an exchange"

    def __init__(self, layout: Layout) -> None:
        self.layout, self.schema, self.lazy_columns = layout, layout.schema, layout.lazy
        self._results: Sequence[MapResult] = ()

    def bind(self, task: int, results: Sequence[MapResult], fetch: Fetch) -> None:
        self._task, self._results, self._fetch = task, results, fetch
        self.row_count = sum(int(result.rows[task]) for result in results)
        self.stored_bytes = sum(int(result.body_bytes[task]) for result in results)

    def reads(self, request: Request, context: Context) -> Iterator[Read]:
        for result in self._results:
            for column in request.columns:
                orders = result.orders[column.position]
                for form, order in zip(ordered_dictionaries(column.form), orders, strict=True):
                    form.learn(order)
        for result in self._results:
            if rows := int(result.rows[self._task]):
                # A reply is received, decompressed, and in part moved into alignment.
                working_bytes = 3 * (REPLY_BYTES // 2 + result.largest_chunk_bytes)
                batches, size = (
                    self._batches(result, request, context),
                    result.body_bytes[self._task],
                )
                yield Read(batches, working_bytes, rows, int(size), "fetching blocks")

    def _batches(
        self, result: MapResult, request: Request, context: Context
    ) -> Iterator[pa.RecordBatch]:
        wanted, layout = [column.position for column in request.columns], self.layout
        streams = [i for i, own in enumerate(layout.streams) if set(own) & set(wanted)] or [0]
        schemas, schema = list(map(layout.stream_schema, streams)), schema_of(request.columns)
        fetched = [column for stream in streams for column in layout.streams[stream]]
        forms = PlainSchema(schema)
        chunk: int | None = 0
        while chunk is not None:
            reply = self._fetch(result.address, result.name, self._task, chunk, streams)
            for parts in reply.batches(schemas):
                columns = [column for part in parts for column in part.columns]
                batch = batch_of(schema, [columns[fetched.index(p)] for p in wanted], len(parts[0]))
                if batch.nbytes > 2 * context.batch_bytes * len(batch):
                    context.job.make_room_for_row(batch.nbytes, "a row from another task")
                context.job.count("read", batch.num_rows)
                # A copy, since the whole reply would live as long as any part of it.
                yield from (concat([part]) for part in cut(batch, forms, context.batch_bytes))
            chunk = reply.next_chunk


def ordered_dictionaries(form: Form) -> list[OrderedDictionaryForm]:
    return [each for each in form.walk() if isinstance(each, OrderedDictionaryForm)]
