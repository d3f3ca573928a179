"""Memory for the lines of a text file that are longer than a chunk, while it is being cut."""

import pyarrow.compute as pc

from spill.formats.text.records import MAX_RECORD_BYTES, Records
from spill.formats.text.streams import Readable
from spill.runtime.job import Job
from spill_memory import MemoryLimitError

# While a value is parsed it is held as text, as a place in that, and as itself.
PARSED_COPIES = 5
_SKIPPED_BYTES = 64_000


class LongLines:
    def __init__(self, job: Job, text: Readable, name: str) -> None:
        self._job, self._text, self._purpose = job, text, f"a long line of {name!r}"
        self._buffer_bytes = 0

    def make_room(self, nbytes: int) -> None:
        """For a line that is this long so far, before as much again is read."""
        self._buffer_bytes = max(self._buffer_bytes, 2 * nbytes)
        try:
            self._job.make_room_for_row(nbytes, self._purpose, PARSED_COPIES * nbytes)
        except MemoryLimitError:  # The advice must cover the whole line.
            self._expect(nbytes + self._skip_line())
            raise

    def hand_on(self, records: Records) -> None:
        """Only the buffer is kept, so that whoever parses these can have the rest of the room."""
        if self._buffer_bytes:
            self._expect(pc.max(pc.binary_length(records.text)).as_py() or 0)
            self._job.return_room(self._buffer_bytes)

    def _expect(self, line_bytes: int) -> None:
        self._job.expect_row(line_bytes)
        self._job.advisor.foresee_handover(line_bytes, PARSED_COPIES * line_bytes)

    def _skip_line(self) -> int:
        nbytes = 0
        while nbytes < MAX_RECORD_BYTES and (chunk := self._text.read(_SKIPPED_BYTES)):
            nbytes += (line_bytes := len(chunk.splitlines()[0]))
            if line_bytes < len(chunk):
                break
        return nbytes
