"""`spill compile`: every kernel, for both varint paths, ahead of the first job."""

import os
import platform

import click

import spill.api  # noqa: F401 (it declares the kernels)
from spill.text import printable
from spill_kernels import cache
from spill_kernels.cpu import PORTABLE_CPUS, Target, target_cpu
from spill_kernels.loader import store_kernels


def fill_cache(name: str) -> str:
    if name.startswith("x86") and platform.machine() != "x86_64":
        raise click.UsageError(f"this machine is {platform.machine()}, so use native or generic")
    if not os.access(folder := cache.folder(), os.W_OK) or not folder.is_dir():
        raise OSError(f"cannot write to {str(folder)!r}: name another folder in SPILL_CACHE_DIR")
    cpu = PORTABLE_CPUS.get(name) or target_cpu()
    count = store_kernels([Target(cpu, uses_pdep) for uses_pdep in {cpu.has_pdep, False}])
    return printable(f"{count} kernels for {cpu.name} are in {folder}")
