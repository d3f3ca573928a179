"""Numbers as people write them, and digits that only look like numbers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from spill_kernels import Address, kernel
from spill_kernels.intrinsics import load8
from spill_kernels.raw import load_offset

_MINUS, _PLUS, _ZERO, _NINE, _LOWER_X = b"-+09x"
_LOWER_CASE_BIT = 0x20
_FLOAT_DIGITS = 15
_CURRENCY = r"[$€£¥₹]"
_THOUSANDS, _LONGEST_NUMBER = r"[1-9]\d?\d?", 100


class DecimalMark(NamedTuple):
    mark: str
    is_sure: bool = True
    """If not, the other mark is not taken for one of thousands where it could be of decimals."""

    @classmethod
    def of(cls, cells: Sequence[str], delimiter: str, given: str | None) -> "DecimalMark":
        """Semicolons are the delimiter where commas mark decimals. Elsewhere 2,5 may be a list."""
        if given:
            return cls(given)
        lines = "\n".join(cell for cell in cells if len(cell) < _LONGEST_NUMBER)
        lines = re.sub(rf"{_CURRENCY}|[-+() ]", "", lines)

        def has(pattern: str) -> bool:
            return bool(re.search(f"^{pattern}$", lines, re.MULTILINE))

        has_points, has_commas = (has(_decimals(mark)) or has(_groups(mark)) for mark in ".,")
        if delimiter != ";":
            return cls(".", has_points or not has_commas)
        if has_points and not has_commas:
            return cls(".", False)  # They may be of times or versions.
        return cls(",", has(_groups(",")) or (has_commas and not has_points))


POINT, COMMA = DecimalMark("."), DecimalMark(",")


def read_plain_numbers(text: pa.Array, data_type: pa.DataType, is_lenient: bool) -> pa.Array:
    """Unless `is_lenient`, what would not be written back the same, such as 007, is refused."""
    if not is_lenient and len(text):
        _, offsets, data = text.buffers()
        start, is_float = offsets.address + 4 * text.offset, pa.types.is_floating(data_type)
        if data is not None and _has_codes(start, data.address, len(text), is_float):
            raise ValueError("not a number")
    return text.cast(data_type)


def read_numbers(
    text: pa.Array,
    data_type: pa.DataType,
    decimal_mark: DecimalMark,
    is_grouped: bool,
    is_lenient: bool,
) -> pa.Array:
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    if is_lenient:
        text = _undecorated(text)
    may_be_grouped, mark = is_grouped or is_lenient, decimal_mark.mark
    if not (may_be_grouped and decimal_mark.is_sure):
        either_way = rf"^-?{_THOUSANDS}[{_other(mark)}]\d{{3}}$"
        if pc.any(pc.match_substring_regex(text, either_way)).as_py():
            raise ValueError("a mark may be of thousands or of decimals")
    if may_be_grouped:
        text = _ungrouped(text, mark)
    if mark == ",":
        text = pc.replace_substring(text, ",", ".")
    if is_lenient and pa.types.is_integer(data_type):  # pandas writes 1.0 where there are nulls.
        text = pc.replace_substring_regex(text, r"\.0+$", "")
    return read_plain_numbers(text, data_type, is_lenient)


def _ungrouped(text: pa.Array, decimal_mark: str) -> pa.Array:
    """A number has one kind of mark between its groups. A point or comma after them is another."""
    for mark in (re.escape(_other(decimal_mark)), "'", r"\pZ"):
        points = "".join(each for each in ".," if each not in mark)
        pattern = rf"^-?{_THOUSANDS}({mark}\d{{3}})+([{points}]\d*)?$"
        if pc.any(has_marks := pc.match_substring_regex(text, pattern)).as_py():
            text = pc.if_else(has_marks, pc.replace_substring_regex(text, mark, ""), text)
    return text


def proves_groups(text: pa.Array, decimal_mark: str) -> bool:
    """1,234 may be a fraction or a list. 1,234.5 can only have its thousands marked."""
    group_mark = rf"[{_other(decimal_mark)}'\pZ]"
    proof = rf"{group_mark}\d{{3}}[{decimal_mark}]\d|\d['\xa0\x{{202f}}]\d{{3}}"
    return bool(pc.any(pc.match_substring_regex(text, proof)).as_py())


def _decimals(mark: str) -> str:
    """A pattern of numbers in which it cannot be a mark of thousands."""
    return rf"(?!{_THOUSANDS}[{mark}]\d{{3}}$)\d+[{mark}]\d+"


def _groups(mark: str) -> str:
    """A pattern of numbers whose thousands have the other mark, and then this one."""
    return rf"{_THOUSANDS}([{_other(mark)}]\d{{3}})+[{mark}]\d+"


def _other(mark: str) -> str:
    return "." if mark == "," else ","


def _undecorated(text: pa.Array) -> pa.Array:
    """In ASCII, without a currency, and with a minus first in place of brackets."""
    text = pc.replace_substring_regex(pc.utf8_normalize(text, "NFKC"), rf"^\+| ?{_CURRENCY} ?", "")
    return pc.replace_substring_regex(text, r"^(?:\((.*)\)|(.+)-)$", r"-\1\2")


@kernel
def _has_codes(offsets: Address, data: Address, count: int, is_float: int) -> int:
    """Whether any has a plus or a needless zero first, or is a whole number too long for floats."""
    for row in range(count):
        at, end = data + load_offset(offsets, 4, row), data + load_offset(offsets, 4, row + 1)
        if at < end and load8(at) == _MINUS:
            at += 1
        if end - at < 2:
            continue
        first, second = load8(at), load8(at + 1)
        if first == _PLUS:
            return 1
        if first == _ZERO and (_ZERO <= second <= _NINE or second | _LOWER_CASE_BIT == _LOWER_X):
            return 1
        if is_float and end - at > _FLOAT_DIGITS:
            while at < end and _ZERO <= load8(at) <= _NINE:
                at += 1
            if at == end:
                return 1
    return 0
