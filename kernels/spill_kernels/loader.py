"""Callable kernels: finds their machine code, has it compiled if need be, and passes arguments."""

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, cast

import numpy as np
from llvmlite import binding as llvm

from spill_kernels import cache
from spill_kernels.building import Room, build
from spill_kernels.cpu import Target, VarintPath, default_varint_path, runnable_targets, target_cpu
from spill_kernels.declare import ARRAY_DTYPES, F, Helper, Record, address_of

LOADER_LIBRARY = "libllvmlite.so"
_BRIEF_SECONDS, _BRIEF_STREAK = 50e-6, 8

_kernels: list["Kernel"] = []
_forced_path: VarintPath | None = None
_usual_room: Callable[[], Room] = Room
_loading = threading.Lock()
_sought: set[tuple["Kernel", VarintPath | None]] = set()
_symbols: set[str] = set()
# A fork waits for this, or the child would find llvmlite's own lock held for ever.
_in_llvm = threading.RLock()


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

    def loaded(self) -> list[Callable[..., int]]:
        """Its entry that lets go of the GIL, and the one that keeps it."""
        if _forced_path not in self.entries:
            load_kernels([self.function.__module__])
        return self.entries[_forced_path]

    def __call__(self, *args: Any) -> int:
        entry = self.loaded()[self._brief_calls >= _BRIEF_STREAK]
        words = [convert(arg) for convert, arg in zip(self._converters, args, strict=True)]
        started = time.perf_counter()
        result = entry(*words)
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
    return ctypes.cast(function.loaded()[0], ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def load_kernels(
    modules: Collection[str] | None = None, room: Callable[[], Room] | None = None
) -> None:
    """Load the kernels that the cache has, and compile those of `modules` that it lacks.

    By default that is every kernel declared so far. `room` is called just before any compiling.
    """

    def is_needed(each: Kernel) -> bool:
        return modules is None or each.function.__module__ in modules

    def is_wanted(each: Kernel) -> bool:
        is_loaded, was_sought = _forced_path in each.entries, (each, _forced_path) in _sought
        return not is_loaded and (is_needed(each) or not was_sought)

    if not any(map(is_wanted, _kernels)):  # Without waiting for a thread that compiles others.
        return
    with _loading:
        with _in_llvm:
            targets = runnable_targets(_forced_path or default_varint_path())
        found = _stored(wanted := list(filter(is_wanted, _kernels)), targets)
        if missing := [each for each in wanted if is_needed(each) and each not in found]:
            found |= _provided(missing, targets, room or _usual_room)
        with _in_llvm:
            _link(found)
        _sought.update((each, _forced_path) for each in wanted)


def store_kernels(targets: Iterable[Target]) -> int:
    """Fill the cache with every kernel declared so far. Returns how many there are."""
    for target in targets:
        _provided(_kernels, [target], _usual_room)
        if len(_stored(_kernels, [target])) < len(_kernels):
            raise OSError(f"the kernels could not be stored in {str(cache.folder())!r}")
    return len(_kernels)


@contextlib.contextmanager
def compiling_within(room: Callable[[], Room]) -> Iterator[None]:
    """For the whole process, where a kernel is called before anything has loaded it."""
    global _usual_room
    previous, _usual_room = _usual_room, room
    try:
        yield
    finally:
        _usual_room = previous


@contextlib.contextmanager
def varint_path(path: VarintPath) -> Iterator[None]:
    """Run the whole process on one varint path for a while, to test or measure it."""
    global _forced_path
    previous, _forced_path = _forced_path, path
    try:
        yield
    finally:
        _forced_path = previous


def _stored(
    kernels: Iterable[Kernel], targets: Sequence[Target]
) -> dict[Kernel, tuple[str, bytes]]:
    """The symbol and code of each, for the first of the targets that the cache has it for."""
    found = {}
    for each in kernels:
        symbols = (cache.fingerprint(each.function, target) for target in targets)
        if entry := next(((name, code) for name in symbols if (code := cache.read(name))), None):
            found[each] = entry
    return found


def _provided(
    kernels: Sequence[Kernel], targets: Sequence[Target], room: Callable[[], Room]
) -> dict[Kernel, tuple[str, bytes]]:
    with cache.compile_lock():
        found = _stored(kernels, targets)
        missing = {k: cache.fingerprint(k.function, targets[0]) for k in kernels if k not in found}
        if missing:
            functions = {symbol: Helper(each.function) for each, symbol in missing.items()}
            for symbol, code in build(functions, targets[0], room()):
                cache.write(symbol, code)
                found |= {each: (symbol, code) for each in missing if missing[each] == symbol}
    return found


def _link(found: dict[Kernel, tuple[str, bytes]]) -> None:
    for symbol, code in found.values():
        if symbol not in _symbols:  # Most kernels are the same on both varint paths.
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _symbols.add(symbol)
    _engine().finalize_object()
    for each, (symbol, _) in found.items():
        each.link(_engine().get_function_address(symbol))


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_cpu().target_machine())


def _converter(annotation: object) -> Callable[[Any], int]:
    if isinstance(annotation, type):
        return ctypes.addressof if issubclass(annotation, Record) else int
    dtype = ARRAY_DTYPES[annotation]

    def array_address(array: np.ndarray[Any, Any]) -> int:
        if array.dtype != dtype or not array.flags.c_contiguous:
            raise TypeError(f"a kernel needs a contiguous array of {dtype}, not {array!r}")
        return address_of(array)

    return array_address


def _renew_locks() -> None:
    global _loading, _in_llvm
    _loading, _in_llvm = threading.Lock(), threading.RLock()


os.register_at_fork(
    before=lambda: _in_llvm.acquire(),
    after_in_parent=lambda: _in_llvm.release(),
    after_in_child=_renew_locks,
)
