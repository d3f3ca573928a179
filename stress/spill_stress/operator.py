"""An operator of your own, for `spill-stress run --operator FILE.py:NAME`."""

import dataclasses
import importlib
import runpy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    import spill


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operator:
    run: Callable[
        ["pa.RecordBatchReader", "spill.MemoryManager"], Iterable["pa.RecordBatch | pa.Table"]
    ]
    """Yields its output. However it ends, even if it is closed early, it must free everything."""
    expected: Callable[["pa.Table"], "pa.Table"]
    """The same rows in the same order, worked out in memory."""
    make_input: "Callable[[np.random.Generator, int], pa.Table] | None" = None
    """A table of about this many bytes. By default, one with `id`, `k0`, `k1`, `n` and payload."""


def load_operator(reference: str) -> Operator:
    """From `path/to/file.py:name` or `package.module:name`."""
    place, _, name = reference.rpartition(":")
    if not place:
        raise ValueError(f"name an operator as FILE.py:NAME or MODULE:NAME, not {reference!r}")
    names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    if not isinstance(operator := names.get(name), Operator):
        raise TypeError(f"{place} has no spill_stress.Operator named {name!r}")
    return operator
