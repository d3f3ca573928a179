"""The values of a column that was left in its files, by their addresses."""

import sys
import threading
import time
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from spill.batches.copying import ROW_BITS
from spill.batches.gather import take
from spill.batches.sizing import least_row_bytes
from spill.formats.spans import read_fully
from spill.io.files import InputFile, OpenFile, reading
from spill.sources.addresses import OFFSET_BITS
from spill_kernels import Address, Int64s, kernel
from spill_kernels.raw import allocate, low_bits
from spill_memory import filesystem
from spill_rowformat.parts import assemble, batch_of, offset_dtype
from spill_rowformat.plain import plain_schema
from spill_rowformat.plain.converter import running_totals
from spill_rowformat.type_tree import Kind, kind_and_width
from spill_rowformat.validation import validate_leaves

_OFFSET_MASK = (1 << OFFSET_BITS) - 1
_SAMPLED_ROWS = 4
# Spilling the values instead would move them about this fast, even on a modest disk.
_SPILLED_BYTES_PER_SECOND = 100e6
# A hiccup of the disk is no reason to give up.
_PATIENCE_SECONDS = 0.5


class Payload:
    """For one run of a plan. Threads may share it."""

    def __init__(self, files: Sequence[InputFile], field: pa.Field) -> None:
        self.field, self._files, self._plain = field, files, plain_schema(pa.schema([field]))
        self._opened: dict[int, OpenFile] = {}
        self._descriptors = np.full(len(files), -1)
        self._lock, self._lost_seconds = threading.Lock(), 0.0

    @property
    def is_slow(self) -> bool:
        """Whether reads have been waiting on the disk for longer than spilling would take."""
        return self._lost_seconds > _PATIENCE_SECONDS

    def sizes(self, addressed: pa.StructArray) -> Int64s:
        sizes = addressed.flatten()[1].fill_null(0).to_numpy()
        return np.asarray(np.maximum(sizes, least_row_bytes(self.field.type)))

    def fetch(self, addressed: pa.StructArray) -> tuple[pa.Array, int]:
        """With the bytes that it read. They count only once `check_unchanged` has passed."""
        addresses, sizes, rows = addressed.flatten()
        is_in_file = (addresses := addresses.fill_null(0).to_numpy()) != 0
        sizes, parts = sizes.fill_null(0).to_numpy()[is_in_file], []
        if len(sizes):
            parts.append(self._read(addresses[is_in_file], sizes))
        if len(sizes) < len(rows):
            rows = rows.filter(~is_in_file)
            parts.append(self._plain.decoder.decode(rows, max_bytes=sys.maxsize))
        if len(parts) > 1:
            picks = np.where(
                is_in_file, is_in_file.cumsum(), (~is_in_file).cumsum() | 1 << ROW_BITS
            )
            parts = [take(list(map(self._plain.tree.bind, parts)), picks - 1)]
        return parts[0].column(0), int(sizes.sum())

    def check_unchanged(self) -> None:
        for number in list(self._opened):
            self._files[number].check_unchanged()

    def close(self) -> None:
        while self._opened:
            self._opened.popitem()[1].close()

    def _read(self, addresses: Int64s, sizes: Int64s) -> pa.RecordBatch:
        numbers, offsets = addresses >> OFFSET_BITS, addresses & _OFFSET_MASK
        for number in set(numbers[self._descriptors[numbers] < 0].tolist()):
            self._open(number)
        started, data = time.monotonic(), allocate(int(sizes.sum()))
        if not (is_cached := self._seem_cached(numbers, offsets + sizes // 2)):
            self._ask_for(numbers, offsets, sizes)
        done = _read_values(self._descriptors, addresses, sizes, len(sizes), data.address)
        lost_seconds = time.monotonic() - started - data.size / _SPILLED_BYTES_PER_SECOND
        with self._lock:
            lost_seconds = min(lost_seconds, 0) if is_cached else lost_seconds
            self._lost_seconds = max(self._lost_seconds + lost_seconds, 0)
        if done < len(sizes):
            with reading(self._files[numbers[done]]):
                self._opened[numbers[done]].read(int(offsets[done]), int(sizes[done]))
                raise ValueError("part of it cannot be read")
        try:
            return self._batch(sizes, data)
        except ValueError:
            for number in np.unique(numbers).tolist():  # Which file is to blame?
                with reading(self._files[number]):
                    if (is_own := numbers == number).all():
                        raise
                self._read(addresses[is_own], sizes[is_own])
            raise

    def _batch(self, sizes: Int64s, data: pa.Buffer) -> pa.RecordBatch:
        """Raises ValueError if they are not values of its type."""
        data_type, count = self.field.type, len(sizes)
        kind, _ = kind_and_width(data_type)
        width = data_type.value_type.byte_width if data_type.num_fields else 1
        buffers = [
            None,
            pa.py_buffer((running_totals(sizes) // width).astype(offset_dtype(data_type))),
        ]
        if kind in (Kind.FIXED, Kind.FIXED_LIST):
            if (sizes != least_row_bytes(data_type)).any():
                raise ValueError(
                    f"a value of {self.field.name!r} has the wrong length for its type"
                )
            buffers.pop()
        if data_type.num_fields:
            items = assemble(data_type.value_type, data.size // width, [None, data], null_count=0)
            array = assemble(data_type, count, buffers, [items], 0)
        else:
            array = assemble(data_type, count, [*buffers, data], null_count=0)
        validate_leaves([array])
        return batch_of(self._plain.plain, [array], count)

    def _open(self, number: int) -> None:
        with self._lock:
            if number not in self._opened:
                self._opened[number] = self._files[number].open()
                self._descriptors[number] = self._opened[number].descriptor

    def _seem_cached(self, numbers: Int64s, offsets: Int64s) -> bool:
        sample = slice(None, None, -(-len(numbers) // _SAMPLED_ROWS))
        places = zip(
            self._descriptors[numbers[sample]].tolist(), offsets[sample].tolist(), strict=True
        )
        return all(filesystem.current.is_cached(*place) for place in places)

    def _ask_for(self, numbers: Int64s, offsets: Int64s, sizes: Int64s) -> None:
        """All at once, so that the disk can work on many."""
        for number in np.unique(numbers).tolist():
            own = np.flatnonzero(numbers == number)
            own = own[np.argsort(offsets[own])]
            self._opened[number].ask_for(offsets[own], offsets[own] + sizes[own])


@kernel
def _read_values(
    descriptors: Int64s, addresses: Int64s, sizes: Int64s, count: int, out: Address
) -> int:
    """Returns how many it could read."""
    row = 0
    while row < count:
        address, size, stop = addresses[row], sizes[row], row + 1
        while stop < count and addresses[stop] == address + size:
            size, stop = size + sizes[stop], stop + 1
        descriptor = descriptors[address >> OFFSET_BITS]
        if not read_fully(descriptor, out, size, address & low_bits(OFFSET_BITS)):
            break
        out, row = out + size, stop
    return row
