"""What a task does with its stage's rows: count them, sample them, map them, or write them."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from spill.cluster.blocks import BlockWriter, MapOutput, Routed
from spill.cluster.exchange import (
    ExchangeSource,
    Fetch,
    Layout,
    MapResult,
    ordered_dictionaries,
)
from spill.cluster.nodes import NumberNode, SplitScanNode
from spill.cluster.partitioning import ByRange, Partitioning
from spill.plan import execution
from spill.plan.node import Node
from spill.plan.scan import ScanNode
from spill.runtime.options import RunOptions
from spill.runtime.stats import Stats
from spill.writers.base import Format
from spill.writers.destination import Destination


class Host(NamedTuple):
    """What a task has of its worker."""

    address: str
    options: RunOptions
    fetch: Fetch
    new_output: Callable[[int], tuple[str, MapOutput]]


class Finished(NamedTuple):
    value: Any
    stats: Stats


@dataclass
class Work:
    """A stage's plan, and what to do with its rows. It is pickled once for all its tasks."""

    root: Node
    lazy: str

    def bind(self, task: int, inputs: dict[str, list[MapResult]], host: Host) -> None:
        for node in [node for _, node in self.root.walk()]:
            if isinstance(node, SplitScanNode | NumberNode):
                node.bind(task)
            elif isinstance(node, ScanNode) and isinstance(node.source, ExchangeSource):
                node.source.bind(task, inputs[node.source.layout.name], host.fetch)

    def run(self, task: int, host: Host) -> Finished:
        raise NotImplementedError


class Count(Work):
    def run(self, task: int, host: Host) -> Finished:
        program = execution.lower(self.root, self.lazy, ordered=False)
        with program.new_job(host.options) as job:
            program.prepare(job)
            job.admit()
            return Finished(sum(map(len, program.last.batches())), job.stats())


@dataclass
class Sample(Work):
    partitioning: ByRange

    def run(self, task: int, host: Host) -> Finished:
        program = execution.lower(self.root, self.lazy, ordered=False)
        with program.new_job(host.options) as job:
            program.prepare(job)
            job.reserve("sample", 4 * job.batch_bytes)
            job.admit()
            sample = self.partitioning.sample(program.last.batches(), program.last.schema, task)
            return Finished(sample, job.stats())


@dataclass
class Map(Work):
    layout: Layout
    partitioning: Partitioning
    tasks: int

    def run(self, task: int, host: Host) -> Finished:
        place = self.layout.columns.index
        lazy = [place(column) for column in self.layout.columns if column in self.layout.lazy]
        program = execution.lower(self.root, self.lazy, ordered=False, stored_lazily=lazy)
        schema, keys = program.last.schema, list(map(place, self.partitioning.keys))
        route = self.partitioning.router(schema, keys, self.tasks)
        streams = [list(map(place, stream)) for stream in self.layout.streams]
        name, output = host.new_output(self.tasks)
        with program.new_job(host.options) as job:
            program.prepare(job)
            writer = BlockWriter(job, schema, streams, host.options.spill_codec, output)
            job.admit()
            for routed in program.last.mapped(lambda batch: [Routed(batch, route(batch))]):
                writer.add(routed)
                del routed
            writer.finish()
            job.count("exchanged_bytes", output.file.size)
            orders = {
                column: [each.order for each in ordered_dictionaries(form)]
                for column, form in zip(self.layout.columns, program.schema.forms, strict=True)
            }
            sizes = output.rows, output.body_bytes, output.largest_chunk_bytes
            return Finished(MapResult(host.address, name, *sizes, orders), job.stats())


@dataclass
class Write(Work):
    destination: Destination
    staging: Path
    schema: pa.Schema
    format: type[Format]
    compression: str | None

    def run(self, task: int, host: Host) -> Finished:
        program = execution.lower_for(self.root, self.lazy, False, self.format)
        output = self.format(program.schema_as(self.schema), self.compression)
        with program.new_job(host.options) as job:
            sink = program.start(job, output, self.destination)
            job.admit()
            pieces = sink.pieces(program.operator.labelled_batches())
            prefix = f"{task}-{secrets.token_hex(4)}"  # An earlier try may still be writing.
            staged = self.destination.stage(
                self.staging, prefix, pieces, output, sink.hold_metadata
            )
            return Finished(staged, job.stats())
