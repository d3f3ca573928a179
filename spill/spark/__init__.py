"""Lazy columns inside Spark. It needs the extra `spark`."""

try:
    import pyspark as _  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("spill.spark needs PySpark: install spill with the extra 'spark'")
    raise

from spill.spark.by_hand import pack, unpack
from spill.spark.query import LazyQuery, lazy

__all__ = ["LazyQuery", "lazy", "pack", "unpack"]
