"""Machine code on disk, named by a fingerprint of everything that went into it."""

import contextlib
import enum
import fcntl
import functools
import logging
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType

import llvmlite
import xxhash

from spill_kernels.cpu import Target, emits_pdep
from spill_kernels.declare import Compiled, referenced_globals

logger = logging.getLogger("spill.kernels")

_CHECKSUM_BYTES = 16
_COMPILER_FILES = "compiler.py", "cpu.py", "declare.py", "pieces.py"


def fingerprint(function: FunctionType, target: Target) -> str:
    """Changes with the function, with all that it calls in any file, and with the target."""
    facts = _toolchain(), target.cpu, _describe_function(function, target.uses_pdep)
    return f"{function.__name__}-{xxhash.xxh3_128_hexdigest(repr(facts).encode())}"


@functools.cache
def _toolchain() -> str:
    sources = b"".join(Path(__file__).with_name(name).read_bytes() for name in _COMPILER_FILES)
    versions = sys.version_info[:2], llvmlite.__version__, xxhash.xxh3_64_digest(sources)
    return repr((sys.platform, platform.machine(), versions))


@functools.cache
def _describe_function(function: FunctionType, uses_pdep: bool) -> bytes:
    code = function.__code__
    constants = [getattr(constant, "co_code", constant) for constant in code.co_consts]
    used = [value for name, value in referenced_globals(function) if name != function.__name__]
    described = [_describe(each, uses_pdep) for each in (*function.__annotations__.values(), *used)]
    return xxhash.xxh3_128_digest(
        repr((code.co_code, constants, code.co_names, described)).encode()
    )


def _describe(value: object, uses_pdep: bool) -> object:
    if value is emits_pdep:
        return uses_pdep
    if isinstance(value, Compiled):
        return type(value).__name__, _describe_function(value.function, uses_pdep)
    if isinstance(value, FunctionType):
        return _describe_function(value, uses_pdep)
    if isinstance(value, enum.EnumType):
        return repr(value.__members__)
    if hasattr(value, "_fields_"):
        return repr(value._fields_)
    # Other objects print their address or path, which differ from run to run.
    is_stable = isinstance(value, int | float | str | tuple) or hasattr(value, "__origin__")
    return repr(value) if is_stable else getattr(value, "__name__", type(value).__name__)


def read(name: str) -> bytes | None:
    """The stored code, or None if it is missing or damaged."""
    for each in _folders():
        with contextlib.suppress(OSError):
            stored = (each / name).read_bytes()
            checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if checksum == xxhash.xxh3_128_digest(code):
                return code
    return None


def write(name: str, code: bytes) -> None:
    """If it cannot be stored, the next run compiles it again."""
    for each in _folders():
        with contextlib.suppress(OSError):
            (each / name).write_bytes(xxhash.xxh3_128_digest(code) + code)
            return


@contextlib.contextmanager
def compile_lock() -> Iterator[None]:
    """Let one of several cold starts compile while the others wait for its result."""
    with contextlib.ExitStack() as held:
        for each in _folders():
            with contextlib.suppress(OSError):
                lock = held.enter_context(open(each / "lock", "ab"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    logger.warning("Waiting for another process, which compiles the kernels.")
                    fcntl.flock(lock, fcntl.LOCK_EX)
                # A forked child shares the descriptor, so closing alone might not unlock.
                held.callback(fcntl.flock, lock, fcntl.LOCK_UN)
                break
        yield


def folder() -> Path:
    """The one that is tried first. It is made if it can be."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    preferred = Path(os.environ.get("SPILL_CACHE_DIR") or Path(home, "spill")).absolute()
    with contextlib.suppress(OSError):  # Others may read it: an image is built by another user.
        preferred.mkdir(mode=0o755, parents=True, exist_ok=True)
    return preferred


def _folders() -> Iterator[Path]:
    preferred = folder()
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
