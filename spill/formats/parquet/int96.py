"""The unit in which to read INT96 timestamps, whose range and precision no Arrow unit has."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from spill.formats.parquet.metadata import Footer
from spill.formats.parquet.trailer import Readable
from spill_kernels import Int64s
from spill_kernels.raw import POOL
from spill_rowformat.parts import child_fields, values_of

_INT96 = 3


def has_int96(footer: Footer) -> bool:
    return bool((footer.elements["type"] == _INT96).any())


def is_by_spark(footer: Footer) -> bool:
    """Its instants are microseconds. pyarrow copies its keys, but also adds one."""
    keys = footer.without_groups.metadata or {}
    return b"ARROW:schema" not in keys and any(key.startswith(b"org.apache.spark.") for key in keys)


def lossless_unit(file: Readable, footer: Footer) -> str:
    """Reads every such value. Raises ValueError if no unit holds them all."""
    columns = footer.without_groups.schema
    leaves = [i for i in range(footer.leaf_count) if columns.column(i).physical_type == "INT96"]

    def holds(test: Callable[[Int64s, Int64s, Int64s], NDArray[np.bool_]]) -> bool:
        """Of every value, in units of which all but milliseconds may have wrapped around."""
        parts = zip(
            *(_values(file, footer, leaves, unit) for unit in ("ms", "us", "ns")), strict=True
        )
        return all(test(*each).all() for each in parts)

    if holds(lambda ms, us, ns: abs(ns // 10**6 - ms) <= 1):
        return "ns"
    if holds(lambda ms, us, ns: (abs(us // 10**3 - ms) <= 1) & (us * 1000 == ns)):
        return "us"
    # Before 1970, Arrow has written a negative time of day, which only nanoseconds get right.
    is_by_arrow = footer.without_groups.created_by.startswith("parquet-cpp")
    if is_by_arrow and holds(
        lambda ms, us, ns: (
            (abs(ns // 10**6 - ms) <= 1)
            | ((ns < 0) & (abs(ns // 10**6 + 2**64 // 10**6 - ms) <= 2))
        )
    ):
        return "ns"
    raise ValueError(
        "its INT96 timestamps have nanoseconds, and also lie outside the years 1677 to 2262: "
        "no Arrow type holds them all"
    )


def _values(file: Readable, footer: Footer, leaves: Sequence[int], unit: str) -> Iterator[Int64s]:
    for group in range(len(footer.groups)):
        (reader := pq.ParquetReader(POOL)).open(
            file.native,
            metadata=footer.for_pyarrow([footer.group_bytes(group)]),
            coerce_int96_timestamp_unit=unit,
            pre_buffer=False,
            buffer_size=1 << 20,
        )
        for leaf in leaves:
            for batch in reader.iter_batches(1 << 13, [0], [leaf], use_threads=False):
                array = batch.column(0)
                while child_fields(array.type):
                    array = array.field(0) if pa.types.is_struct(array.type) else array.values
                yield values_of(array.drop_null(), 1, np.int64)
