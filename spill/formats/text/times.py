"""Dates and times as people write them, rewritten as ISO 8601, which Arrow reads."""

import pyarrow as pa
import pyarrow.compute as pc

_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?P<second>:\d\d(?:\.\d+)?)? ?(?P<half>am|pm)?"
    r" ?(?P<zone>z|utc|[+-]\d\d(?::?\d\d)?)?"
)
_DAY, _MONTH, _YEAR = r"(?P<day>\d\d?)", r"(?P<month>\d\d?)", r"(?P<year>\d{4})"
_ANY_YEAR = r"(?P<year>\d{4}|\d\d)"
_MONTH_NAMES = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH_ENDINGS = "uary|ruary|ch|il|e|y|ust|t|tember|ober|ember"
_MONTH_NAME = rf"(?P<month>{'|'.join(_MONTH_NAMES)})(?:{_MONTH_ENDINGS})?\.?"
_PARTS = ("year", "month", "day", "hour", "minute", "second", "half", "zone")
# As POSIX has it, two digits are a year from 1969 to 2068.
_LAST_SHORT_YEAR = "68"
_EPOCH = "1970-01-01 "


def read_times(
    text: pa.Array, data_type: pa.DataType, day_first: bool | None, is_lenient: bool
) -> pa.Array:
    """Dates with slashes need `day_first`. One in digits needs `is_lenient` for a short year."""
    if pa.types.is_time(data_type):
        moments = pc.binary_join_element_wise(_EPOCH, text, "")
        return read_times(moments, pa.timestamp("ns"), None, False).cast(data_type)
    encoded = text.dictionary_encode()  # Dates repeat, and patterns are slow.
    written = _as_iso(pc.utf8_lower(encoded.dictionary), day_first, is_lenient)
    if written.null_count:
        raise ValueError("not a date")
    return written.cast(data_type).take(encoded.indices)


def _layouts(day_first: bool | None, is_lenient: bool) -> list[str]:
    year = _ANY_YEAR if is_lenient else _YEAR
    layouts = [
        rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
        rf"{_DAY}\. ?{_MONTH}\. ?{year}",
        rf"{_DAY}(?:st|nd|rd|th)?[ -]{_MONTH_NAME},?[ -]{_ANY_YEAR}",
        rf"{_MONTH_NAME} {_DAY}(?:st|nd|rd|th)?,? {_YEAR}",
    ]
    if day_first is not None:
        first, second = (_DAY, _MONTH) if day_first else (_MONTH, _DAY)
        layouts.insert(0, f"{first}[-/.]{second}[-/.]{year}")
    return layouts + [rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)"] * is_lenient


def _as_iso(text: pa.Array, day_first: bool | None, is_lenient: bool) -> pa.Array:
    """Null where no layout fits."""
    written = pa.nulls(len(text), pa.string())
    for layout in _layouts(day_first, is_lenient):
        found = pc.extract_regex(text, rf"^{layout}(?:(?:t|,? +){_TIME})?$")
        if found.null_count < len(found):
            written = pc.coalesce(written, _joined(*(pc.struct_field(found, p) for p in _PARTS)))
        if not written.null_count:
            break
    return written


def _joined(*parts: pa.Array) -> pa.Array:
    year, month, day, hour, minute, second, half, zone = parts
    join = pc.binary_join_element_wise
    century = pc.if_else(pc.greater(year, _LAST_SHORT_YEAR), "19", "20")
    year = pc.if_else(pc.equal(pc.binary_length(year), 2), join(century, year, ""), year)
    named = pc.add(pc.index_in(month, pa.array(_MONTH_NAMES)), 1).cast(pa.string())
    date = join(year, _two_digits(pc.coalesce(named, month)), _two_digits(day), "-")
    zone = pc.if_else(pc.is_in(zone, pa.array(["z", "utc"])), "Z", zone)
    moment = join(date, " ", _hours(hour, half), ":", minute, second, zone, "")
    return pc.if_else(pc.equal(hour, ""), date, moment)


def _hours(hour: pa.Array, half: pa.Array) -> pa.Array:
    number = _two_digits(hour).cast(pa.int64())
    of_half = pc.if_else(pc.equal(number, 12), 0, number)
    of_day = pc.add(of_half, pc.if_else(pc.equal(half, "pm"), 12, 0))
    return _two_digits(pc.if_else(pc.equal(half, ""), number, of_day).cast(pa.string()))


def _two_digits(text: pa.Array) -> pa.Array:
    return pc.ascii_lpad(text, 2, "0")
