"""The memory of the output's ordered dictionaries, of which every piece has all the entries."""

from spill.formats.writing import Encoder
from spill.runtime.job import Job
from spill_memory import format_size

# One is kept as lazy rows, and then also as an array with an index.
_LAZY_GROWTH, _RESTORED_COPIES = 1.2, 1.25
# A reader that has its own copy, or is learning its order, may be waiting meanwhile.
_READERS_COPIES = 2


class OrderedDictionaries:
    """They are learnt as the input is read, so every figure is that of the moment."""

    def __init__(self, job: Job, output: Encoder, stored_bytes: int) -> None:
        """`stored_bytes` is their size in the inputs, as far as that is known beforehand."""
        self._job, self._converters = job, output.schema.ordered_dictionaries
        self._copies = output.dictionary_copies
        self._joined_copies = output.joined_dictionary_copies * bool(output.group_rows)
        self._expected_bytes = nbytes = int(_LAZY_GROWTH * stored_bytes)
        self._memory = job.reserve("an ordered dictionary", int((1 + _RESTORED_COPIES) * nbytes))
        self._expected_task_bytes = (self._copies + _READERS_COPIES) * nbytes
        job.expect_task(self._copies * nbytes, self.purpose, _READERS_COPIES * nbytes)
        job.advisor.foresee(self._unexpected_bytes)

    @property
    def purpose(self) -> str:
        return f"an ordered dictionary of {format_size(max(self._nbytes, self._expected_bytes))}"

    def reserve(self) -> None:
        """On the driver: what has been learnt by now."""
        if self._unreserved_bytes:
            self._job.grow(self._memory, self._kept_bytes - self._memory.held_bytes, self.purpose)

    def task_bytes(self) -> int:
        """What encoding a piece takes for them."""
        self.reserve()
        return self._copies * self._nbytes

    def wanted_bytes(self) -> int:
        """What `task_bytes` would ask for."""
        return self._unreserved_bytes + self._copies * max(self._nbytes, self._expected_bytes)

    @property
    def _unreserved_bytes(self) -> int:
        return max(self._kept_bytes - max(self._memory.held_bytes, self._memory.minimum_bytes), 0)

    @property
    def _nbytes(self) -> int:
        return sum(each.order.get_total_buffer_size() for each in self._converters)

    @property
    def _kept_bytes(self) -> int:
        remembered_bytes = sum(each.remembered_bytes for each in self._converters)
        return remembered_bytes + int(_RESTORED_COPIES * self._nbytes)

    def _unexpected_bytes(self) -> int:
        granted_bytes = max(self._expected_task_bytes, self._job.policy.least_task_bytes // 2)
        in_tasks = self._copies * self._nbytes - granted_bytes
        joined_bytes = self._joined_copies * max(self._nbytes, self._expected_bytes)
        kept_bytes = max(self._kept_bytes - self._memory.minimum_bytes, 0)
        return kept_bytes + max(in_tasks, 0) + self._job.policy.counted_group_bytes(joined_bytes)
