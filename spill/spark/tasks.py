"""What all the functions that Spark runs for spill have in common."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame
from pyspark.sql.types import StructField, StructType

from spill.runtime.options import RunOptions


def numbered_names(count: int) -> list[str]:
    return [f"_{index}" for index in range(count)]


def mapped(
    frame: DataFrame,
    function: Callable[[Iterator[pa.RecordBatch]], Iterable[pa.RecordBatch]],
    schema: StructType,
) -> DataFrame:
    """`mapInArrow`, which by itself fails on a name that is repeated, or has a dot in it."""
    names = numbered_names(len(schema))

    def renamed(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (batch.rename_columns(names) for batch in function(iter(batches)))

    fields = zip(names, schema, strict=True)
    numbered = StructType([StructField(n, f.dataType, f.nullable, f.metadata) for n, f in fields])
    given = frame.toDF(*numbered_names(len(frame.columns)))
    return given.mapInArrow(renamed, numbered).toDF(*schema.names)


def this_task() -> TaskContext:
    context = TaskContext.get()
    assert context is not None
    return context


def on_this_tasks_cores(options: RunOptions) -> RunOptions:
    return replace(options, threads=max(int(this_task().cpus()), 1))
