"""Machine code on disk, named by a fingerprint of everything that went into it."""

import contextlib
import enum
import fcntl
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType

import llvmlite
import xxhash

from spill_kernels.cpu import VarintPath, target_cpu
from spill_kernels.declare import Compiled, referenced_globals

_CHECKSUM_BYTES = 16


def fingerprint(function: FunctionType, path: VarintPath) -> str:
    """Changes with the function, with all that it calls in any file, and with the target."""
    facts = _toolchain(), path, _describe_function(function)
    return f"{function.__name__}-{xxhash.xxh3_128_hexdigest(repr(facts).encode())}"


@functools.cache
def _toolchain() -> str:
    compiler = Path(__file__).with_name("compiler.py").read_bytes()
    return repr((sys.version, llvmlite.__version__, target_cpu(), xxhash.xxh3_64_digest(compiler)))


@functools.cache
def _describe_function(function: FunctionType) -> bytes:
    code = function.__code__
    constants = [getattr(constant, "co_code", constant) for constant in code.co_consts]
    used = [value for name, value in referenced_globals(function) if name != function.__name__]
    described = [_describe(value) for value in (*function.__annotations__.values(), *used)]
    return xxhash.xxh3_128_digest(
        repr((code.co_code, constants, code.co_names, described)).encode()
    )


def _describe(value: object) -> object:
    if isinstance(value, Compiled):
        return type(value).__name__, _describe_function(value.function)
    if isinstance(value, FunctionType):
        return _describe_function(value)
    if isinstance(value, enum.EnumType):
        return repr(value.__members__)
    if hasattr(value, "_fields_"):
        return repr(value._fields_)
    # Other objects print their address or path, which differ from run to run.
    is_stable = isinstance(value, int | float | str | tuple) or hasattr(value, "__origin__")
    return repr(value) if is_stable else getattr(value, "__name__", type(value).__name__)


def read(name: str) -> bytes | None:
    """The stored code, or None if it is missing or damaged."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            stored = (folder / name).read_bytes()
            checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if checksum == xxhash.xxh3_128_digest(code):
                return code
    return None


def write(name: str, code: bytes) -> None:
    """Store code in the first folder that takes it. With none, the next run compiles again."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            (folder / name).write_bytes(xxhash.xxh3_128_digest(code) + code)
            return


@contextlib.contextmanager
def compile_lock() -> Iterator[None]:
    """Let one of several cold starts compile while the others wait for its result."""
    with contextlib.ExitStack() as held:
        for folder in _folders():
            with contextlib.suppress(OSError):
                lock = held.enter_context(open(folder / "lock", "ab"))
                fcntl.flock(lock, fcntl.LOCK_EX)
                # A forked child shares the descriptor, so closing alone might not unlock.
                held.callback(fcntl.flock, lock, fcntl.LOCK_UN)
                break
        yield


def _folders() -> Iterator[Path]:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    preferred = Path(os.environ.get("SPILL_CACHE_DIR") or Path(home, "spill")).absolute()
    with contextlib.suppress(OSError):
        preferred.mkdir(mode=0o700, parents=True, exist_ok=True)
    if preferred.is_dir():
        yield preferred
        if os.access(preferred, os.W_OK):
            return
    try:
        shared = Path(tempfile.gettempdir(), f"spill-kernels-{os.getuid()}")
        shared.mkdir(mode=0o700, exist_ok=True)
        status = shared.lstat()
    except OSError:
        return
    # We run what we find there, so nobody else may be able to write to it.
    if status.st_uid == os.getuid() and not status.st_mode & 0o022:
        yield shared
