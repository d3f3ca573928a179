"""Sizes as people write them. MB is 10**6 bytes and MiB is 2**20."""

import numbers
import re
from decimal import Decimal
from typing import TypeAlias

Size: TypeAlias = int | str

_PREFIXES = "kmgtp"
_SIZE = re.compile(rf"\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([{_PREFIXES}])(i)?)?b?\s*", re.IGNORECASE)


def parse_size(size: Size) -> int:
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise ValueError(f"{size!r} is not a size: write it like 512MB, 1.5GB or 64MiB")
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        return int(Decimal(number) * (1024 if binary else 1000) ** power)
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"a size is a whole number of bytes or a string like '512MB', not {size!r}")
    if size < 0:
        raise ValueError(f"a size cannot be negative: {size}")
    return int(size)


def format_size(nbytes: int) -> str:
    value = float(nbytes)
    for unit in ("B", "KB", "MB", "GB", "TB"):
        if value < 999.5 or unit == "TB":
            break
        value /= 1000
    return f"{value:.3g}{unit}" if value < 999.5 else f"{value:.0f}{unit}"
