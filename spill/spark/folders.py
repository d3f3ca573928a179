"""Hive folders as Spark names them, which is the only way that it is sure to read."""

import re
import urllib.parse
from collections.abc import Collection

from pyspark.sql import DataFrame, functions

from spill.execution.output.destination import Written
from spill.spark.tasks import numbered_names

ESCAPED_UTF8 = re.compile("(?:%[89A-F][0-9A-F])+", re.IGNORECASE)


def with_keys_as_text(frame: DataFrame, keys: Collection[str]) -> DataFrame:
    """Times are in the session's zone, and an empty string is a null."""
    numbered = frame.toDF(*numbered_names(len(frame.columns)))
    columns = map(functions.col, numbered.columns)
    return numbered.select(
        [
            (
                functions.nullif(own.cast("string"), functions.lit("")) if name in keys else own
            ).alias(name)
            for name, own in zip(frame.columns, columns, strict=True)
        ]
    )


def in_sparks_folder(file: Written) -> Written:
    """It escapes nothing but ASCII."""
    if not isinstance(file.partition, str):
        return file
    folder = ESCAPED_UTF8.sub(lambda found: urllib.parse.unquote(found[0]), file.partition)
    return file._replace(partition=folder)
