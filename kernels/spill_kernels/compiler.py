"""A child process that turns functions into LLVM's bitcode, and links that into machine code.

Each function is compiled alone, and calls the others by name, so a compiler can be ended between
any two and lose nothing. Its argument is the descriptor of the connection that asks it.
"""

import contextlib
import enum
import functools
import inspect
import marshal
import re
import sys
import typing
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from spill_kernels import intrinsics
from spill_kernels.cpu import target_cpu
from spill_kernels.declare import ARRAY_DTYPES
from spill_kernels.pieces import Members, Operation, Piece, Signature

# No reference counts and no exceptions, so the code needs nothing of numba or Python to run.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_C_LIBRARY = ("llvm.", "memcmp", "pread", "bcmp")
_SCALARS = {int: types.int64, bool: types.boolean, float: types.float64, None: types.void}


def lower(piece: Piece) -> bytes:
    symbol = piece.signature.symbol
    scope = {name: _for_numba(value) for name, value in piece.scope.items()}
    function = FunctionType(marshal.loads(piece.bytecode), scope | {"__name__": __name__})
    entry = numba.cfunc(_typed(piece.signature), **_OPTIONS)(function)
    # numba keeps the body apart from the entry, for the sake of exceptions.
    text = entry.inspect_llvm().replace("noinline", "alwaysinline")
    text = re.sub(rf"declare .*@{re.escape(symbol)}\(.*", "", text)  # As it is, if it recurses.
    module = llvm.parse_assembly(text.replace(entry.native_name, symbol))
    _export_only(module, symbol)
    if piece.is_inline:
        module.get_function(symbol).add_function_attribute("alwaysinline")
    return bytes(module.as_bitcode())


def link(name: str, symbol: str, bitcodes: Sequence[bytes]) -> bytes:
    """An object file that gives the function `name` as `symbol`, and nothing else."""
    module, *others = map(llvm.parse_bitcode, bitcodes)
    for other in others:
        module.link_in(other)
    _export_only(module, name)
    module.get_function(name).name = symbol

    machine = target_cpu().target_machine()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    # Most loops here run a few times; the few that gain from vectors ask for them by intrinsic.
    options.loop_vectorization = options.loop_interleaving = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)

    needs = [each.name for each in module.functions if each.is_declaration]
    if foreign := [each for each in needs if not each.startswith(_C_LIBRARY)]:
        raise TypeError(f"{name} can raise or allocate: it needs {foreign}")
    return bytes(machine.emit_object(module))


def _export_only(module: llvm.ModuleRef, name: str) -> None:
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration:
            value.linkage = "external" if value.name == name else "internal"


def _typed(signature: Signature) -> Any:
    return _numba_type(signature.result)(*(_numba_type(kind) for _, kind in signature.parameters))


def _numba_type(annotation: Any) -> Any:
    if isinstance(annotation, np.dtype):
        return numba.from_dtype(annotation)
    if annotation in ARRAY_DTYPES:
        return types.CPointer(numba.from_dtype(ARRAY_DTYPES[annotation]))
    if typing.get_origin(annotation) is tuple:
        return types.Tuple([_numba_type(item) for item in typing.get_args(annotation)])
    return _SCALARS[annotation]


@functools.lru_cache(maxsize=None, typed=True)
def _for_numba(value: object) -> object:
    match value:
        case Signature():
            return _call_to(value)
        case Operation(name):
            return _RECORD_STEPS.get(name) or _emitting(getattr(intrinsics, name).function)
        case Members(values):
            return enum.IntEnum("Members", values)
    return value


def _call_to(callee: Signature) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result, *parameters = map(context.get_value_type, (signature.return_type, *signature.args))
        kind = ir.FunctionType(result, parameters)
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, callee.symbol), args
        )

    llvm.add_symbol(callee.symbol, 1)  # numba loads what it compiles, though nothing here runs it.
    return _intrinsic([name for name, _ in callee.parameters], _typed(callee), generate)


def _emitting(emit: FunctionType) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = emit(builder, *args)
        return context.get_dummy_value() if value is None else value

    _, *names = inspect.signature(emit).parameters
    result = types.void if emit.__annotations__["return"] is None else types.int64
    return _intrinsic(names, result(*[types.int64] * len(names)), generate)


def _intrinsic(names: Iterable[str], signature: Any, generate: Callable[..., Any]) -> Any:
    def declare(*args: Any) -> Any:
        return signature, generate

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("typing_context", *names)]
    declare.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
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


_RECORD_STEPS = {"record_at": intrinsic(_record_at), "step": intrinsic(_step)}


def main() -> None:
    # `link` optimises each kernel whole, so optimising its pieces first is wasted time.
    numba.config.OPT = type(numba.config.OPT)(0)
    with contextlib.suppress(EOFError), Connection(int(sys.argv[1])) as parent:
        while True:
            request = parent.recv()
            parent.send_bytes(lower(request) if isinstance(request, Piece) else link(*request))


if __name__ == "__main__":
    main()
