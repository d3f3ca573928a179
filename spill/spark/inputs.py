"""An input of a query, as plain Spark has it, and whether spill's scan may stand in for that."""

import contextlib
import functools
import os
import urllib.parse
from collections.abc import Collection, Iterable, Sequence
from typing import Any, cast

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from spill.api.inputs import scan
from spill.api.plan import Plan, node_of
from spill.errors import PlanError
from spill.formats.orc import ORC
from spill.formats.parquet import PARQUET
from spill.formats.registry import format_of_file, open_file
from spill.logical.scan import Scan
from spill.runtime.options import RunOptions
from spill.sources.dataset import Dataset
from spill.spark.conditions import Condition
from spill.spark.folders import ESCAPED_UTF8
from spill.spark.jvm import Catalyst
from spill.spark.scanning import scanned
from spill.spark.types import is_read_alike, spark_field
from spill_rowformat.plain import converter_of

_OLD_CALENDAR_KEYS = b"org.apache.spark.legacyDateTime", b"org.apache.spark.legacyINT96"
_WRITER_KEY, _FIRST_MODERN_WRITER = b"org.apache.spark.version", b"3.1"


def open_input(catalyst: Catalyst, name: str, source: Any, options: RunOptions) -> "Input":
    plan = scan(source)
    if len(set(names := plan.schema.names)) < len(names) or not names:
        raise PlanError(f"the input {name!r} needs columns, each with a name of its own: {names}")
    paths = source if isinstance(source, list | tuple) else [source]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        files = cast(Scan, node_of(plan)).source
        if isinstance(files, Dataset) and (frame := _read_by_spark(catalyst, files, paths)):
            return SharedInput(name, plan, frame, files)
    schema = StructType(list(map(spark_field, plan.schema)))
    return Input(name, plan, scanned(catalyst, plan, schema, range(len(schema)), (), options))


class Input:
    """One that only spill can read."""

    can_spark_read = False

    def __init__(self, name: str, plan: Plan, frame: DataFrame) -> None:
        """`frame` is what the query is given."""
        self.name, self.plan, self.frame, self.schema = name, plan, frame, frame.schema

    def doubt(self, columns: Collection[int]) -> str | None:
        """Why spill might read these otherwise than the frame has them."""
        return None

    def filtered(self, conditions: Iterable[tuple[int, Condition]]) -> tuple[Plan, list[str]]:
        """By those conditions on its columns that the scan can take; and these in words."""
        plan, taken = self.plan, []
        for column, condition in conditions:
            field = plan.schema.field(self.schema[column].name)
            if (expression := condition.on(field)) is not None:
                plan = plan.filter(expression)
                taken.append(f"{field.name} {condition}")
        return plan, taken


class SharedInput(Input):
    """Files that Spark can read too. What it makes of them is what counts."""

    can_spark_read = True

    def __init__(self, name: str, plan: Plan, frame: DataFrame, files: Dataset) -> None:
        super().__init__(name, plan, frame)
        self._files = files
        self._keys = {key.casefold() for keys in files.listing.partitions for key in keys}

    def doubt(self, columns: Collection[int]) -> str | None:
        sparks = (urllib.parse.unquote(os.path.basename(uri)) for uri in self.frame.inputFiles())
        if sorted(sparks) != sorted(file.path.name for file in self._files.listing.files):
            return "Spark finds other files there than spill does"
        for field in (self.schema[column] for column in columns):
            ours = self.plan.schema.get_field_index(field.name)
            if ours < 0 or ours in self._files.conflicts:
                return f"the files disagree about {field.name!r}"
            if not is_read_alike(self.plan.schema[ours], field):
                return f"only Spark reads {field.name!r} as {field.dataType.simpleString()}"
            if field.name.casefold() in self._keys and not self._is_plain_key(field.name):
                return f"Spark takes {field.name!r} from the folders' names in its own way"
            if _has_dates(self.plan.schema[ours]) and self._may_have_old_calendar:
                return f"Spark may shift the dates in {field.name!r}"
        return None

    def _is_plain_key(self, name: str) -> bool:
        """To Spark, a folder beats a file's own column, and each escaped byte is a character."""
        folders = (str(file.path.parent) for file in self._files.listing.files)
        return name in self._files.folder_keys and not any(map(ESCAPED_UTF8.search, folders))

    @functools.cached_property
    def _may_have_old_calendar(self) -> bool:
        """Spark then moves early dates to today's calendar, and perhaps times to another zone."""
        files = self._files.listing.files
        footers = (open_file(file).schema.metadata or {} for file in files)
        return format_of_file(files[0]) is ORC or any(
            footer.get(_WRITER_KEY, _FIRST_MODERN_WRITER) < _FIRST_MODERN_WRITER
            or any(key in footer for key in _OLD_CALENDAR_KEYS)
            for footer in footers
        )


def _read_by_spark(catalyst: Catalyst, files: Dataset, paths: Sequence[Any]) -> DataFrame | None:
    found = format_of_file(files.listing.files[0])
    if found is PARQUET or found is ORC:
        pairs = zip(paths, files.listing.given, strict=True)
        whole = [os.fspath(path) if own.volume.is_remote else str(own) for path, own in pairs]
        # It may lack the store's connector, and it refuses some types, such as nanoseconds.
        with contextlib.suppress(PySparkException, Py4JJavaError):
            return catalyst.spark.read.format(found.name).load(whole)
    return None


def _has_dates(field: pa.Field) -> bool:
    return any(pa.types.is_temporal(each.plain_type) for each in converter_of(field).walk())
