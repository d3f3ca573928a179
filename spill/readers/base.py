"""What every format offers to a scan."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from spill.errors import InputError, InputNotFoundError
from spill.runtime.parallel import Part
from spill_memory import DiskSpaceError, MemoryLimitError, SpillFileError


@dataclass
class Read(Part[pa.RecordBatch]):
    """Some consecutive rows, which any thread can read."""

    rows: int
    decoded_bytes: int
    """An estimate."""
    purpose: str
    """What its memory is for, in case there is not enough."""


class DataFile:
    """An input file, whose metadata has been read. It holds a descriptor only while it reads."""

    path: Path
    schema: pa.Schema
    row_count: int

    def reads(self, columns: Sequence[int], batch_bytes: int) -> Iterator[Read]:
        """All the rows of some columns, given in ascending order."""
        raise NotImplementedError


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Gives errors the name of the file."""
    try:
        yield
    except (InputError, MemoryLimitError, DiskSpaceError, SpillFileError, InterruptedError):
        raise
    except FileNotFoundError:
        raise InputNotFoundError(f"the input {str(path)!r} does not exist") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error).strip()
        raise InputError(f"cannot read {str(path)!r}: {reason}") from error
