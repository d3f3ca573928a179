"""Where the quotes of CSV open and close a field."""

import numpy as np
import pyarrow as pa

from spill_kernels import Address, Int64s, Record, inline, kernel
from spill_kernels.intrinsics import load8, store8
from spill_kernels.raw import allocate, is_either
from spill_rowformat.parts import assemble, offsets_of

NEWLINE, RETURN, SPACE = b"\n\r "


class Marks(Record):
    """What decides where a record ends."""

    delimiter: int
    """A byte, or 0 if there is none. So are `quote` and `escape`."""
    quote: int
    escape: int
    has_padding: int
    """Whether spaces may come between a delimiter and the quote that opens a field."""
    quotes_nulls: int
    """Whether a row of empty quoted fields is an empty row."""
    first_line: int
    """Of the rows. Above it, text may follow a closing quote."""


def with_doubled_quotes(records: pa.LargeBinaryArray, marks: Marks) -> pa.LargeBinaryArray:
    """In place of escapes. Arrow would heed those outside quotes too, where Spark writes none."""
    if not marks.escape or not len(records):
        return records
    ends, first, size = offsets_of(records)
    out, out_ends = allocate(size), np.empty_like(ends)
    text = records.buffers()[2].address + first
    _double_quotes(text, ends, len(records), marks, out.address, out_ends)
    return assemble(records.type, len(records), [None, pa.py_buffer(out_ends), out], [], 0)


@inline
def starts_field(text: Address, record_start: int, at: int, marks: Marks) -> bool:
    while marks.has_padding and at > record_start and load8(text + at - 1) == SPACE:
        at -= 1
    return at == record_start or load8(text + at - 1) == marks.delimiter


@inline
def is_escaped(quote: Address, marks: Marks) -> bool:
    """Of one after an opening quote."""
    at = quote
    while marks.escape and load8(at - 1) == marks.escape:
        at -= 1
    return (quote - at) & 1 == 1


@inline
def goes_on(quote: Address, end: Address, marks: Marks) -> bool:
    """Whether its field does, with more than spaces, and without another quote."""
    at = quote + 1
    while at < end and load8(at) == SPACE != marks.delimiter:
        at += 1
    byte = load8(at) if at < end else NEWLINE
    is_doubled = byte == marks.quote and at == quote + 1
    return not (is_doubled | (byte == marks.delimiter) | is_either(byte, NEWLINE, RETURN))


@kernel
def _double_quotes(
    text: Address, ends: Int64s, count: int, marks: Marks, out: Address, out_ends: Int64s
) -> None:
    size = out_ends[0] = 0
    for row in range(count):
        at, is_quoted, closed_at = ends[row], False, -2
        while at < ends[row + 1]:
            byte = load8(text + at)
            is_escape = is_quoted and byte == marks.escape
            following = load8(text + at + is_escape)
            if is_escape & is_either(following, byte, marks.quote):
                byte = following
                store8(out + size, byte)
                at, size = at + 1, size + (byte == marks.quote)
            elif is_quoted and byte == marks.quote:
                is_quoted, closed_at = False, at
            elif byte == marks.quote:
                is_quoted = at == closed_at + 1 or starts_field(text, ends[row], at, marks)
            store8(out + size, byte)
            at, size = at + 1, size + 1
        out_ends[row + 1] = size
