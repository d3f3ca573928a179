"""All that the rest of spill knows of a file format."""

from collections.abc import Callable
from dataclasses import dataclass

from spill.formats.reading import DataFile
from spill.formats.writing import Encoder
from spill.io.files import InputFile


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    """As `format=` gives it."""
    extensions: tuple[str, ...]
    """Those that ask for it in an output's name. The files of a folder get the first."""
    encoder: type[Encoder]


@dataclass(frozen=True, kw_only=True)
class BinaryFormat(Format):
    magic: bytes
    """What its files start with."""
    open: Callable[[InputFile], DataFile]
