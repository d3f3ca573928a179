"""Callable kernels: finds their machine code, has it compiled if need be, and passes arguments."""

import contextlib
import ctypes
import functools
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, cast

import numpy as np
from llvmlite import binding as llvm

from spill_kernels import cache
from spill_kernels.cpu import VarintPath, default_varint_path, target_cpu
from spill_kernels.declare import ARRAY_DTYPES, F, Record, address_of

logger = logging.getLogger("spill.kernels")

_BRIEF_SECONDS, _BRIEF_STREAK = 50e-6, 8

_kernels: list["Kernel"] = []
_forced_path: VarintPath | None = None
_loading = threading.Lock()


class Kernel:
    """A compiled function of integers, arrays and records.

    It runs without the GIL, unless its latest calls were so brief that handing the GIL to another
    thread, and waiting to get it back, would cost more than the call.
    """

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        parameters = [kind for name, kind in function.__annotations__.items() if name != "return"]
        self._converters = [_converter(kind) for kind in parameters]
        self._brief_calls = 0
        self.entries: dict[VarintPath | None, list[Callable[..., int]]] = {}

    def link(self, address: int) -> None:
        signature = [ctypes.c_int64] * (1 + len(self._converters))
        prototypes = ctypes.CFUNCTYPE(*signature), ctypes.PYFUNCTYPE(*signature)
        self.entries[_forced_path] = [prototype(address) for prototype in prototypes]

    def __call__(self, *args: Any) -> int:
        if _forced_path not in self.entries:
            load_kernels()
        words = [convert(arg) for convert, arg in zip(self._converters, args, strict=True)]
        started = time.perf_counter()
        result = self.entries[_forced_path][self._brief_calls >= _BRIEF_STREAK](*words)
        is_brief = time.perf_counter() - started < _BRIEF_SECONDS
        self._brief_calls = self._brief_calls + 1 if is_brief else 0
        return result


def kernel(function: F) -> F:
    """Make a module-level function a kernel. It returns an int or nothing, and never raises."""
    _kernels.append(Kernel(cast(FunctionType, function)))
    return cast(F, _kernels[-1])


def entry_of(function: Callable[..., object]) -> int:
    """The address of a kernel, for C code to call."""
    assert isinstance(function, Kernel)
    if _forced_path not in function.entries:
        load_kernels()
    return ctypes.cast(function.entries[_forced_path][0], ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def load_kernels() -> None:
    """Load every kernel declared so far, first compiling those that the cache lacks."""
    with _loading:
        path = _forced_path or default_varint_path()
        wanted = {
            cache.fingerprint(each.function, path): each
            for each in _kernels
            if _forced_path not in each.entries
        }
        unlinked = {name: each for name, each in wanted.items() if not _address(name)}
        for code in _machine_code(unlinked, path):
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        for name, each in wanted.items():
            each.link(_address(name))


@contextlib.contextmanager
def varint_path(path: VarintPath) -> Iterator[None]:
    """Run the whole process on one varint path for a while, to test or measure it."""
    global _forced_path
    previous, _forced_path = _forced_path, path
    try:
        yield
    finally:
        _forced_path = previous


def _machine_code(kernels: dict[str, Kernel], path: VarintPath) -> list[bytes]:
    found = {name: code for name in kernels if (code := cache.read(name))}
    if len(found) < len(kernels):
        with cache.compile_lock():
            found = {name: code for name in kernels if (code := cache.read(name))}
            missing = {name: each for name, each in kernels.items() if name not in found}
            for name, code in _compile_in_child(missing, path).items():
                cache.write(name, code)
                found[name] = code
    return list(found.values())


def _compile_in_child(kernels: dict[str, Kernel], path: VarintPath) -> dict[str, bytes]:
    if not kernels:
        return {}
    logger.warning("Compiling kernels for this machine, once. It takes about half a minute.")
    request = {name: (k.function.__module__, k.function.__name__) for name, k in kernels.items()}
    # The user's numba settings (no JIT, bounds checks, debugging) are meant for their own code.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("NUMBA_") or name.startswith("NUMBA_CPU_")
    }
    environment |= {"SPILL_VARINT": path, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    child = subprocess.run(
        [sys.executable, "-P", "-m", "spill_kernels.compiler"],
        input=pickle.dumps(request),
        capture_output=True,
        env=environment,
    )
    if child.returncode:
        raise RuntimeError(
            f"compiling the kernels failed:\n{child.stderr.decode(errors='replace')}"
        )
    return cast(dict[str, bytes], pickle.loads(child.stdout))


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_cpu().target_machine())


def _address(name: str) -> int:
    return int(_engine().get_function_address(name))


def _converter(annotation: object) -> Callable[[Any], int]:
    if isinstance(annotation, type):
        return ctypes.addressof if issubclass(annotation, Record) else int
    dtype = ARRAY_DTYPES[annotation]

    def array_address(array: np.ndarray[Any, Any]) -> int:
        if array.dtype != dtype or not array.flags.c_contiguous:
            raise TypeError(f"a kernel needs a contiguous array of {dtype}, not {array!r}")
        return address_of(array)

    return array_address


def _forget_lock() -> None:
    global _loading
    _loading = threading.Lock()


os.register_at_fork(after_in_child=_forget_lock)
