"""Dates and times. Where DuckDB uses its time zone setting, a column's own zone is used."""

import re
from collections.abc import Callable, Collection
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.expressions import exact
from spill.expressions.exact import DAY_NANOSECONDS, NANOSECONDS, counts, unit_nanoseconds
from spill.expressions.sql.numbers import exact_to_exact, from_numpy, only, to_numpy
from spill.expressions.sql.types import BIGINT, DATE, DOUBLE, TEXT, TIMESTAMP, UnfitError
from spill.expressions.tree import conformed
from spill_kernels import Int64s

_DAY = r"(?P<year>\d{4,5})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)"
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:\.(?P<fraction>\d{0,9})\d*)?)?"
_ZONE = r"(?P<zone>Z| UTC|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)"
_MONTHS = {"year": 12, "quarter": 3, "month": 1}
_DAYS = {"week": 7, "day": 1}
_CLOCK_UNITS = {
    "hour": 3600 * 10**9,
    "minute": 60 * 10**9,
    "second": 10**9,
    "millisecond": 10**6,
    "microsecond": 10**3,
}
# Arrow's calendar wraps around beyond this.
_MAX_YEARS = 32_000


def _number(fields: pa.StructArray, name: str) -> Int64s:
    digits = pc.struct_field(fields, name)
    digits = pc.utf8_rpad(digits, 9, "0") if name == "fraction" else pc.utf8_lpad(digits, 1, "0")
    return to_numpy(digits.cast(BIGINT)).astype(np.int64)


def _clock_nanoseconds(fields: pa.StructArray) -> pa.Array:
    hour, minute, second = (_number(fields, name) for name in ("hour", "minute", "second"))
    total = ((hour * 60 + minute) * 60 + second) * 10**9 + _number(fields, "fraction")
    is_sound = (minute < 60) & (second < 60) & (total <= DAY_NANOSECONDS)
    return only(from_numpy(total, fields), pa.array(is_sound))


def text_to_time(text: pa.Array, target: pa.DataType) -> pa.Array:
    nanoseconds = _clock_nanoseconds(pc.extract_regex(text, rf"^\s*{_CLOCK}\s*$"))
    return pc.divide(nanoseconds, unit_nanoseconds(target)).cast(target)


