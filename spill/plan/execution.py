"""Runs a plan into files or into a stream of batches."""

import itertools
from collections.abc import Collection, Generator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from spill.errors import OutputError
from spill.operators.base import Operator, Transform
from spill.operators.scan import Scan
from spill.plan.flow import LAZY_MODES, OUTPUT, STORAGE
from spill.plan.node import Lowering, Node
from spill.plan.scan import ScanNode
from spill.readers.paths import Listing
from spill.runtime.job import Job
from spill.runtime.options import RunOptions, check_choice
from spill.runtime.stats import Stats
from spill.storage.table import is_stored_lazily
from spill.writers.base import Format
from spill.writers.batches import BatchFormat, PlainBatchFormat, of_exact_size
from spill.writers.destination import Destination
from spill.writers.sink import Sink
from spill_rowformat.plain import PlainSchema, form_of

# Several pieces to a file let the last one fill it closely.
_PIECES_PER_FILE = 4


@dataclass
class Program:
    """A plan as operators, ready to run once."""

    root: Node
    lowering: Lowering
    operator: Operator
    last: Operator
    """The steps from `operator` to this one decode its batches. A sink runs them on its threads."""
    schema: PlainSchema

    def new_job(self, options: RunOptions) -> Job:
        return Job(options, sum(operator.holds_rows for operator in self.operator.walk()))

    def schema_as(self, schema: pa.Schema) -> PlainSchema:
        """The same columns, with other metadata."""
        return PlainSchema(schema, self.schema.forms)

    def prepare(self, job: Job) -> None:
        scans = [each for each in self.last.walk() if isinstance(each, Scan)]
        job.scan_count = max(len(scans), 1)
        for operator in self.last.walk():
            operator.prepare(job)
        counts = [each.row_count for each in scans]
        job.expected_rows["read"] = None if None in counts else sum(filter(None, counts))
        job.expected_rows["write"] = self.root.row_count

    def start(self, job: Job, output: Format, destination: Destination | None = None) -> Sink:
        self.prepare(job)
        steps: list[Transform] = []
        for step in itertools.takewhile(lambda each: each is not self.operator, self.last.walk()):
            assert isinstance(step, Transform)
            steps.insert(0, step)
        if destination is None:
            return Sink(job, steps, output, None)
        job.reserve("upload", destination.place.buffer_bytes)
        max_bytes = destination.max_file_bytes
        return Sink(job, steps, output, max_bytes and max(max_bytes // _PIECES_PER_FILE, 1))


def lower(
    root: Node, lazy: str, ordered: bool, stored_lazily: Collection[int] | None = None
) -> Program:
    """The columns that are `stored_lazily` come out as lazy rows, each of its own."""
    check_choice("lazy", lazy, LAZY_MODES)
    lowering, positions = Lowering(lazy), range(len(root.schema))
    reader = OUTPUT if stored_lazily is None else STORAGE
    flow = root.lower_in_order(lowering, dict.fromkeys(positions, reader), ordered)
    operator = flow.operator
    flow.arrange_output(positions, stored_lazily or ())
    if stored_lazily and all(isinstance(each, Scan | Transform) for each in operator.walk()):
        operator = flow.operator  # The sink then gathers packed rows, and so more of them.
    schema = PlainSchema(root.schema, [flow.columns[position].form for position in positions])
    return Program(root, lowering, operator, flow.operator, schema)


def lower_for(root: Node, lazy: str, ordered: bool, output: type[Format]) -> Program:
    nested = [i for i, field in enumerate(root.schema) if is_stored_lazily(form_of(field))]
    return lower(root, lazy, ordered, nested if output.stores_lazy_rows else None)


def listings_of(root: Node) -> list[Listing]:
    scans = [node for _, node in root.walk() if isinstance(node, ScanNode)]
    return [scan.source.listing for scan in scans if scan.source.listing]


def check_destination(root: Node, destination: Destination) -> None:
    destination.check(listings_of(root))
    destination.check_size(_stored_bytes_if_all_are_kept(root))


def _stored_bytes_if_all_are_kept(node: Node) -> int:
    """Of the files that a plan only puts in another order. For any other plan, 0."""
    while not isinstance(node, ScanNode):
        if [(each.row_count, len(each.schema)) for each in node.inputs] != [
            (node.row_count, len(node.schema))
        ]:
            return 0
        (node,) = node.inputs
    is_whole = node.source.listing and node.row_count == node.source.row_count
    return node.source.stored_bytes or 0 if is_whole else 0


def write(program: Program, destination: Destination, output: Format, options: RunOptions) -> Stats:
    check_destination(program.root, destination)
    if options.timeline is not None and Path(options.timeline).resolve() == destination.path:
        raise OutputError("the timeline and the output cannot be the same file")
    with program.new_job(options) as job:
        sink = program.start(job, output, destination)
        job.admit()
        pieces = sink.pieces(program.operator.labelled_batches())
        files = destination.write(pieces, output, sink.hold_metadata)
        return job.stats([str(file.path) for file in files], sum(file.size for file in files))


def stream(
    program: Program, options: RunOptions, batch_rows: int | None = None
) -> Generator[pa.RecordBatch, None, None]:
    with program.new_job(options) as job:
        sink = program.start(job, (PlainBatchFormat if batch_rows else BatchFormat)(program.schema))
        job.admit()
        batches = (piece.contents for piece in sink.pieces(program.operator.labelled_batches()))
        if batch_rows:
            yield from map(program.schema.from_plain, of_exact_size(batches, batch_rows, job))
        else:
            yield from batches
