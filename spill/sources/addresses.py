"""Wide values that stay in their files, while their addresses go through a plan in their place."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from spill.batches.row_sets import Rows, picked
from spill.formats.reading import ADDRESSED, Context, Cursor, Locator, Wanted, schema_of
from spill.io.files import InputFile, OpenFile
from spill_kernels import Int64s
from spill_rowformat.parts import assemble, batch_of, int64s, offsets_of
from spill_rowformat.plain import plain_schema
from spill_rowformat.plain.converter import running_totals
from spill_rowformat.type_tree import Kind, kind_and_width

# An address is a file's number, and then this many bits of offset. No value lies at address 0.
OFFSET_BITS = 46
# What finding a row takes, and its address.
_LOCATING_BYTES = 128
# Wanted values that are less than this share of their stretch of a file are asked for one by one.
_DENSE_SHARE = 1 / 4


def has_addressable_type(data_type: pa.DataType) -> bool:
    """Whether a value without nulls is nothing but some bytes: a string, or a list of numbers."""
    kind, _ = kind_and_width(data_type)
    if kind in (Kind.LIST, Kind.FIXED_LIST):
        return Kind.SIGNED <= kind_and_width(data_type.value_type)[0] <= Kind.FLOAT
    return kind == Kind.BINARY or bool(pa.types.is_fixed_size_binary(data_type))


class AddressCursor(Cursor):
    """Reads only the rows that its locator cannot find."""

    def __init__(
        self,
        file: InputFile,
        file_number: int,
        column: Wanted,
        locator: Locator | None,
        values: Cursor,
        context: Context,
    ) -> None:
        self._file, self._base = file, file_number << OFFSET_BITS
        self._locator, self._values, self._context = locator, values, context
        self._plain = plain_schema(schema_of([column._replace(is_left=False)]))
        self._schema, self._opened = schema_of([column]), list[OpenFile]()
        self.weigh_like(values)
        self.working_bytes += 2 * context.batch_bytes + (locator.working_bytes if locator else 0)

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        step = max(self._context.batch_bytes // _LOCATING_BYTES, 1)
        for window in (rows[start : start + step] for start in range(0, len(rows), step)):
            addresses, sizes = self._locate(window)
            missing, done = np.flatnonzero(sizes == 0), 0
            for values in self._values.take(picked(window, missing)) if len(missing) else ():
                own, missing = missing[: len(values)], missing[len(values) :]
                part = slice(done, done := int(missing[0]) if len(missing) else len(window))
                yield self._batch(addresses[part], sizes[part], own - part.start, values)
                del values
            if done < len(window):
                yield self._batch(addresses, sizes, missing, None)

    def close(self) -> None:
        self._locator = None
        self._values.close()
        for file in self._opened:
            file.close()

    def _locate(self, rows: Rows) -> tuple[Int64s, Int64s]:
        """It also gets them into the system's cache, from which they will be read in any order."""
        if self._locator is None:
            return np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64)
        (file,) = self._opened = self._opened or [self._context.open(self._file)]
        offsets, sizes = self._locator.locate(file, rows)
        if len(starts := offsets[sizes > 0]):
            stops = starts + sizes[sizes > 0]
            if sizes.sum() > _DENSE_SHARE * (stops[-1] - starts[0]):
                file.cache(int(starts[0]), int(stops[-1]))
            else:
                file.will_need(starts, stops)
        return (self._base + offsets) * (sizes > 0), sizes

    def _batch(
        self, addresses: Int64s, sizes: Int64s, places: Int64s, values: pa.RecordBatch | None
    ) -> pa.RecordBatch:
        """`values` are those of the rows at these places, which have no address."""
        sizes, lengths, data = sizes.copy(), np.zeros(len(sizes), np.int64), pa.py_buffer(b"")
        if values is not None:
            rows = self._plain.encoder.encode(values)
            sizes[places] = self._plain.plain_sizes(values)
            lengths[places], data = np.diff(offsets_of(rows)[0]), rows.buffers()[2]
        offsets = pa.py_buffer(running_totals(lengths))
        rows = assemble(pa.large_binary(), len(sizes), [None, offsets, data])
        fields = [int64s(addresses.copy()), int64s(sizes), rows]
        return batch_of(self._schema, [assemble(ADDRESSED, len(sizes), [None], fields)], len(sizes))
