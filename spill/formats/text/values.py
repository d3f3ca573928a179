"""From a column of text to one of values."""

import contextlib
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from spill.expressions.sql import uuids
from spill.expressions.sql.types import UUID
from spill.formats.text.numbers import POINT, DecimalMark, read_numbers, read_plain_numbers
from spill.formats.text.times import read_times
from spill_rowformat.parts import storage_of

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
    is_grouped: bool = False
    """Whether thousands may be marked."""

    def read(self, text: pa.Array, decimal_mark: DecimalMark = POINT) -> pa.Array:
        """Raises one of NOT_READ if a value does not fit."""
        target = self.type
        if pa.types.is_dictionary(target):
            values = Spelling(target.value_type, self.day_first, True).read(text, decimal_mark)
            return values.dictionary_encode().cast(target)
        if is_text(target):
            return text.cast(target)
        if storage_of(target) == UUID:
            found = uuids.from_text(text := without_null_words(text))
            if found.null_count > text.null_count:
                raise ValueError("not a UUID")
            return found.cast(target)
        if decimal_mark.mark == "." or pa.types.is_integer(target) or not is_number(target):
            with contextlib.suppress(*NOT_READ):  # Arrow is slow to fail, so it gets a few first.
                self._read_plain(text[:_GLANCED_ROWS])
                return self._read_plain(text)
        text = without_null_words(text)
        if text.null_count == len(text):
            return pa.nulls(len(text), target)
        if is_number(target):
            return read_numbers(text, target, decimal_mark, self.is_grouped, self.is_lenient)
        if pa.types.is_temporal(target):
            return read_times(text, target, self.day_first, self.is_lenient)
        if pa.types.is_boolean(target) and self.is_lenient:
            found = pc.index_in(pc.utf8_lower(text), pa.array(list(_BOOLEAN_WORDS)))
            text = pc.coalesce(pa.array(list(_BOOLEAN_WORDS.values())).take(found), text)
        return text.cast(target)

    def _read_plain(self, text: pa.Array) -> pa.Array:
        if is_number(self.type):
            return read_plain_numbers(text, self.type, self.is_lenient)
        return text.cast(self.type)

    def fits(self, text: pa.Array, decimal_mark: DecimalMark = POINT) -> bool:
        try:
            self.read(text[:_GLANCED_ROWS], decimal_mark)
            self.read(text, decimal_mark)
        except NOT_READ:
            return False
        return True


def without_null_words(text: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(_NULL_WORDS)), None, text)


def is_number(data_type: pa.DataType) -> bool:
    types = pa.types
    return bool(
        types.is_integer(data_type) or types.is_floating(data_type) or types.is_decimal(data_type)
    )


def is_text(data_type: pa.DataType) -> bool:
    strings = (pa.string(), pa.large_string(), pa.string_view())
    return data_type in (*strings, pa.binary(), pa.large_binary(), pa.binary_view())
