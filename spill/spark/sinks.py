"""The end of a query: tasks decode its lazy columns, into files or back into a frame."""

import functools
import json
import pickle
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import BinaryType, StringType, StructField, StructType

from spill.api.outputs import partitioned
from spill.batches.sizing import compact, cut, held_bytes
from spill.execution.output.destination import Destination
from spill.execution.program import Program, new_job
from spill.formats.reading import Context
from spill.logical.node import Node
from spill.logical.scan import Scan
from spill.planner.planning import make_blueprint
from spill.runtime.options import RunOptions
from spill.runtime.stats import Stats, added_up
from spill.runtime.tasks import Task
from spill.sources.request import Read, Request, Source
from spill.spark.folders import in_sparks_folder
from spill.spark.tasks import mapped, on_this_tasks_cores, this_task
from spill.spark.types import arrow_field, conformed
from spill_rowformat.plain import plain_schema

_ROW_METADATA_KEY = "org.apache.spark.sql.parquet.row.metadata"
_ARRIVING = "a batch from Spark, whose size is spark.sql.execution.arrow.maxBytesPerBatch,"
_OUTCOME = StructType([StructField("outcome", BinaryType())])


@dataclass(frozen=True)
class Result:
    """A query's columns once they are decoded, and which of them are packed until then."""

    schema: StructType
    packed: frozenset[int]
    options: RunOptions

    def unpacked(self, frame: DataFrame) -> DataFrame:
        return mapped(frame, self._unpack, self.schema) if self.packed else frame

    def with_text_in(self, names: Collection[str]) -> "Result":
        fields = [StructField(f.name, StringType()) if f.name in names else f for f in self.schema]
        return replace(self, schema=StructType(fields))

    def node(self, batches: Iterator[pa.RecordBatch]) -> Node:
        # Spark believes this over the file, and so gets back just its own types.
        described = {_ROW_METADATA_KEY: json.dumps(self.schema.jsonValue())}
        schema = pa.schema(list(map(arrow_field, self.schema)), described)
        return Scan.of(_Arrivals(schema, self.packed, batches), True)

    def _unpack(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        program = make_blueprint(self.node(batches)).program()
        return program.stream(on_this_tasks_cores(self.options))


@dataclass(frozen=True)
class Output:
    result: Result
    destination: Destination

    def write(self, frame: DataFrame) -> Stats:
        """Spark gives the outcome of one attempt at each task, and only those files are kept."""
        destination, started = self.destination, time.perf_counter()
        empty_output = self._program(iter(())).encoder_for(destination)
        with destination.staging() as staging:
            frame = frame if destination.is_folder else frame.coalesce(1)
            tasks = mapped(frame, functools.partial(self._stage, staging), _OUTCOME)
            outcomes = [pickle.loads(row.outcome) for row in tasks.collect()]
            staged = [in_sparks_folder(file) for files, _ in outcomes for file in files]
            written = destination.publish_chosen(staged, empty_output)
        return replace(
            added_up([stats for _, stats in outcomes]),
            seconds=time.perf_counter() - started,
            files=tuple(str(file.path) for file in written),
            output_bytes=sum(file.size for file in written),
        )

    def _program(self, batches: Iterator[pa.RecordBatch]) -> Program:
        node = partitioned(self.result.node(batches), self.destination.folder_keys or None, None)
        stores_lazy_rows = self.destination.format.encoder.stores_lazy_rows
        return make_blueprint(node, stores_lazy_rows=stores_lazy_rows).program()

    def _stage(self, staging: Path, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        program = self._program(batches)
        options = on_this_tasks_cores(self.result.options)
        with new_job(program.last, options, program.encoder_for(self.destination)) as job:
            files = program.stage(job, self.destination, staging, this_task().partitionId())
            outcome = pickle.dumps((files, job.stats()))
        yield pa.record_batch({"outcome": pa.array([outcome], pa.binary())})


class _Arrivals(Source):
    """The batches that the JVM sends one task."""

    description, is_parallel = "Spark's rows", False

    def __init__(
        self, schema: pa.Schema, packed: frozenset[int], batches: Iterator[pa.RecordBatch]
    ) -> None:
        self.schema, self.lazy_columns, self._batches = schema, packed, batches

    def reads(self, request: Request, context: Context) -> Iterator[Read]:
        yield Task(self._plain(request, context), purpose="reading from Spark")

    def _plain(self, request: Request, context: Context) -> Iterator[pa.RecordBatch]:
        positions = [column.position for column in request.columns]
        job, plain = context.job, plain_schema(schema := request.schema)
        with job.reserve(_ARRIVING, 0) as memory:
            for whole in self._batches:
                # PySpark still holds one while it receives the next.
                if (more_bytes := 2 * held_bytes(whole) - memory.held_bytes) > 0:
                    job.grow(memory, more_bytes, _ARRIVING)
                whole = conformed(whole.select(positions), schema)
                for batch in cut(whole, plain, context.batch_bytes):
                    context.count_input(batch.num_rows)
                    yield compact(batch)
                batch = whole = None
