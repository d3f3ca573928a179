"""spill's scan as a Spark frame: executors read the files, and pack before the JVM sees a row."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame, functions
from pyspark.sql.types import BinaryType, StructField, StructType

from spill.api.plan import Plan, node_of
from spill.execution.operator import Assignment
from spill.planner.distribution import TASKS_PER_WORKER, Cluster
from spill.planner.planning import Blueprint, make_blueprint
from spill.runtime.options import RunOptions
from spill.spark.jvm import Catalyst
from spill.spark.tasks import numbered_names, on_this_tasks_cores
from spill.spark.types import arrow_field, conformed
from spill_rowformat.parts import batch_of
from spill_rowformat.rows import encode_rows

# Spark's own tasks read this much, unless it is told otherwise.
_TASK_BYTES = 128 << 20


def scanned(
    catalyst: Catalyst,
    plan: Plan,
    schema: StructType,
    needed: Sequence[int],
    packed: Collection[int],
    options: RunOptions,
) -> DataFrame:
    """It has all the columns of `schema`, but those that are not needed are null, and unread."""
    fields, stored_bytes = list(schema), node_of(plan).expected_bytes
    read = pa.schema([arrow_field(fields[column]) for column in needed])
    convert = ForSpark(read, [column in packed for column in needed])
    plan = plan.select(read.names).map_batches(convert, schema=convert.result)
    cores = catalyst.spark.sparkContext.defaultParallelism
    workers = max(cores, (stored_bytes or 0) // (_TASK_BYTES * TASKS_PER_WORKER))
    blueprint, tasks = _in_tasks(plan, Cluster(workers))

    types = [BinaryType() if column in packed else fields[column].dataType for column in needed]
    frame = catalyst.task_numbers(tasks, stored_bytes).mapInArrow(
        functools.partial(_read, blueprint, options),
        StructType(list(map(StructField, convert.result.names, types))),
    )
    given = dict(zip(needed, map(functions.col, frame.columns), strict=True))
    return frame.select(
        [
            given.get(column, functions.lit(None).cast(field.dataType)).alias(field.name)
            for column, field in enumerate(fields)
        ]
    )


@dataclass(frozen=True)
class ForSpark:
    """Gives batches Spark's types, and makes some columns lazy rows of one field."""

    schema: pa.Schema
    is_packed: Sequence[bool]

    @functools.cached_property
    def result(self) -> pa.Schema:
        pairs = zip(self.schema.types, self.is_packed, strict=True)
        types = [pa.binary() if is_packed else own for own, is_packed in pairs]
        return pa.schema(zip(numbered_names(len(types)), types, strict=True))

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        batch = conformed(batch, self.schema)
        columns = [
            encode_rows(batch.select([index])).cast(pa.binary()) if is_packed else batch[index]
            for index, is_packed in enumerate(self.is_packed)
        ]
        return batch_of(self.result, columns, batch.num_rows)


def _in_tasks(plan: Plan, cluster: Cluster) -> tuple[Blueprint, int]:
    """A plan whose tasks would have to exchange rows runs as one."""
    blueprint = make_blueprint(node_of(plan), cluster=cluster)
    program = blueprint.program()
    return (make_blueprint(node_of(plan)), 1) if program.stages else (blueprint, program.tasks)


def _read(
    blueprint: Blueprint, options: RunOptions, tasks: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for number in (number for batch in tasks for number in batch[0].to_pylist()):
        (program := blueprint.program()).last.bind(Assignment(number))
        yield from program.stream(on_this_tasks_cores(options))
