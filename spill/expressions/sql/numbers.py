"""Numbers from one type to another, rounded as DuckDB rounds them. What will not fit is null."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spill.expressions import exact
from spill.expressions.sql.types import DOUBLE, TEXT, range_of
from spill.expressions.tree import conformed

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)"


def to_numpy(values: pa.Array) -> NDArray[Any]:
    """With a zero for each null, which `from_numpy` puts back."""
    return np.asarray(values.fill_null(0).to_numpy())


def from_numpy(values: NDArray[Any], *origins: pa.Array) -> pa.Array:
    nulls = [each.is_null().to_numpy(False) for each in origins if each.null_count]
    return pa.array(values, mask=np.logical_or.reduce(nulls) if nulls else None)


def only(values: pa.Array, is_kept: pa.Array) -> pa.Array:
    return pc.if_else(is_kept, values, pa.scalar(None, values.type))


def rounded(values: pa.Array, digits: int, mode: str = "half_towards_infinity") -> pa.Array:
    """Of exact numbers."""
    if digits >= (scale := exact.scale_of(values.type)):
        return values
    wide = conformed(values, pa.decimal256(exact.MAX_DIGITS, scale))
    return pc.round(wide, digits, mode).cast(pa.decimal256(exact.MAX_DIGITS, max(digits, 0)))


def rounded_floats(values: pa.Array, digits: int = 0) -> pa.Array:
    """By scaling in double precision, so 1.255 goes down."""
    doubles, factor = values.cast(DOUBLE), 10.0 ** min(abs(digits), 308)
    scale, unscale = (pc.multiply, pc.divide) if digits >= 0 else (pc.divide, pc.multiply)
    result = unscale(pc.round(scale(doubles, factor), 0, "half_towards_infinity"), factor)
    return pc.if_else(pc.is_finite(result), result, doubles).cast(values.type, safe=False)


def shifted_left(values: pa.Array, bits: pa.Array) -> pa.Array:
    """Arrow would let bits fall off the end."""
    powers = pc.shift_left_checked(pa.scalar(1, pa.uint64()), bits.cast(pa.uint64()))
    return exact.calculate("multiply", values, powers)


def shifted_right(values: pa.Array, bits: pa.Array) -> pa.Array:
    counts = to_numpy(bits)
    is_in_range = (counts >= 0) & (counts < values.type.bit_width)
    return from_numpy((to_numpy(values) >> counts) * is_in_range, values, bits)


def exact_to_exact(values: pa.Array, target: pa.DataType) -> pa.Array:
    values, (least, greatest) = rounded(values, exact.scale_of(target)), range_of(target)
    fits = pc.and_(
        exact.compare("greater_equal", values, pa.scalar(least)),
        exact.compare("less_equal", values, pa.scalar(greatest)),
    )
    return conformed(only(values, fits), target)


def float_to_exact(values: pa.Array, target: pa.DataType) -> pa.Array:
    """A half goes to the even integer, but to the decimal that is further from zero."""
    scale, is_decimal = exact.scale_of(target), pa.types.is_decimal128(target)
    units = pc.multiply(values.cast(DOUBLE), 10.0**scale)
    units = pc.round(units, 0, "half_towards_infinity" if is_decimal else "half_to_even")
    units = only(units, pc.less(pc.abs(units), 1e39)).cast(pa.decimal256(40))
    return exact_to_exact(units.view(pa.decimal256(40, scale)), target)


def float_to_float(values: pa.Array, target: pa.DataType) -> pa.Array:
    result = values.cast(target, safe=False)
    return only(result, pc.equal(pc.is_inf(result), pc.is_inf(values)))


def exact_to_float(values: pa.Array, target: pa.DataType) -> pa.Array:
    """A decimal too long for the float has its whole and its fraction converted apart."""
    if pa.types.is_integer(values.type):
        return values.cast(target, safe=False)
    scale, precision = values.type.scale, values.type.precision
    if precision > 39:
        return values.cast(target)
    units = values.cast(pa.decimal256(precision, scale)).view(pa.decimal256(precision))
    power = pa.scalar(10.0**scale, target)
    result = pc.divide(floats := _whole_to_float(units, target), power)
    is_long = pc.greater_equal(pc.abs(floats), 2.0 ** (53 if target == DOUBLE else 24))
    if not (scale and is_long.true_count):
        return result
    whole = rounded(values, 0, "towards_zero").cast(units.type)
    fraction = exact.calculate("subtract", values, whole).cast(pa.decimal256(precision, scale))
    fraction = pc.divide(_whole_to_float(fraction.view(units.type), target), power)
    return pc.if_else(is_long, pc.add(_whole_to_float(whole, target), fraction), result)


def _whole_to_float(units: pa.Array, target: pa.DataType) -> pa.Array:
    if units.type.precision <= 18:
        return units.cast(pa.int64()).cast(target, safe=False)
    words = np.frombuffer(units.buffers()[1], np.uint64, 4 * len(units), 32 * units.offset)
    low, high = words[::4], words[1::4].view(np.int64)
    doubles = np.where(high == -1, -(~low).astype(float) - 1, low + high * 2.0**64)
    return from_numpy(doubles, units).cast(target, safe=False)


def text_to_float(text: pa.Array, target: pa.DataType) -> pa.Array:
    text, pattern = _bare(text), rf"(?i){_NUMBER}(e[-+]?\d+)?$|^[-+]?(inf|infinity|nan)$"
    return only(text, pc.match_substring_regex(text, pattern)).cast(target)


def text_to_exact(text: pa.Array, target: pa.DataType) -> pa.Array:
    scale, text = exact.scale_of(target) + 1, _bare(text)
    cut = pc.replace_substring_regex(text, rf"(\.\d{{{scale}}})\d+$", r"\1")
    is_plain = pc.and_(
        pc.match_substring_regex(cut, f"{_NUMBER}$"),
        pc.less(pc.binary_length(cut), exact.MAX_DIGITS - scale),
    )
    plain = exact_to_exact(only(cut, is_plain).cast(pa.decimal256(exact.MAX_DIGITS, scale)), target)
    others = text_to_float(only(text, pc.invert(is_plain)), DOUBLE)
    return pc.coalesce(plain, float_to_exact(others, target))


def _bare(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.ascii_trim_whitespace(text), r"(\d)_(\d)", r"\1\2")


def float_to_text(values: pa.Array) -> pa.Array:
    """The fewest digits that give it back, laid out as Python does."""
    shortest = to_numpy(values.cast(TEXT).cast(DOUBLE))
    return from_numpy(shortest.astype(str), values).cast(TEXT)


def decimal_to_text(values: pa.Array) -> pa.Array:
    """Arrow would give small ones an exponent."""
    precision, scale = values.type.precision, values.type.scale
    units = values.cast(pa.decimal256(precision, scale)).view(pa.decimal256(precision))
    digits = pc.utf8_lpad(pc.abs(units).cast(TEXT), scale + (precision > scale), "0")
    digits = pc.utf8_replace_slice(digits, -scale, -scale, ".") if scale else digits
    return pc.if_else(pc.less(pc.sign(units), 0), pc.utf8_replace_slice(digits, 0, 0, "-"), digits)
