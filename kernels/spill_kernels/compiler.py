"""The child process that turns kernels into self-contained object code.

It reads {symbol: (module, kernel)} from standard input and writes {symbol: code}, both pickled.
"""

import functools
import importlib
import inspect
import pickle
import sys
import typing
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from spill_kernels import intrinsics
from spill_kernels.cpu import target_cpu
from spill_kernels.declare import (
    ARRAY_DTYPES,
    Compiled,
    Inline,
    Intrinsic,
    Record,
    referenced_globals,
)

# No reference counts and no exceptions, so the code needs nothing of numba or Python to run.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_C_LIBRARY = ("llvm.", "memcmp", "pread", "bcmp")


def compile_kernel(symbol: str, function: FunctionType) -> bytes:
    entry = numba.cfunc(_signature(function), **_OPTIONS)(_with_compiled_globals(function))
    module = llvm.parse_assembly(entry.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration:
            value.linkage = "external" if value.name == entry.native_name else "internal"
    module.get_function(entry.native_name).name = symbol

    machine = target_cpu().target_machine()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    # Most loops here run a few times; the few that gain from vectors ask for them by intrinsic.
    options.loop_vectorization = options.loop_interleaving = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)

    needs = [f.name for f in module.functions if f.is_declaration]
    if foreign := [name for name in needs if not name.startswith(_C_LIBRARY)]:
        raise TypeError(f"{function.__name__} can raise or allocate: it needs {foreign}")
    return bytes(machine.emit_object(module))


def _signature(function: FunctionType) -> Any:
    annotations = {name: _numba_type(kind) for name, kind in function.__annotations__.items()}
    return annotations.pop("return")(*annotations.values())


def _numba_type(annotation: Any) -> Any:
    if annotation in ARRAY_DTYPES:
        return types.CPointer(numba.from_dtype(ARRAY_DTYPES[annotation]))
    if typing.get_origin(annotation) is tuple:
        return types.Tuple([_numba_type(item) for item in typing.get_args(annotation)])
    if isinstance(annotation, type) and issubclass(annotation, Record):
        return numba.from_dtype(np.dtype(annotation))
    return {int: types.int64, bool: types.boolean, float: types.float64, None: types.void}[
        annotation
    ]


def _with_compiled_globals(function: FunctionType) -> FunctionType:
    """A copy of the function that sees numba's version of everything it calls."""
    # Its own name stays out: that is how numba recognises recursion.
    scope = {
        name: _compiled(value)
        if isinstance(value, Compiled)
        else _RECORD_STEPS.get(id(value), value)
        for name, value in referenced_globals(function)
        if name != function.__name__
    }
    return FunctionType(function.__code__, {"__name__": function.__module__, **scope})


@functools.cache
def _compiled(declared: Compiled) -> Any:
    if isinstance(declared, Intrinsic):
        return _numba_intrinsic(declared.function)
    compile_function = numba.njit(
        _signature(declared.function),
        forceinline=isinstance(declared, Inline),
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        **_OPTIONS,
    )
    return compile_function(_with_compiled_globals(declared.function))


def _numba_intrinsic(emit: FunctionType) -> Any:
    result = types.void if emit.__annotations__["return"] is None else types.int64

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = emit(builder, *args)
        return context.get_dummy_value() if value is None else value

    def declare(typing_context: Any, *args: Any) -> Any:
        return result(*[types.int64] * len(args)), generate

    declare.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
    return intrinsic(declare)


def _record_at(typing_context: Any, like: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], args[0].type)

    return like(like, types.int64), generate


def _step(typing_context: Any, record: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = builder.bitcast(args[0], ir.ArrayType(ir.IntType(8), record.size).as_pointer())
        return builder.bitcast(builder.gep(start, [args[1]]), args[0].type)

    return record(record, types.int64), generate


_RECORD_STEPS = {
    id(intrinsics.record_at): intrinsic(_record_at),
    id(intrinsics.step): intrinsic(_step),
}


def main() -> None:
    # `compile_kernel` optimises each kernel whole, so optimising its parts first is wasted time.
    numba.config.OPT = type(numba.config.OPT)(0)
    request: dict[str, tuple[str, str]] = pickle.load(sys.stdin.buffer)
    code = {
        symbol: compile_kernel(symbol, getattr(importlib.import_module(module), name).function)
        for symbol, (module, name) in request.items()
    }
    pickle.dump(code, sys.stdout.buffer)


if __name__ == "__main__":
    main()
