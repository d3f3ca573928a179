"""The memory of a pipeline: what it needs, and more for speed while the job can spare it."""

from collections.abc import Callable
from typing import Any

from spill.runtime.parallel import Pipeline
from spill_memory import Reservation


class Allowance:
    def __init__(
        self,
        reservation: Reservation,
        pipeline: Pipeline[Any],
        move: Callable[[Reservation, int], int],
    ) -> None:
        """`move` takes the reservation's minimum towards a size."""
        self._reservation, self._pipeline, self._move = reservation, pipeline, move
        self._needed_bytes: int | None = None
        self._outside_bytes = 0

    def obtain(self, needed_bytes: int, wanted_bytes: int, cap_bytes: float) -> int:
        """What may be used from now on. `needed_bytes` must have been required already."""
        self._needed_bytes = needed_bytes
        cap_bytes = max(int(cap_bytes), needed_bytes)
        if self._reservation.minimum_bytes > cap_bytes:
            self._lower_to(cap_bytes)
        elif wanted_bytes > self._reservation.minimum_bytes:
            self._move(self._reservation, min(wanted_bytes, cap_bytes))
        return min(self._reservation.minimum_bytes, cap_bytes)

    def divide(self, memory_bytes: int, outside_bytes: int) -> None:
        """Give the pipeline this memory, less what its owner holds outside it."""
        self._outside_bytes = outside_bytes
        self._pipeline.memory_bytes = memory_bytes - outside_bytes

    def give_back(self) -> None:
        """All that is not needed, or as much of it as is not in use yet. Any thread may ask."""
        if self._needed_bytes is not None:
            spare_bytes = self._needed_bytes - self._outside_bytes
            self._pipeline.memory_bytes = min(self._pipeline.memory_bytes, spare_bytes)
            self._lower_to(self._needed_bytes)

    def _lower_to(self, nbytes: int) -> None:
        nbytes = max(nbytes, self._pipeline.used_bytes + self._outside_bytes)
        if nbytes < self._reservation.minimum_bytes:
            self._move(self._reservation, nbytes)
