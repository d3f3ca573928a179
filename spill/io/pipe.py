"""An open file, such as standard output, as an output. It cannot appear whole or not at all."""

import re
from collections.abc import Sequence
from typing import IO

from spill_memory import filesystem

# In UTF-8, all but the tab and the line feed.
_CONTROL = re.compile(rb"[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]")


class PipeFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size = file, 0

    def append(self, buffers: Sequence[object]) -> None:
        for view in filesystem.as_bytes(buffers):
            self.size += len(view)
            if self._file.isatty():  # Values must not drive the terminal.
                view = memoryview(_CONTROL.sub(lambda found: b"\\u%04x" % found[0][-1], view))
            while view:  # An unbuffered file may take only some.
                view = view[self._file.write(view) :]

    def publish(self, overwrite: bool) -> None:
        self._file.flush()

    def abandon(self) -> None:
        """What has been written cannot be taken back."""
