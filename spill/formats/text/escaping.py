"""Strings quoted and escaped, as CSV or JSON has them."""

import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from spill_kernels import Address, Int64s, kernel
from spill_kernels.intrinsics import copy_bytes, load8, store8, store64
from spill_kernels.raw import allocate, is_either
from spill_rowformat.parts import assemble, validity_of, values_of

_QUOTE, _SPACE = b'" '
# An entry of a table has what a byte becomes, then the size of that, then whether it needs quotes.
_SIZE_SHIFT, _NEEDS_QUOTES = 48, 1 << 56


class Escaper:
    def __init__(self, escapes: Mapping[int, bytes], quoted_for: bytes | None) -> None:
        """Without `quoted_for`, every string is quoted."""
        texts = [escapes.get(byte, bytes([byte])) for byte in range(256)]
        entries = [int.from_bytes(text, "little") | len(text) << _SIZE_SHIFT for text in texts]
        self._table = np.array(entries, np.int64)
        self._table[slice(None) if quoted_for is None else list(quoted_for)] |= _NEEDS_QUOTES

    def __call__(self, strings: pa.LargeStringArray) -> pa.LargeStringArray:
        """One that is empty, or has a space at either end, is always quoted. Nulls stay."""
        if not (count := len(strings)):
            return strings
        starts, data = values_of(strings, 1, np.int64, extra=1), strings.buffers()[2]
        text, ends = data.address if data else 0, np.zeros(count + 1, np.int64)
        _measure(text, starts, count, self._table, ends)
        out = allocate(int(ends[-1]))
        _escape(text, starts, count, self._table, out.address, ends)
        buffers = [validity_of(strings), pa.py_buffer(ends), out]
        return assemble(pa.large_string(), count, buffers, [], strings.null_count)


def json_escaper() -> Escaper:
    escaped = [*range(_SPACE), *b'"\\']
    return Escaper({byte: json.dumps(chr(byte))[1:-1].encode() for byte in escaped}, None)


def csv_escaper(delimiters: str) -> Escaper:
    return Escaper({_QUOTE: b'""'}, f'{delimiters}"\r\n'.encode())


@kernel
def _measure(text: Address, starts: Int64s, count: int, table: Int64s, ends: Int64s) -> None:
    for row in range(count):
        start, stop = text + starts[row], text + starts[row + 1]
        size = flags = 0
        for at in range(start, stop):
            size += table[load8(at)] >> _SIZE_SHIFT & 0xFF
            flags |= table[load8(at)]
        if flags & _NEEDS_QUOTES or not size or is_either(_SPACE, load8(start), load8(stop - 1)):
            size += 2
        ends[row + 1] = ends[row] + size


@kernel
def _escape(
    text: Address, starts: Int64s, count: int, table: Int64s, out: Address, ends: Int64s
) -> None:
    for row in range(count):
        start, size, target = text + starts[row], starts[row + 1] - starts[row], out + ends[row]
        growth = ends[row + 1] - ends[row] - size
        if growth:
            store8(target, _QUOTE)
            target += 1
        if growth <= 2:
            copy_bytes(target, start, size)
        else:
            for at in range(start, start + size):
                store64(target, table[load8(at)])
                target += table[load8(at)] >> _SIZE_SHIFT & 0xFF
        if growth:
            store8(out + ends[row + 1] - 1, _QUOTE)