def text_to_instant(text: pa.Array, target: pa.DataType) -> pa.Array:
    """An offset counts only if the target has a zone."""
    fields = pc.extract_regex(text, rf"^\s*{_DAY}(?:[ T]{_CLOCK}{_ZONE}?)?\s*$")
    year, month, day = (_number(fields, name) for name in ("year", "month", "day"))
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1)
    is_sound = (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)
    clock = _clock_nanoseconds(fields)
    dates = only(from_numpy(days.astype(np.int32), fields, clock), pa.array(is_sound)).cast(DATE)
    if target == DATE:
        return dates
    unit = unit_nanoseconds(target)
    local = exact.calculate("add", counts(dates, unit), pc.divide(clock, unit))
    local = exact_to_exact(local, BIGINT).cast(pa.timestamp(target.unit))
    if target.tz is None:
        return local
    offsets = (_number(fields, "hours") * 60 + _number(fields, "minutes")) * (60 * 10**9 // unit)
    offsets = pc.if_else(pc.equal(pc.struct_field(fields, "sign"), "-"), -offsets, offsets)
    stated = pc.subtract(counts(local), offsets).cast(target)
    return pc.if_else(
        pc.equal(pc.struct_field(fields, "zone"), ""), _zoned(local, target.tz), stated
    )


def parse_interval(text: str) -> pa.Scalar:
    months = days = nanoseconds = 0
    pattern = r"\s*([-+]?\d+(?:\.\d+)?)\s*([a-z]+?)s?\b\s*"
    if not re.fullmatch(f"(?:{pattern})+", text := text.lower()):
        raise UnfitError("an interval is amounts with their units, such as '2 days 3 hours'")
    for digits, unit in re.findall(pattern, text):
        if unit in _CLOCK_UNITS:
            nanoseconds += int(Decimal(digits) * _CLOCK_UNITS[unit]) // 1000 * 1000
        elif "." in digits or unit not in _MONTHS | _DAYS:
            raise UnfitError(f"an interval cannot have {digits} of the unit {unit!r}")
        else:
            months += int(digits) * _MONTHS.get(unit, 0)
            days += int(digits) * _DAYS.get(unit, 0)
    return pa.scalar(pa.MonthDayNano([months, days, nanoseconds]))


def interval_to_duration(interval: pa.MonthDayNano) -> pa.Scalar:
    if interval.months:
        raise UnfitError("a month has no fixed length, and can only be added to a date")
    nanoseconds = interval.days * DAY_NANOSECONDS + interval.nanoseconds
    return pa.scalar(nanoseconds // 1000, pa.duration("us"))


def _local(instants: pa.Array) -> pa.Array:
    """As timestamps without a zone, and all within the calendar."""
    unit = unit_nanoseconds(instants.type)
    ends = pc.min_max(counts(instants)).values()
    if (
        max(abs(end.as_py() or 0) for end in ends) * unit
        > (_MAX_YEARS - 1970) * 365 * DAY_NANOSECONDS
    ):
        raise pa.ArrowInvalid(f"a date lies beyond the year {_MAX_YEARS:,}")
    if instants.type == DATE:
        return instants.cast(TIMESTAMP)
    return pc.local_timestamp(instants) if instants.type.tz else instants


def _zoned(local: pa.Array, zone: str | None) -> pa.Array:
    """A time that the clocks skipped is read with the offset from before they did."""
    if zone is None:
        return local
    before = pc.assume_timezone(local, zone, ambiguous="latest", nonexistent="earliest")
    return pc.add(before, pc.subtract(local, pc.local_timestamp(before)))


def instant_to_instant(instants: pa.Array, target: pa.DataType) -> pa.Array:
    zone, own_zone = getattr(target, "tz", None), getattr(instants.type, "tz", None)
    if own_zone and not zone:
        instants = _local(instants)
    unit, own_unit = unit_nanoseconds(target), unit_nanoseconds(instants.type)
    if unit <= own_unit:
        numbers = exact_to_exact(counts(instants, unit), BIGINT)
    else:  # A date is the one that an instant falls on, and microseconds are the nearest.
        whole, rest = np.divmod(
            to_numpy(counts(instants)).astype(np.int64), ratio := unit // own_unit
        )
        numbers = from_numpy(whole + (target != DATE) * (2 * rest + (whole >= 0) > ratio), instants)
    if target == DATE:
        return numbers.cast(pa.int32()).cast(DATE)
    return (
        numbers.cast(target) if own_zone else _zoned(numbers.cast(pa.timestamp(target.unit)), zone)
    )


def time_of_day(instants: pa.Array) -> pa.Array:
    micros = counts(instant_to_instant(instants, TIMESTAMP))
    return from_numpy(to_numpy(micros).astype(np.int64) % (DAY_NANOSECONDS // 1000), micros).cast(
        pa.time64("us")
    )


def to_text(values: pa.Array) -> pa.Array:
    """Of dates, times, and timestamps without a zone."""
    return pc.replace_substring_regex(values.cast(TEXT), r"(\.\d*[1-9])0+$|\.0+$", r"\1")


def shifted(instants: pa.Array, interval: pa.MonthDayNano, sign: int) -> pa.Array:
    """Months and days go by the calendar, and past the end of a month is its last day."""
    months, days, nanoseconds = (sign * each for each in interval)
    if instants.type == DATE or months or days:
        local, zone = _local(instants), getattr(instants.type, "tz", None)
        ticks = DAY_NANOSECONDS // unit_nanoseconds(local.type)
        old_days = (to_numpy(counts(local)).astype(np.int64) // ticks).astype("M8[D]")
        month = old_days.astype("M8[M]")
        last_day = (month + months + 1).astype("M8[D]") - 1
        new_days = np.minimum((month + months).astype("M8[D]") + (old_days - month), last_day)
        steps = pa.array((new_days - old_days).astype(np.int64) + days)
        steps = pc.multiply_checked(steps, ticks).cast(pa.duration(local.type.unit))
        instants = _zoned(pc.add_checked(local, steps), zone)
    return pc.add_checked(instants, pa.scalar(nanoseconds // 1000, pa.duration("us")))


def combined(function: str, result: pa.DataType, left: pa.Array, right: pa.Array) -> pa.Array:
    """The sum or difference of instants and durations."""
    unit = unit_nanoseconds(result)
    return conformed(
        exact.calculate(function, counts(left, unit), counts(right, unit)), BIGINT
    ).cast(result)


def days_later(function: str, dates: pa.Array, days: pa.Array) -> pa.Array:
    return conformed(exact.calculate(function, counts(dates), days), pa.int32()).cast(DATE)


def epoch_seconds(instants: pa.Array) -> pa.Array:
    if instants.type == DATE:
        return pc.multiply(counts(instants).cast(DOUBLE), 86_400.0)
    return pc.divide(
        counts(instants).cast(DOUBLE, safe=False), 1e9 / unit_nanoseconds(instants.type)
    )


def epoch_milliseconds(instants: pa.Array) -> pa.Array:
    zone = getattr(instants.type, "tz", None)
    return counts(instant_to_instant(instants, pa.timestamp("ms", zone)))


def from_epoch(unit: str) -> Callable[[pa.Array], pa.Array]:
    return lambda numbers: pc.multiply_checked(numbers, NANOSECONDS[unit] // 1000).cast(TIMESTAMP)


PARTS: dict[str, Callable[[pa.Array], pa.Array]] = {
    "year": pc.year,
    "isoyear": pc.iso_year,
    "quarter": pc.quarter,
    "month": pc.month,
    "week": pc.iso_week,
    "day": pc.day,
    "dayofyear": pc.day_of_year,
    "dayofweek": lambda local: pc.day_of_week(local, week_start=7),
    "isodow": lambda local: pc.day_of_week(local, count_from_zero=False),
    "hour": pc.hour,
    "minute": pc.minute,
    "second": pc.second,
}
_PART_NAMES = {"dow": "dayofweek", "doy": "dayofyear"}


def _unit(name: str, known: Collection[str]) -> str:
    unit = _PART_NAMES.get(name.lower(), name.lower().removesuffix("s"))
    if unit not in known:
        raise UnfitError(f"the unit {name!r} is not supported here")
    return unit


def part(name: str, instants: pa.Array) -> pa.Array:
    return PARTS[_unit(name, PARTS)](_local(instants))


def truncated(name: str, instants: pa.Array) -> pa.Array:
    unit, zone = _unit(name, _MONTHS | _DAYS | _CLOCK_UNITS), getattr(instants.type, "tz", None)
    floors = pc.floor_temporal(local := _local(instants), unit=unit)
    if unit in _CLOCK_UNITS and zone:  # An hour that comes twice keeps its own offset.
        return pc.subtract(instants, pc.subtract(local, floors))
    return _zoned(floors, zone)


def boundaries_between(name: str, starts: pa.Array, ends: pa.Array) -> pa.Array:
    unit = _unit(name, {*_MONTHS, "day", *_CLOCK_UNITS})
    zone = getattr(starts.type, "tz", None) or getattr(ends.type, "tz", None)

    def own_clock(instants: pa.Array) -> pa.Array:
        """Days are counted on the calendar, and hours as they pass."""
        if unit not in _CLOCK_UNITS:
            return _local(instants)
        is_local = zone and not getattr(instants.type, "tz", None)
        return _zoned(_local(instants), zone) if is_local else instants

    starts, ends = (own_clock(each).cast(TIMESTAMP, safe=False) for each in (starts, ends))
    if unit == "month":
        return pc.month_interval_between(starts, ends).view(pa.int32())
    return pc.call_function(f"{unit}s_between", [starts, ends])


def _check_format(pattern: str) -> None:
    if unknown := set(re.findall("%.?", pattern)) - {f"%{each}" for each in "YymdHMSjaAbBIp%"}:
        raise UnfitError(f"the field {min(unknown)} is not supported")


def formatted(instants: pa.Array, pattern: str) -> pa.Array:
    _check_format(pattern)
    seconds = pc.floor_temporal(_local(instants), unit="second").cast(pa.timestamp("s"))
    return pc.strftime(seconds, pattern)


def parsed(text: pa.Array, pattern: str) -> pa.Array:
    """Arrow would take the 31st of February for a day in March, so each is written back."""
    _check_format(pattern)
    seconds = pc.strptime(text, pattern, "s")
    given, found = (
        pc.replace_substring_regex(pc.utf8_lower(each).cast(TEXT), r"0|\s", "")
        for each in (text, pc.strftime(seconds, pattern))
    )
    if len(wrong := text.filter(pc.not_equal(given, found))):
        raise pa.ArrowInvalid(f"{wrong[0].as_py()!r} is not a time of the form {pattern!r}")
    return seconds
