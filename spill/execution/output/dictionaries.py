"""The memory of the output's ordered dictionaries, of which every piece has all the entries."""

from spill.formats.writing import Encoder
from spill.runtime.job import Job

_PURPOSE = "an ordered dictionary"
# One is kept as lazy rows, and then also as an array with an index.
_LAZY_GROWTH, _RESTORED_COPIES = 1.2, 1.25
# A reader that has its own copy, or is learning its order, may be waiting meanwhile.
_READERS_COPIES = 2


class OrderedDictionaries:
    def __init__(self, job: Job, output: Encoder, stored_bytes: int) -> None:
        """`stored_bytes` is their size in the inputs, as far as that is known beforehand."""
        self._job, self._converters = job, output.schema.ordered_dictionaries
        self._copies = output.dictionary_copies
        self._expected_bytes = nbytes = int(_LAZY_GROWTH * stored_bytes)
        self._memory = job.reserve(_PURPOSE, int((1 + _RESTORED_COPIES) * nbytes))
        job.expect_task((self._copies + _READERS_COPIES) * nbytes, _PURPOSE)
        job.policy.dictionary_bytes = self._copies * nbytes

    def task_bytes(self) -> int:
        """What encoding a piece takes for them. It also counts what has been learnt by now."""
        nbytes = sum(each.order.get_total_buffer_size() for each in self._converters)
        kept_bytes = sum(each.remembered_bytes for each in self._converters)
        kept_bytes += int(_RESTORED_COPIES * nbytes)
        if kept_bytes > max(self._memory.held_bytes, self._memory.minimum_bytes):
            # With what the tasks will need, so that a refusal's advice covers that too.
            more_bytes = (self._copies + _READERS_COPIES) * max(nbytes - self._expected_bytes, 0)
            self._job.grow(
                self._memory, kept_bytes - self._memory.held_bytes + more_bytes, _PURPOSE
            )
            self._memory.shrink(more_bytes)
        self._job.policy.dictionary_bytes = task_bytes = self._copies * int(nbytes)
        return task_bytes
