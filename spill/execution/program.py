"""A plan as operators, and its run into files or into a stream of batches."""

import itertools
import secrets
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from spill.execution.exchange.stages import Stage
from spill.execution.operator import Operator, Transform
from spill.execution.output.batches import BatchEncoder, PlainBatchEncoder, of_exact_size
from spill.execution.output.destination import Destination, Written
from spill.execution.output.sink import Sink
from spill.execution.scan import Scan
from spill.formats.writing import Encoder
from spill.runtime.compiling import load_kernels_of
from spill.runtime.job import Job
from spill.runtime.options import RunOptions
from spill.runtime.stats import Stats
from spill_rowformat.plain import PlainSchema


def _scans_of(root: Operator) -> list[Scan]:
    return [each for each in root.walk() if isinstance(each, Scan)]


def new_job(root: Operator, options: RunOptions, output: Encoder | None = None) -> Job:
    """`output` is what will encode its rows, if anything does."""
    sources = [each.source for each in _scans_of(root)]
    file_types = [each for source in sources for each in source.file_types]
    load_kernels_of({Program, *map(type, [*root.walk(), *sources, output]), *file_types}, options)
    holders = root.most_at_once(lambda operator: operator.holds_rows)
    scans = root.most_at_once(lambda operator: isinstance(operator, Scan))
    return Job(options, holders, scans, max(len(operator.schema) for operator in root.walk()))


def prepare(root: Operator, job: Job) -> None:
    root.prepare_all(job)
    counts = [each.row_count for each in _scans_of(root)]
    job.expected_rows["read"] = None if None in counts else sum(filter(None, counts))


@dataclass
class Program:
    """It runs once."""

    operator: Operator
    last: Operator
    """The steps from `operator` to this one decode its batches. A sink runs them on its threads."""
    schema: PlainSchema
    row_count: int | None
    stages: Sequence[Stage]
    """On a cluster, those that its operators wait for."""
    tasks: int
    order: Sequence[tuple[int, bool]]

    def encoder_for(self, destination: Destination) -> Encoder:
        schema = destination.schema_of_each_file(self.schema.original)
        options = replace(destination.options, sorted_by=self.order)
        return destination.format.encoder(PlainSchema(schema, self.schema.converters), options)

    def start(self, job: Job, output: Encoder, destination: Destination | None = None) -> Sink:
        prepare(self.last, job)
        job.expected_rows["write"] = self.row_count
        steps: list[Transform] = []
        for step in itertools.takewhile(lambda each: each is not self.operator, self.last.walk()):
            assert isinstance(step, Transform)
            steps.insert(0, step)
        dictionary_bytes = sum(scan.ordered_dictionary_bytes for scan in _scans_of(self.last))
        if destination is None:
            return Sink(job, self.last.schema, steps, output, None, dictionary_bytes)
        job.reserve("upload", destination.place.buffer_bytes)
        file_bytes = destination.max_file_bytes
        return Sink(job, self.last.schema, steps, output, file_bytes, dictionary_bytes)

    def write(self, destination: Destination, output: Encoder, options: RunOptions) -> Stats:
        with new_job(self.last, options, output) as job:
            sink = self.start(job, output, destination)
            job.admit()
            pieces = sink.pieces(self.operator)
            files = destination.write(pieces, output, sink.hold_metadata)
            return job.stats([str(file.path) for file in files], sum(file.size for file in files))

    def stage(self, job: Job, destination: Destination, staging: Path, task: int) -> list[Written]:
        """As one of many tasks, whose files are published together."""
        sink = self.start(job, output := self.encoder_for(destination), destination)
        job.admit()
        prefix = f"{task}-{secrets.token_hex(4)}"  # An earlier try may still be writing.
        pieces = sink.pieces(self.operator)
        return destination.stage(staging, prefix, pieces, output, sink.hold_metadata)

    def stream(
        self, options: RunOptions, batch_rows: int | None = None
    ) -> Generator[pa.RecordBatch, None, None]:
        output = (PlainBatchEncoder if batch_rows else BatchEncoder)(self.schema)
        with new_job(self.last, options, output) as job:
            sink = self.start(job, output)
            job.admit()
            batches = (piece.contents for piece in sink.pieces(self.operator))
            if batch_rows:
                yield from map(self.schema.from_plain, of_exact_size(batches, batch_rows, job))
            else:
                yield from batches
