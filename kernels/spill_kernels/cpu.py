"""What the kernels are compiled for, and which varint path suits the processor."""

import functools
import os
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llvmlite import binding as llvm

VarintPath = Literal["pdep", "portable"]

# These report BMI2, but run pdep and pext as microcode, some twenty times slower than shifts.
_MICROCODED_PDEP = ("bdver", "znver1", "znver2", "c86")


@dataclass(frozen=True)
class Cpu:
    name: str
    features: str

    @property
    def has_pdep(self) -> bool:
        return "+bmi2" in self.features.split(",")

    def can_run(self, other: "Cpu") -> bool:
        return set(filter(None, other.features.split(","))) <= set(self.features.split(","))

    @property
    def has_fast_pdep(self) -> bool:
        return self.has_pdep and not self.name.startswith(_MICROCODED_PDEP)

    def target_machine(self) -> llvm.TargetMachine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(self.name, self.features, opt=3, jit=True)


class Target(NamedTuple):
    cpu: Cpu
    uses_pdep: bool


_V2 = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
_V3 = f"{_V2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
_V4 = f"{_V3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
# The levels of the x86-64 psABI, best first, and what any processor of an architecture runs.
PORTABLE_CPUS = {
    name: Cpu(name, features)
    for name, features in [
        ("x86-64-v4", _V4),
        ("x86-64-v3", _V3),
        ("x86-64-v2", _V2),
        ("generic", ""),
    ]
}


def runnable_targets(path: VarintPath) -> list[Target]:
    """Best first."""
    cpus = [target_cpu(), *filter(target_cpu().can_run, PORTABLE_CPUS.values())]
    return [Target(cpu, path == "pdep" and cpu.has_pdep) for cpu in cpus]


@functools.cache
def target_cpu() -> Cpu:
    """This processor, unless numba's own variables name another."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return Cpu(name, os.environ.get("NUMBA_CPU_FEATURES", ""))
    return Cpu(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def default_varint_path() -> VarintPath:
    """The path that SPILL_VARINT asks for, or else the faster one on this model of processor."""
    match os.environ.get("SPILL_VARINT") or "auto":
        case "auto":
            return "pdep" if target_cpu().has_fast_pdep else "portable"
        case "pdep":
            return "pdep"
        case "portable":
            return "portable"
        case other:
            raise ValueError(f"SPILL_VARINT must be auto, pdep or portable, not {other!r}")


def emits_pdep() -> bool:
    """Whether code generated now may use pdep. LLVM aborts on a target that lacks it."""
    return default_varint_path() == "pdep" and target_cpu().has_pdep
