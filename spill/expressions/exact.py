"""Arithmetic and comparison without rounding or overflow, on integers, decimals and times."""

import contextlib

import pyarrow as pa
import pyarrow.compute as pc

from spill.expressions.tree import Values, conformed

MAX_DIGITS = 76
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
DAY_NANOSECONDS = 86_400 * 10**9
MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
    "equal": "equal",
    "not_equal": "not_equal",
}


def is_exact(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_decimal(data_type))


def scale_of(data_type: pa.DataType) -> int:
    return getattr(data_type, "scale", 0)


def calculate(function: str, left: Values, right: Values) -> Values:
    """Add, subtract, multiply, divide or take a remainder, in a type that holds the result."""
    checked = _remainder if function == "remainder" else getattr(pc, f"{function}_checked")
    if pa.types.is_integer(left.type) and pa.types.is_integer(right.type):
        common = pa.uint64() if pa.uint64() in (left.type, right.type) else pa.int64()
        with contextlib.suppress(pa.ArrowInvalid):
            return checked(left.cast(common), right.cast(common))
    sizes = [(_whole_digits(each), scale_of(each.type)) for each in (left, right)]
    decimal = pa.decimal128 if sum(map(sum, sizes)) < 38 else pa.decimal256
    left, right = (
        conformed(values, decimal(min(digits + scale, MAX_DIGITS), scale))
        for values, (digits, scale) in zip((left, right), sizes, strict=True)
    )
    return checked(left, right)


def quotient(left: Values, right: Values) -> Values:
    """Of whole numbers, towards zero."""
    if pa.types.is_integer(left.type) and pa.types.is_integer(right.type):
        with contextlib.suppress(pa.ArrowInvalid):
            return pc.divide_checked(left.cast(pa.int64()), right.cast(pa.int64()))
    multiple = calculate("subtract", left, calculate("remainder", left, right))
    return calculate("divide", multiple, conformed(right, pa.decimal256(39))).cast(
        pa.decimal256(MAX_DIGITS)
    )


def _remainder(left: Values, right: Values) -> Values:
    """With the sign of the left. pyarrow has its own only from version 27."""
    if pa.types.is_integer(left.type):
        return pc.subtract(left, pc.multiply(pc.divide_checked(left, right), right))
    if not isinstance(left, pa.Array) and not isinstance(right, pa.Array):
        return _remainder(pa.repeat(left, 1), right)[0]
    rows = len(left if isinstance(left, pa.Array) else right)
    common = pa.decimal256(76, max(left.type.scale, right.type.scale))
    # No step outgrows the left, but pyarrow would refuse by the precisions, so they are hidden.
    whole = pa.decimal256(3)
    left, right = (
        (each if isinstance(each, pa.Array) else pa.repeat(each, rows)).cast(common).view(whole)
        for each in (left, right)
    )
    quotients = pc.divide_checked(left.view(pa.decimal256(72)), right).cast(whole, safe=False)
    return pc.subtract(left, pc.multiply(quotients, right).view(whole)).view(common)


def _whole_digits(values: Values) -> int:
    ends = pc.min_max(values if isinstance(values, pa.Array) else pa.repeat(values, 1)).values()
    return max(len(str(abs(int(end.as_py() or 0)))) for end in ends)


def unit_nanoseconds(data_type: pa.DataType) -> int:
    if pa.types.is_date(data_type):
        return DAY_NANOSECONDS if pa.types.is_date32(data_type) else NANOSECONDS["ms"]
    return NANOSECONDS[data_type.unit]


def counts(times: Values, nanoseconds: int | None = None) -> Values:
    """Dates, times or durations as integers: of their own unit, or of a finer one."""
    own = times.cast(pa.int32() if times.type.bit_width == 32 else pa.int64())
    factor = unit_nanoseconds(times.type) // (nanoseconds or unit_nanoseconds(times.type))
    return own if factor == 1 else calculate("multiply", own, pa.scalar(factor))


def aligned(left: Values, right: Values) -> tuple[Values, Values]:
    """In one type, and in the same order. It is quickest with the fewer values on the right."""
    if left.type == right.type and not pa.types.is_float16(left.type):
        return left, right
    if pa.types.is_temporal(left.type) and pa.types.is_temporal(right.type):
        unit = min(unit_nanoseconds(left.type), unit_nanoseconds(right.type))
        return aligned(counts(left, unit), counts(right, unit))
    if is_exact(left.type) and is_exact(right.type):
        with contextlib.suppress(pa.ArrowInvalid):
            return left, conformed(right, left.type)
        common = pa.decimal256(MAX_DIGITS, max(scale_of(left.type), scale_of(right.type)))
    elif pa.types.is_floating(left.type) or pa.types.is_floating(right.type):
        common = pa.float64()
    else:
        common = pa.large_binary()
    return left.cast(common), right.cast(common)


def compare(function: str, left: Values, right: Values) -> Values:
    """By one of pyarrow's six comparisons."""
    return pc.call_function(function, aligned(left, right))


def is_in(values: pa.Array, options: pa.Array) -> pa.Array:
    """Null for a null. The options have none."""
    values, options = aligned(values, options)
    if pa.types.is_floating(values.type):  # Arrow would tell zeros, and NaNs, apart by their signs.
        values, options = map(_canonical, (values, options))
    return pc.if_else(values.is_valid(), pc.is_in(values, options), None)


def _canonical(floats: pa.Array) -> pa.Array:
    zero, nan = (pa.scalar(each, floats.type) for each in (0.0, float("nan")))
    return pc.if_else(pc.is_nan(floats), nan, pc.add(floats, zero))
