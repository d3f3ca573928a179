"""An open binary file, such as standard input, as a source."""

import contextlib
import io
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

from spill.errors import InputError
from spill.formats.registry import format_of
from spill.formats.text.options import TextOptions
from spill.formats.text.sniffing import SNIFFED_BYTES
from spill.formats.text.streams import Pipe
from spill.io.files import InputFile, reading
from spill.sources.dataset import Dataset
from spill.sources.paths import Listing, find_files
from spill.sources.request import Source
from spill.sources.texts import TextSource


def open_pipe(file: Any, text: TextOptions) -> Source:
    """Text is read as it comes. What must be read out of order, or twice, is saved first."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("scan takes a file that was opened as binary, such as sys.stdin.buffer")
    given = getattr(file, "name", None)
    pipe = Pipe(file, name := given if isinstance(given, str) else "<stream>")
    with reading(name):
        start = io.BufferedReader(pipe.open(is_sample=True), SNIFFED_BYTES).read(SNIFFED_BYTES)
    if not start and not text.schema:
        raise InputError(f"{name!r} is empty")
    is_text = bool(text.given) or format_of(start) is None
    if is_text and not text.infer_all:
        return TextSource(pipe, text, union_by_name=False)
    with reading(name):
        listing = find_files([(saved := _saved(pipe)).name])
    weakref.finalize(listing.files[0], saved.close)
    source = TextSource(listing, text, union_by_name=False) if is_text else Dataset(listing)
    source.description = repr(name)
    return source


def file_behind(file: Any) -> Listing | None:
    """As a shell's `<` has one."""
    with contextlib.suppress(AttributeError, OSError, InputError):
        return Listing([InputFile.at(Path(f"/proc/self/fd/{file.fileno()}").resolve())])
    return None


def _saved(pipe: Pipe) -> IO[bytes]:
    saved = tempfile.NamedTemporaryFile(prefix="spill-pipe-")  # noqa: SIM115
    shutil.copyfileobj(pipe.open(is_sample=False), saved)
    saved.flush()
    return saved
