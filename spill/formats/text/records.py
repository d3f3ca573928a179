"""Text cut into records, so that any thread can parse them, and an error can give its line."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from spill.formats.text.quotes import (
    NEWLINE,
    RETURN,
    SPACE,
    Marks,
    goes_on,
    is_escaped,
    starts_field,
)
from spill.formats.text.streams import Readable
from spill_kernels import Address, Int64s, address_of, kernel
from spill_kernels.intrinsics import equal_bytes, load8, store8, trailing_zeros
from spill_kernels.raw import PADDING, low_bits
from spill_rowformat.parts import assemble, offsets_of

MAX_RECORD_BYTES = 32 << 20
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_LANES = 64


class LineError(ValueError):
    """What is wrong with one line. Whoever knows the file adds its name."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line, self.problem = line, problem

    def __str__(self) -> str:
        return f"line {self.line:,} {self.problem}"


@dataclass(frozen=True)
class Records:
    text: pa.LargeBinaryArray
    """Each with its line ending. That of an empty row is null."""
    lines: Int64s
    """Where each starts, counting from 1."""
    file: int = 0

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, text=self.text[rows], lines=self.lines[rows])

    @property
    def nbytes(self) -> int:
        return int(self.joined.size + 2 * self.lines.nbytes)

    @property
    def joined(self) -> pa.Buffer:
        _, first, size = offsets_of(self.text)
        return self.text.buffers()[2].slice(first, size)

    def without_empty_rows(self) -> Self:
        if not self.text.null_count:
            return self
        is_kept = self.text.is_valid().to_numpy(zero_copy_only=False)
        return replace(self, text=self.text.drop_null(), lines=self.lines[is_kept])

    def from_line(self, line: int) -> Self:
        return self[int(np.searchsorted(self.lines, line)) :]


