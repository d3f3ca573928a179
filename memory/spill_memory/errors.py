"""What can go wrong with memory and disk."""


class MemoryLimitError(MemoryError):
    """A request does not fit in the budget, even after spilling all that can be spilled."""

    def __init__(self, message: str, *, missing_bytes: int = 0) -> None:
        super().__init__(message)
        self.missing_bytes = missing_bytes


class DiskSpaceError(OSError):
    """A disk, or the quota for spill files, is full."""


class SpillFileError(OSError):
    """A spill file cannot be made, written or read."""
