"""Errors of plans, inputs and outputs. The libraries under `spill` define the rest."""

import operator
from collections.abc import Collection

from spill_memory.errors import SpillFileError
from spill_rowformat.errors import CorruptDataError


class PlanError(ValueError):
    """A plan names a column that is not there, or asks for something contradictory."""


class ExpressionError(ValueError):
    """An expression fails on some row, as in dividing by zero."""


class InputError(OSError):
    """An input cannot be read, or does not fit with the others."""


class InputNotFoundError(InputError, FileNotFoundError):
    """An input does not exist."""


class DamagedFileError(CorruptDataError):
    """Damage whose message already names the file."""


class OutputError(OSError):
    """The output cannot be written."""


class OutputExistsError(OutputError, FileExistsError):
    """The output is already there, and overwriting was not asked for."""


class ClusterError(OSError):
    """A cluster has no workers, or keeps losing them."""


class AggregateError(ValueError):
    """A group's values cannot be aggregated, such as vectors of different lengths."""


class SumOverflowError(OverflowError):
    """A sum does not fit in its type."""


class DamagedSpillFileError(CorruptDataError, SpillFileError):
    """Never the fault of an input, even one that was being read at the time."""

    def __init__(self, message: str = "a spill file is damaged") -> None:
        super().__init__(message)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise PlanError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_count(name: str, count: int | None) -> None:
    if count is not None and operator.index(count) < 1:
        raise PlanError(f"{name} must be at least 1, not {count}")