def first_failing(count: int, attempt: Callable[[slice], object]) -> int:
    """The first of some rows on which `attempt` fails, given that it fails on them all."""
    start, stop = 0, count
    while stop - start > 1:
        try:
            attempt(slice(start, middle := (start + stop) // 2))
            start = middle
        except (ValueError, pa.ArrowNotImplementedError):
            stop = middle
    return start


def cut_records(
    stream: Readable,
    marks: Marks,
    chunk_bytes: int,
    most_rows: int,
    make_room: Callable[[int], None] = lambda record_bytes: None,
) -> Iterator[Records]:
    """`make_room` is told how long a record is so far, before as much again is read."""
    sought = np.repeat(np.array([NEWLINE, RETURN, marks.quote or NEWLINE], np.uint8), _LANES)
    rest = np.frombuffer(
        stream.read(len(_BYTE_ORDER_MARK)).removeprefix(_BYTE_ORDER_MARK), np.uint8
    )
    line, is_last = 1, False
    while not is_last:
        if len(rest) > MAX_RECORD_BYTES:
            raise _too_long(line, marks)
        if len(rest) >= chunk_bytes:
            make_room(len(rest))
        wanted = min(max(chunk_bytes - len(rest), len(rest)), MAX_RECORD_BYTES + 1 - len(rest))
        rest, is_last = _extended(rest, stream.read(wanted), wanted)
        while len(rest):
            capacity = min(most_rows, len(rest))
            ends, lines = np.empty((2, capacity + 1), np.int64)
            ends[0], lines[0] = 0, line
            text = address_of(rest)
            count = _find_ends(
                text, len(rest), is_last, address_of(sought), marks, ends, lines, capacity
            )
            if count < 0:
                raise LineError(-count, f"has text after a closing quote{_QUOTE_ADVICE}")
            if not count:
                break
            _find_full(text, marks, ends, count, address_of(is_full := np.empty(count, np.bool_)))
            if ends[count] > MAX_RECORD_BYTES:
                _check_lengths(ends[: count + 1], lines, marks)
            yield _records(rest, ends[: count + 1].copy(), lines[:count].copy(), is_full)
            rest, line = rest[ends[count] :], int(lines[count])
            if count < most_rows and not is_last:
                break
    if len(rest):
        raise LineError(line, f"opens a quote that is never closed{_QUOTE_ADVICE}")


_QUOTE_ADVICE = (
    ": if quotes have no meaning in this file, give --quote '' (quote=''), "
    r"and if those in a value have a backslash, --escape '\' (escape='\\')"
)


def _too_long(line: int, marks: Marks) -> LineError:
    problem = f"is longer than {MAX_RECORD_BYTES >> 20} MiB, which is the most that a row may be"
    return LineError(line, problem + ", or opens a quote that is never closed" * bool(marks.quote))


def _check_lengths(ends: Int64s, lines: Int64s, marks: Marks) -> None:
    if (lengths := np.diff(ends)).max() > MAX_RECORD_BYTES:
        raise _too_long(int(lines[lengths.argmax()]), marks)


def _extended(rest: np.ndarray, more: bytes, wanted: int) -> tuple[np.ndarray, bool]:
    """A padded copy of both, and whether that is the end, in which case its last line is ended."""
    size = len(rest) + len(more)
    text = np.empty(size + 1 + PADDING, np.uint8)
    text[: len(rest)], text[len(rest) : size] = rest, np.frombuffer(more, np.uint8)
    is_last = len(more) < wanted
    if is_last and size and text[size - 1] != NEWLINE:
        text[size] = NEWLINE
        size += 1
    return text[:size], is_last


def _records(text: np.ndarray, ends: Int64s, lines: Int64s, is_full: np.ndarray) -> Records:
    empty_count = len(lines) - int(np.count_nonzero(is_full))
    validity = pa.py_buffer(np.packbits(is_full, bitorder="little")) if empty_count else None
    buffers = [validity, pa.py_buffer(ends), pa.py_buffer(text[: ends[-1]])]
    return Records(assemble(pa.large_binary(), len(lines), buffers, [], empty_count), lines)


@kernel
def _find_ends(
    text: Address,
    size: int,
    is_last: int,
    sought: Address,
    marks: Marks,
    ends: Int64s,
    lines: Int64s,
    capacity: int,
) -> int:
    """Fills in the end of each whole record and the line after it, and returns their count.

    Or else the line, negated, of a record with text after a closing quote.
    """
    count, line = 0, lines[0]
    is_quoted, closed_at = False, -2
    for block in range(0, size, _LANES):
        found = equal_bytes(text + block, sought) | equal_bytes(text + block, sought + _LANES)
        found = (found | equal_bytes(text + block, sought + 2 * _LANES)) & low_bits(size - block)
        while found:
            at = block + trailing_zeros(found)
            found &= found - 1
            byte = load8(text + at)
            if byte == marks.quote:
                if not is_quoted:  # A doubled quote reopens the field.
                    is_quoted = at == closed_at + 1 or starts_field(text, ends[count], at, marks)
                elif not is_escaped(text + at, marks):
                    is_quoted, closed_at = False, at
                    if lines[count] >= marks.first_line and goes_on(text + at, text + size, marks):
                        return -int(lines[count])
                continue
            if byte == RETURN:
                if at + 1 == size and not is_last:
                    return count
                if at + 1 < size and load8(text + at + 1) == NEWLINE:
                    continue
            line += 1
            if not is_quoted:
                count += 1
                ends[count], lines[count] = at + 1, line
                if count == capacity:
                    return count
    return count


@kernel
def _find_full(text: Address, marks: Marks, ends: Int64s, count: int, is_full: Address) -> None:
    """An empty row has nothing but white space, control characters and delimiters."""
    for row in range(count):
        at, end = text + ends[row], text + ends[row + 1]
        while at < end:
            byte = load8(at)
            if marks.quotes_nulls and byte == marks.quote == load8(at + 1) != load8(at + 2):
                at += 2
            elif byte != 0 and (byte <= SPACE or byte == marks.delimiter):
                at += 1
            else:
                break
        store8(is_full + row, 1 if at < end else 0)
