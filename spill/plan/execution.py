"""Runs a plan into files or into a stream of batches."""

import itertools
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from spill.errors import OutputError
from spill.operators.base import Operator, Transform
from spill.operators.scan import Scan
from spill.plan.flow import LAZY_MODES, OUTPUT, STORAGE
from spill.plan.node import Lowering, Node
from spill.plan.scan import ScanNode
from spill.runtime.job import Job
from spill.runtime.options import RunOptions, check_choice
from spill.runtime.stats import Stats
from spill.writers.base import Format
from spill.writers.batches import BatchFormat
from spill.writers.destination import Destination
from spill.writers.sink import Sink
from spill_rowformat.plain import PlainSchema

# Several pieces to a file let the last one fill it closely.
_PIECES_PER_FILE = 4


@dataclass
class Program:
    """A plan as operators, ready to run once."""

    root: Node
    lowering: Lowering
    operator: Operator
    output_steps: list[Transform]
    """These decode the operator's batches, on the sink's threads."""
    schema: PlainSchema

    def start(self, job: Job, output: Format, max_piece_bytes: int | None = None) -> Sink:
        operators = [*self.operator.walk(), *self.output_steps]
        for operator in operators:
            operator.prepare(job)
        counts = [each.source.row_count for each in operators if isinstance(each, Scan)]
        job.expected_rows["read"] = None if None in counts else sum(filter(None, counts))
        job.expected_rows["write"] = self.root.row_count
        return Sink(job, self.output_steps, output, max_piece_bytes)

    def new_job(self, options: RunOptions) -> Job:
        return Job(options, sum(operator.holds_rows for operator in self.operator.walk()))


def lower(root: Node, lazy: str, ordered: bool, output: type[Format] = BatchFormat) -> Program:
    check_choice("lazy", lazy, LAZY_MODES)
    lowering, positions = Lowering(lazy), range(len(root.schema))
    reader = STORAGE if output.stores_lazy_rows else OUTPUT
    flow = root.lower_in_order(lowering, dict.fromkeys(positions, reader), ordered)
    operator = flow.operator
    if output.stores_lazy_rows:
        flow.arrange_for_storage(positions)
        if all(isinstance(each, Scan | Transform) for each in operator.walk()):
            operator = flow.operator  # The sink then gathers packed rows, and so more of them.
    else:
        flow.read(positions, OUTPUT)
        flow.arrange([flow.columns[position] for position in positions])

    steps: list[Transform] = []
    for step in itertools.takewhile(lambda each: each is not operator, flow.operator.walk()):
        assert isinstance(step, Transform)
        steps.insert(0, step)
    schema = PlainSchema(root.schema, [flow.columns[position].form for position in positions])
    return Program(root, lowering, operator, steps, schema)


def write(program: Program, destination: Destination, output: Format, options: RunOptions) -> Stats:
    scans = [node for _, node in program.root.walk() if isinstance(node, ScanNode)]
    destination.check([scan.source.listing for scan in scans if scan.source.listing])
    if options.timeline is not None and Path(options.timeline).resolve() == destination.path:
        raise OutputError("the timeline and the output cannot be the same file")
    max_file_bytes = destination.max_file_bytes
    with program.new_job(options) as job:
        sink = program.start(
            job, output, max_file_bytes and max(max_file_bytes // _PIECES_PER_FILE, 1)
        )
        job.admit()
        files = destination.write(
            sink.pieces(program.operator.labelled_batches()), output, sink.hold_metadata
        )
        return job.stats([str(path) for path in files], sum(path.stat().st_size for path in files))


def stream(program: Program, options: RunOptions) -> Generator[pa.RecordBatch, None, None]:
    with program.new_job(options) as job:
        sink = program.start(job, BatchFormat(program.schema))
        job.admit()
        for piece in sink.pieces(program.operator.labelled_batches()):
            yield piece.contents
            del piece
