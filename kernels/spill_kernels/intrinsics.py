"""Machine operations that numba lacks. Memory access is unaligned and little-endian."""

import ctypes
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir

from spill_kernels.cpu import emits_pdep
from spill_kernels.declare import Address, Record, intrinsic

Builder: TypeAlias = Any
Value: TypeAlias = Any
R = TypeVar("R", bound=Record)

_I1, _I8, _I32, _I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
_LANES = ir.VectorType(_I8, 64)


def _pointer(builder: Builder, address: Value, pointee: Any = _I8) -> Value:
    return builder.inttoptr(address, pointee.as_pointer())


def _load(builder: Builder, address: Value, bits: int) -> Value:
    return builder.zext(builder.load(_pointer(builder, address, ir.IntType(bits)), align=1), _I64)


def _load_lanes(builder: Builder, address: Value) -> Value:
    return builder.load(_pointer(builder, address, _LANES), align=1)


def _store(builder: Builder, address: Value, value: Value, bits: int) -> None:
    narrow = ir.IntType(bits)
    builder.store(builder.trunc(value, narrow), _pointer(builder, address, narrow), align=1)


def _call(builder: Builder, name: str, result: Any, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, args)


@intrinsic
def load8(builder: Builder, address: Value) -> Value:
    return _load(builder, address, 8)


@intrinsic
def load16(builder: Builder, address: Value) -> Value:
    return _load(builder, address, 16)


@intrinsic
def load32(builder: Builder, address: Value) -> Value:
    return _load(builder, address, 32)


@intrinsic
def load64(builder: Builder, address: Value) -> Value:
    return _load(builder, address, 64)


@intrinsic
def store8(builder: Builder, address: Value, value: Value) -> None:
    _store(builder, address, value, 8)


@intrinsic
def store16(builder: Builder, address: Value, value: Value) -> None:
    _store(builder, address, value, 16)


@intrinsic
def store32(builder: Builder, address: Value, value: Value) -> None:
    _store(builder, address, value, 32)


@intrinsic
def store64(builder: Builder, address: Value, value: Value) -> None:
    _store(builder, address, value, 64)


@intrinsic
def copy_bytes(builder: Builder, target: Value, source: Value, size: Value) -> None:
    pointers = _pointer(builder, target), _pointer(builder, source)
    _call(builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, size, _I1(0))


@intrinsic
def fill_bytes(builder: Builder, target: Value, byte: Value, size: Value) -> None:
    arguments = _pointer(builder, target), builder.trunc(byte, _I8), size, _I1(0)
    _call(builder, "llvm.memset.p0.i64", ir.VoidType(), *arguments)


@intrinsic
def compare_bytes(builder: Builder, left: Value, right: Value, size: Value) -> Value:
    pointers = _pointer(builder, left), _pointer(builder, right)
    return builder.sext(_call(builder, "memcmp", _I32, *pointers, size), _I64)


@intrinsic
def read_file(builder: Builder, descriptor: Value, target: Value, size: Value, at: Value) -> Value:
    arguments = builder.trunc(descriptor, _I32), _pointer(builder, target), size, at
    return _call(builder, "pread", _I64, *arguments)


@intrinsic
def call_with(builder: Builder, function: Value, address: Value) -> None:
    """A C function that takes one pointer, and returns nothing."""
    signature = ir.FunctionType(ir.VoidType(), [_I64])
    builder.call(_pointer(builder, function, signature), [address])


@intrinsic
def equal_bytes(builder: Builder, left: Value, right: Value) -> Value:
    """Compare 64 bytes at once: a bit for each pair that is equal."""
    equal = builder.icmp_unsigned("==", _load_lanes(builder, left), _load_lanes(builder, right))
    return builder.bitcast(equal, _I64)


@intrinsic
def bytes_below(builder: Builder, address: Value, bound: Value) -> Value:
    """Test 64 bytes at once: a bit for each that is less than `bound`."""
    first = builder.insert_element(_LANES(None), builder.trunc(bound, _I8), _I32(0))
    bounds = builder.shuffle_vector(first, first, ir.VectorType(_I32, 64)(None))
    return builder.bitcast(builder.icmp_unsigned("<", _load_lanes(builder, address), bounds), _I64)


@intrinsic
def prefetch(builder: Builder, address: Value) -> None:
    read, every_cache_level, data = _I32(0), _I32(3), _I32(1)
    arguments = _pointer(builder, address), read, every_cache_level, data
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)


@intrinsic
def shift_right(builder: Builder, value: Value, bits: Value) -> Value:
    """Shift in zeros, where `>>` repeats the sign."""
    return builder.lshr(value, bits)


@intrinsic
def wrapping_add(builder: Builder, left: Value, right: Value) -> Value:
    """numba promises LLVM that `+` never overflows; this makes no such promise."""
    return builder.add(left, right)


@intrinsic
def folded_product(builder: Builder, left: Value, right: Value) -> Value:
    """The two halves of the unsigned 128-bit product, xored."""
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(left, wide), builder.zext(right, wide))
    return builder.trunc(builder.xor(product, builder.lshr(product, wide(64))), _I64)


@intrinsic
def accumulate_stripe(builder: Builder, lanes: Value, data: Value, key: Value) -> None:
    """XXH3's inner step, on eight words at once."""
    words = ir.VectorType(_I64, 8)
    pointers = [_pointer(builder, address, words) for address in (lanes, data, key)]
    total, value, secret = (builder.load(pointer, align=1) for pointer in pointers)
    keyed = builder.xor(value, secret)
    halves = builder.and_(keyed, words([0xFFFFFFFF] * 8)), builder.lshr(keyed, words([32] * 8))
    swapped = builder.shuffle_vector(
        value, value, ir.VectorType(_I32, 8)([i ^ 1 for i in range(8)])
    )
    builder.store(builder.add(total, builder.add(swapped, builder.mul(*halves))), pointers[0], 1)


@intrinsic
def byte_swap(builder: Builder, value: Value) -> Value:
    return builder.bswap(value)


@intrinsic
def leading_zeros(builder: Builder, value: Value) -> Value:
    return builder.ctlz(value, _I1(0))


@intrinsic
def trailing_zeros(builder: Builder, value: Value) -> Value:
    return builder.cttz(value, _I1(0))


@intrinsic
def count_ones(builder: Builder, value: Value) -> Value:
    return builder.ctpop(value)


@intrinsic
def uses_pdep(builder: Builder) -> Value:
    """A constant, so that the path not taken leaves no instruction behind."""
    return _I64(int(emits_pdep()))


@intrinsic
def pdep(builder: Builder, value: Value, mask: Value) -> Value:
    """Only meaningful under `if uses_pdep()`."""
    return _call(builder, "llvm.x86.bmi.pdep.64", _I64, value, mask) if emits_pdep() else value


@intrinsic
def pext(builder: Builder, value: Value, mask: Value) -> Value:
    """Only meaningful under `if uses_pdep()`."""
    return _call(builder, "llvm.x86.bmi.pext.64", _I64, value, mask) if emits_pdep() else value


def record_at(like: R, address: Address) -> R:
    """The record at an address, of the same type as `like`."""
    return type(like).from_address(address)


def step(record: R, count: int) -> R:
    """The record `count` places further on in its table."""
    return record_at(record, ctypes.addressof(record) + count * ctypes.sizeof(record))
