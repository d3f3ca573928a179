"""What a job reports while it runs, and when it has ended."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Progress:
    phase: str
    """"read" or "write". They overlap where a plan streams."""
    rows: int
    total_rows: int | None
    """None where it cannot be known in advance."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    rows: int
    """Rows written."""
    input_rows: int
    input_bytes: int
    """What was read of the input files."""
    seconds: float
    memory_limit_bytes: int
    peak_memory_bytes: int
    """Resident memory, counted as the limit is: all of the CLI's, or what a job added."""
    spilled_bytes: int
    output_bytes: int
    files: tuple[str, ...]
    runs: int
    """Sorted runs and partitions written to disk."""
    intermediate_merges: int
    """Merges of runs into longer runs, needed when there are too many to read at once."""
    values_encoded: int
    """Rows times columns that went into lazy rows."""
    values_decoded: int
