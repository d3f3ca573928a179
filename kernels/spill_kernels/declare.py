"""The vocabulary of compiled code: its types, and the functions that kernels may call.

Annotations are signatures. Every integer is an int64, because numba turns a mix of signed and
unsigned into a float; unsigned operations are intrinsics.
"""

import ctypes
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    NoReturn,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    cast,
)

import numpy as np
from numpy.typing import NDArray

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

Address: TypeAlias = int
# Inside a kernel these are bare pointers: no length, no negative indices, no bounds checks.
Int64s: TypeAlias = NDArray[np.int64]
Float64s: TypeAlias = NDArray[np.float64]
ARRAY_DTYPES: dict[object, np.dtype[Any]] = {Int64s: np.dtype("i8"), Float64s: np.dtype("f8")}


def address_of(array: NDArray[Any]) -> Address:
    """Of a contiguous array, in a fifth of the time that numpy takes to tell."""
    import pyarrow as pa  # Here, as the compilers need this module, and are smaller without it.

    address: Address = pa.py_buffer(array).address
    return address


if TYPE_CHECKING:
    from _ctypes import _PyCStructType as _StructureType
else:
    _StructureType = type(ctypes.Structure)


class _RecordType(_StructureType):
    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        if fields := inspect.get_annotations(cls):
            cls._fields_ = [(name, ctypes.c_int64) for name in fields]


class Record(ctypes.Structure, metaclass=_RecordType):
    """Annotated int64 fields that Python and kernels share by reference."""

    @classmethod
    def table(cls, count: int) -> "ctypes.Array[Self]":
        """Zeroed, adjacent records. Give a kernel the first, and it reaches the rest by `step`."""
        return (cls * count)()

    @property
    def address(self) -> Address:
        return ctypes.addressof(self)


@dataclass(frozen=True)
class Compiled:
    """A function that exists only inside kernels."""

    function: FunctionType

    def __call__(self, *args: object) -> NoReturn:
        raise TypeError(f"{self.function.__name__} can be called only from a kernel")


class Helper(Compiled):
    """Compiled by numba and called as a function, so it may recurse."""


class Inline(Compiled):
    """Compiled by numba, and then put into each of its callers."""


class Intrinsic(Compiled):
    """Emits LLVM instructions: takes a builder and i64 values, and returns an i64 or nothing."""


def helper(function: F) -> F:
    return cast(F, Helper(cast(FunctionType, function)))


def inline(function: F) -> F:
    return cast(F, Inline(cast(FunctionType, function)))


def intrinsic(emit: Callable[Concatenate[Any, P], Any]) -> Callable[P, int]:
    return cast(Callable[P, int], Intrinsic(cast(FunctionType, emit)))


def referenced_globals(function: FunctionType) -> Iterator[tuple[str, object]]:
    """The module-level names that a function uses, with their values."""
    for name in function.__code__.co_names:
        if name in function.__globals__:
            yield name, function.__globals__[name]
