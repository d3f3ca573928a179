"""From a column of text to one of values, and from a sample of the text to the column's type."""

import contextlib
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from spill.formats.text.numbers import read_numbers, read_plain_numbers
from spill.formats.text.times import read_times

_NULL_WORDS = ("", "na", "n/a", "#n/a", "null", "none", "\\n", "<na>", "nat")
_BOOLEAN_WORDS = {
    "yes": "true",
    "y": "true",
    "t": "true",
    "no": "false",
    "n": "false",
    "f": "false",
}
_GLANCED_ROWS = 16
NOT_READ = (ValueError, pa.ArrowNotImplementedError)


@dataclass(frozen=True)
class Spelling:
    """A type, and how its values are written."""

    type: pa.DataType
    day_first: bool | None = None
    """None if no date has a slash."""
    is_lenient: bool = False
    """Whether the type was given, so that text need not prove that it is of that type."""

    def read(self, text: pa.Array, decimal_mark: str = ".") -> pa.Array:
        """Raises one of NOT_READ if a value does not fit."""
        target = self.type
        if pa.types.is_dictionary(target):
            values = Spelling(target.value_type, self.day_first, True).read(text, decimal_mark)
            return values.dictionary_encode().cast(target)
        if is_text(target):
            return text.cast(target)
        if decimal_mark == "." or pa.types.is_integer(target) or not is_number(target):
            with contextlib.suppress(*NOT_READ):  # Arrow is slow to fail, so it gets a few first.
                self._read_plain(text[:_GLANCED_ROWS])
                return self._read_plain(text)
        text = without_null_words(text)
        if text.null_count == len(text):
            return pa.nulls(len(text), target)
        if is_number(target):
            return read_numbers(text, target, decimal_mark, self.is_lenient)
        if pa.types.is_temporal(target):
            return read_times(text, target, self.day_first, self.is_lenient)
        if pa.types.is_boolean(target) and self.is_lenient:
            found = pc.index_in(pc.ascii_lower(text), pa.array(list(_BOOLEAN_WORDS)))
            text = pc.coalesce(pa.array(list(_BOOLEAN_WORDS.values())).take(found), text)
        return text.cast(target)

    def _read_plain(self, text: pa.Array) -> pa.Array:
        if is_number(self.type):
            return read_plain_numbers(text, self.type, self.is_lenient)
        return text.cast(self.type)

    def fits(self, text: pa.Array, decimal_mark: str = ".") -> bool:
        try:
            self.read(text[:_GLANCED_ROWS], decimal_mark)
            self.read(text, decimal_mark)
        except NOT_READ:
            return False
        return True


TEXT = Spelling(pa.string())
_INTEGER, _FLOAT = Spelling(pa.int64()), Spelling(pa.float64())
_TIME_TYPES = (
    pa.date32(),
    *(pa.timestamp(u, zone) for zone in (None, "UTC") for u in ("us", "ns")),
)
_CANDIDATES = (
    *(_INTEGER, _FLOAT, Spelling(pa.bool_())),
    *(Spelling(each, day_first) for day_first in (None, True, False) for each in _TIME_TYPES),
)
_LOOKALIKES = {
    "numbers with a currency or with marks between digits": (
        r"[$€£¥₹,'(]|\d[.\pZ]\d{3}",
        [(Spelling(pa.float64(), None, True), mark) for mark in ".,"],
    ),
    "dates with years of two digits": (
        r"^\d\d?[-/.]\d\d[-/.]\d\d\b|^\d\d?/\d/\d\d\b",
        [(Spelling(pa.timestamp("us"), day_first, True), ".") for day_first in (True, False)],
    ),
}


class Evidence:
    """The spellings that fit all that has been seen of a column, the narrowest first."""

    def __init__(self) -> None:
        self.spellings = list(_CANDIDATES)
        self.has_values = False
        self.lookalike: str | None = None
        """What the text that ruled out the last spelling seems to be."""

    def add(self, text: pa.Array, decimal_mark: str) -> None:
        if not self.spellings or not len(text := without_null_words(text).drop_null().unique()):
            return
        self.has_values = True
        self.spellings = [each for each in self.spellings if each.fits(text, decimal_mark)]
        if not self.spellings:
            self.lookalike = _lookalike(text)

    @property
    def orders(self) -> set[bool | None]:
        """The values of `day_first` that fit, if it takes one."""
        orders = {each.day_first for each in self.spellings}
        return set() if None in orders else orders

    def best(self, likely_order: bool | None, given_order: bool | None) -> Spelling:
        """Its own dates' order beats that of other columns, and not that which was given."""
        if not self.has_values or not self.spellings:
            return TEXT
        first = self.spellings[0]
        if not pa.types.is_temporal(first.type):
            return first
        is_proven = len(self.orders) == 1 and given_order is None
        return first if is_proven else Spelling(first.type, likely_order)


def _lookalike(text: pa.Array) -> str | None:
    for description, (pattern, spellings) in _LOOKALIKES.items():
        if any(each.fits(text, mark) for each, mark in spellings) and (
            pc.any(pc.match_substring_regex(text, pattern)).as_py()
        ):
            return description
    return None


def without_null_words(text: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(_NULL_WORDS)), None, text)


def is_number(data_type: pa.DataType) -> bool:
    types = pa.types
    return bool(
        types.is_integer(data_type) or types.is_floating(data_type) or types.is_decimal(data_type)
    )


def is_text(data_type: pa.DataType) -> bool:
    strings = (pa.string(), pa.large_string(), pa.string_view())
    return data_type in (*strings, pa.binary(), pa.large_binary(), pa.binary_view())
