"""A function as plain data, so that a compiler needs neither its module nor what it calls."""

import enum
import marshal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import NamedTuple, Self

import numpy as np

from spill_kernels import intrinsics
from spill_kernels.declare import Compiled, Helper, Inline, Record, referenced_globals


@dataclass(frozen=True)
class Signature:
    symbol: str
    result: object
    parameters: tuple[tuple[str, object], ...]
    """Each with its annotation. A record's is its dtype."""

    @classmethod
    def of(cls, function: FunctionType) -> Self:
        kinds = {
            name: np.dtype(kind) if isinstance(kind, type) and issubclass(kind, Record) else kind
            for name, kind in function.__annotations__.items()
        }
        return cls(
            f"{function.__module__}.{function.__name__}", kinds.pop("return"), (*kinds.items(),)
        )


@dataclass(frozen=True)
class Operation:
    name: str
    """In `spill_kernels.intrinsics`."""


@dataclass(frozen=True)
class Members:
    """Of an enum."""

    values: tuple[tuple[str, int], ...]


class Piece(NamedTuple):
    signature: Signature
    is_inline: bool
    bytecode: bytes
    scope: dict[str, object]


def piece_of(declared: Compiled) -> Piece:
    function = declared.function
    scope = {name: _as_data(value) for name, value in referenced_globals(function)}
    bytecode = marshal.dumps(function.__code__)
    return Piece(Signature.of(function), isinstance(declared, Inline), bytecode, scope)


def with_callees(functions: Iterable[Compiled]) -> list[Compiled]:
    """These, and all that they call by any path."""
    found = list(functions)
    for each in found:
        used = (value for _, value in referenced_globals(each.function))
        found += [
            value for value in used if isinstance(value, Helper | Inline) and value not in found
        ]
    return found


def _as_data(value: object) -> object:
    if isinstance(value, Helper | Inline):
        return Signature.of(value.function)
    function = value.function if isinstance(value, Compiled) else value
    if isinstance(function, FunctionType) and function.__module__ == intrinsics.__name__:
        return Operation(function.__name__)
    if isinstance(value, enum.EnumType):
        members: Mapping[str, enum.IntEnum] = value.__members__
        return Members(tuple((name, each.value) for name, each in members.items()))
    # Anything else only shares its name with an attribute that the function uses.
    return value if isinstance(value, int | float | tuple) else None
