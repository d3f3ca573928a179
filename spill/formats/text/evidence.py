"""From a sample of a column's text to its type."""

from collections.abc import Collection
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from spill.formats.text.numbers import COMMA, POINT, DecimalMark, proves_groups
from spill.formats.text.options import option
from spill.formats.text.values import Spelling, without_null_words
from spill.text import shortened

TEXT = Spelling(pa.string())
_NUMBER_TYPES = pa.int64(), pa.float64()
_TIME_TYPES = (
    pa.date32(),
    *(pa.timestamp(u, zone) for zone in (None, "UTC") for u in ("us", "ns")),
)
_CANDIDATES = (
    *map(Spelling, (*_NUMBER_TYPES, pa.bool_())),
    *(Spelling(each, is_grouped=True) for each in _NUMBER_TYPES),
    *(Spelling(each, day_first) for day_first in (None, True, False) for each in _TIME_TYPES),
)
_MARKED_NUMBERS = (
    f"numbers with a currency, a sign, or marks that may need {option('decimal_mark')}"
)
_LOOKALIKES = {
    _MARKED_NUMBERS: (
        r"[^-+.\deE]|\d\.\d{3}$|-$",
        [(Spelling(pa.float64(), is_lenient=True), mark) for mark in (POINT, COMMA)],
    ),
    "dates with years of two digits": (
        r"^\d\d?[-/.]\d\d[-/.]\d\d\b|^\d\d?/\d/\d\d\b",
        [(Spelling(pa.timestamp("us"), order, is_lenient=True), POINT) for order in (True, False)],
    ),
}
_NUMBER = r"^[-+]?\d*[.,]?\d+$"
_MOSTLY = 0.75


class Habits(NamedTuple):
    """What one column proves of how a table is written settles the others' doubts."""

    day_first: bool | None
    marks_thousands: bool

    @classmethod
    def of(cls, columns: Collection["Evidence"], day_first: bool | None) -> "Habits":
        proven = {order for each in columns if len(each.orders) == 1 for order in each.orders}
        if day_first is None and len(proven) == 1:
            day_first = proven.pop()
        return cls(day_first, any(each.marks_thousands for each in columns))


class Evidence:
    """The spellings that fit all that has been seen of a column, the narrowest first."""

    def __init__(self) -> None:
        self.spellings = list(_CANDIDATES)
        self._has_values = self._proves_groups = False
        self._lookalike: str | None = None

    def add(self, text: pa.Array, decimal_mark: DecimalMark) -> None:
        if not self.spellings or not len(text := without_null_words(text).drop_null().unique()):
            return
        self._has_values = True
        self.spellings = [each for each in self.spellings if each.fits(text, decimal_mark)]
        if not self.spellings:
            self._lookalike = _lookalike(text)
        elif self.spellings[0].is_grouped:
            self._proves_groups |= proves_groups(text, decimal_mark.mark)

    @property
    def orders(self) -> set[bool | None]:
        """The values of `day_first` that fit, if it takes one."""
        orders = {each.day_first for each in self.spellings}
        return set() if None in orders else orders

    @property
    def marks_thousands(self) -> bool:
        return self._proves_groups and bool(self.spellings)

    def best(self, habits: Habits, is_order_given: bool) -> Spelling:
        """Its own dates' order beats that of other columns, and not that which was given."""
        if not self._has_values or not self.spellings or self.doubt(habits):
            return TEXT
        first = self.spellings[0]
        if not pa.types.is_temporal(first.type):
            return Spelling(first.type, is_grouped=habits.marks_thousands)
        is_proven = len(self.orders) == 1 and not is_order_given
        return first if is_proven else Spelling(first.type, habits.day_first)

    def doubt(self, habits: Habits) -> str | None:
        """What a column that is read as text seems to hold."""
        if self.spellings and self.spellings[0].is_grouped and not habits.marks_thousands:
            return _MARKED_NUMBERS
        return self._lookalike


def _lookalike(text: pa.Array) -> str | None:
    for description, (pattern, spellings) in _LOOKALIKES.items():
        if any(each.fits(text, mark) for each, mark in spellings) and (
            pc.any(pc.match_substring_regex(text, pattern)).as_py()
        ):
            return description
    others = text.filter(pc.invert(pc.match_substring_regex(text, _NUMBER)))
    if 0 < len(others) <= (1 - _MOSTLY) * len(text):
        return f"numbers, but for values such as {shortened(repr(others[0].as_py()), 40)}"
    return None
