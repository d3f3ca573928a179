"""A PySpark query, run with the columns that it only carries as lazy rows."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from spill.api.checks import listings_of
from spill.api.outputs import destination_of, partitioned
from spill.api.plan import Lazy, node_of
from spill.errors import PlanError, check_choice
from spill.formats.writing import FileOptions
from spill.planner.detector import LAZY_MODES
from spill.runtime.options import RunOptions
from spill.runtime.stats import Stats
from spill.spark.folders import with_keys_as_text
from spill.spark.inputs import open_input
from spill.spark.jvm import Catalyst
from spill.spark.rewriting import Rewrite
from spill.spark.sinks import Output, Result
from spill_memory import Size, parse_size
from spill_rowformat.errors import UnsupportedTypeError


def lazy(
    spark: SparkSession,
    query: Callable[..., DataFrame],
    /,
    *,
    lazy: Lazy = "auto",
    memory: Size = "512MB",
    **inputs: Any,
) -> "LazyQuery":
    """Plan `query`, which is called once, with a DataFrame for each input.

    Args:
        lazy: "auto" packs the nested columns that Spark would shuffle or sort without reading;
            "always", all the nested columns that it only carries; "never", none.
        memory: The most that each task may add to its Python worker.
        inputs: By the names of the query's parameters: paths, plans or Arrow tables. A DataFrame
            is passed on as it is.
    """
    check_choice("lazy", lazy, LAZY_MODES)
    if not hasattr(spark, "_sc"):
        raise PlanError(
            "lazy needs a classic SparkSession, whose plans can be read. "
            "On Spark Connect, use spill.spark.pack and unpack"
        )
    catalyst, options = Catalyst(spark), RunOptions(memory=parse_size(memory))
    opened = [
        open_input(catalyst, name, source, options)
        for name, source in inputs.items()
        if not isinstance(source, DataFrame)
    ]
    frame = query(**inputs | {each.name: each.frame for each in opened})
    if not isinstance(frame, DataFrame):
        raise TypeError(f"the query must return a DataFrame, not {type(frame).__name__}")
    return LazyQuery(Rewrite(catalyst, frame, opened, lazy), options)


class LazyQuery:
    """Made by `lazy`. It runs anew for each `write`, and each action on its frame."""

    def __init__(self, rewrite: Rewrite, options: RunOptions) -> None:
        self._rewrite, self._frame = rewrite, rewrite.frame(options)
        self._result = Result(rewrite.plain.schema, rewrite.packed_positions, options)

    def explain(self) -> str:
        """Who reads each input, and what happens to each of its columns, and why."""
        return self._rewrite.explain()

    def to_dataframe(self) -> DataFrame:
        """The query's result, with a last step that decodes the packed columns."""
        return self._result.unpacked(self._frame)

    def write(
        self,
        path: str | os.PathLike[str],
        *,
        filesystem: Any = None,
        format: str | None = None,
        compression: str | None = None,
        compression_level: int | None = None,
        row_group_size: int | None = None,
        max_file_size: Size | None = None,
        partition_by: str | Sequence[str] | None = None,
        overwrite: bool = False,
        sync: bool = True,
    ) -> Stats:
        """Run the query into a folder, which appears whole or not at all.

        The options are those of `Plan.write`. A name with an extension is one file, which one task
        writes. The figures are those of the tasks that write.
        """
        names = self._result.schema.names
        if len({name.casefold() for name in names}) < len(names):
            raise PlanError(f"each column needs a name of its own to be written: {names}")
        try:
            rows = self._result.node(iter(()))
        except UnsupportedTypeError as error:
            raise UnsupportedTypeError(f"{error}: use to_dataframe().write instead") from None
        target = os.fspath(path)
        destination = destination_of(
            partitioned(rows, partition_by, None),
            target if os.path.splitext(target)[1] else os.path.join(target, ""),
            filesystem,
            format,
            FileOptions(
                compression=compression,
                compression_level=compression_level,
                group_rows=row_group_size,
            ),
            max_file_size=max_file_size,
            overwrite=overwrite,
            sync=sync,
        )
        plans = (node_of(each.plan) for each in self._rewrite.inputs)
        destination.check([listing for plan in plans for listing in listings_of(plan)])
        keys = destination.folder_keys
        output = Output(self._result.with_text_in(keys), destination)
        return output.write(with_keys_as_text(self._frame, keys))
