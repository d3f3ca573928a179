"""From the paths that a user gives to the files to read, each recognised by its content."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from spill.errors import InputError, InputNotFoundError
from spill.parquet.footer import MAGIC as PARQUET_MAGIC
from spill.readers.base import DataFile, reading
from spill.readers.ipc import IpcFile
from spill.readers.ipc_layout import CONTINUATION, FILE_MAGIC
from spill.readers.parquet import ParquetFile


def open_file(path: Path) -> DataFile:
    with reading(path), open(path, "rb") as file:
        start = file.read(8)
    if start.startswith(PARQUET_MAGIC):
        return ParquetFile(path)
    if start.startswith((FILE_MAGIC, CONTINUATION)):
        return IpcFile(path, is_stream=start.startswith(CONTINUATION))
    raise InputError(f"{str(path)!r} is not a Parquet or Arrow file")


def find_files(given: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """In the order given; the files of a folder or a pattern in natural name order."""
    return [path.absolute() for each in given for path in _expand(os.path.expanduser(each))]


def _expand(given: str) -> list[Path]:
    if os.path.lexists(given):
        matches = [given]
    elif not (matches := glob.glob(given, recursive=True)):
        raise InputNotFoundError(f"the input {given!r} does not exist")
    files = {file for match in matches for file in _files_under(Path(match))}
    if not files:
        raise InputNotFoundError(f"there are no files in {given!r}")
    return sorted(files, key=_natural_order)


def _files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    with reading(path):
        for entry in path.iterdir():
            if not entry.name.startswith((".", "_")):
                yield from _files_under(entry)


def _natural_order(path: Path) -> tuple[list[list[str | int]], Path]:
    """part-2 comes before part-10."""
    pieces = (enumerate(re.split(r"([0-9]+)", part)) for part in path.parts)
    return [[int(text) if index % 2 else text for index, text in each] for each in pieces], path
