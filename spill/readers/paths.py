"""From the paths, folders and patterns that a user gives, to the files to read."""

import glob
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from spill.errors import InputError, InputNotFoundError
from spill.readers.files import InputFile, reading
from spill.readers.partitions import partition_of

logger = logging.getLogger("spill")

# What writers and people leave beside data. A partition's key may begin with an underscore.
_NOT_DATA = re.compile(r"\..*|_[^=]*|.*\.(crc|md)|(readme|licen[cs]e)(\.\w+)?|.*_\$folder\$", re.I)
_TABLE_FORMATS = {"_delta_log": "a Delta Lake table", ".hoodie": "a Hudi table"}


@dataclass
class Listing:
    files: list[InputFile] = field(default_factory=list)
    partitions: list[dict[str, str | None]] = field(default_factory=list)
    given: list[str] = field(default_factory=list)

    def would_include(self, output: Path, is_folder: bool) -> str | None:
        """The folder or pattern, if any, that would take in this output the next time."""
        for given in self.given:
            root, pattern = _split_pattern(given)
            if not (root.is_dir() and output.is_relative_to(root := root.resolve())):
                continue
            parts = output.relative_to(root).parts
            if not any(map(_NOT_DATA.fullmatch, parts)) and _may_match(pattern, parts, is_folder):
                return given
        return None


def find_files(given: Sequence[str | os.PathLike[str]]) -> Listing:
    """In the order given; the files of a folder or a pattern in natural name order."""
    listing = Listing(given=[os.path.abspath(os.path.expanduser(each)) for each in given])
    roots = (_split_pattern(each)[0] for each in listing.given)
    # Only folders below all that was named can tell its files apart.
    root = Path(os.path.commonpath([each if each.is_dir() else each.parent for each in roots]))
    for each, shown in zip(listing.given, given, strict=True):
        for file in _expand(each, os.fspath(shown)):
            listing.files.append(file)
            listing.partitions.append(partition_of(file.path.parent.relative_to(root)))
    return listing


def _split_pattern(given: str) -> tuple[Path, tuple[str, ...]]:
    """The path that a pattern starts with, and the rest of it. A name that exists is no pattern."""
    parts = Path(given).parts
    fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    fixed = list(parts) if os.path.lexists(given) else fixed
    return Path(*fixed), parts[len(fixed) :]


def _may_match(pattern: Sequence[str], parts: Sequence[str], is_folder: bool) -> bool:
    if not pattern or not parts:
        return not pattern or is_folder
    if pattern[0] == "**":
        rests = (parts[skipped:] for skipped in range(len(parts) + 1))
        return any(_may_match(pattern[1:], rest, is_folder) for rest in rests)
    return Path(parts[0]).match(pattern[0]) and _may_match(pattern[1:], parts[1:], is_folder)


def _expand(given: str, shown: str) -> list[InputFile]:
    root, pattern = _split_pattern(given)
    if not pattern and root.exists() and not root.is_dir():
        if not root.is_file():
            raise InputError(f"{shown!r} is not a regular file: in Python, scan it as a stream")
        return [InputFile.at(root)]
    matches = glob.glob(given, recursive=True) if pattern else [given] * root.exists()
    if not matches:
        raise InputNotFoundError(f"the input {shown!r} does not exist")
    # A pattern that asks for hidden names gets them.
    is_plain = not any(part.startswith((".", "_")) for part in pattern)
    visible = (
        path
        for path in sorted(map(Path, matches), key=_natural_order)
        if not (is_plain and any(map(_NOT_DATA.fullmatch, path.relative_to(root).parts)))
    )
    paths = dict.fromkeys(file for path in visible for file in _files_under(path, ()))
    files = list(map(InputFile.at, paths))
    if empty := [file for file in files if not file.size]:
        logger.info("skipping %d empty file(s), such as %r", len(empty), str(empty[0]))
    if len(empty) == len(files):
        raise InputNotFoundError(f"there are no data files in {shown!r}")
    return [file for file in files if file.size]


def _files_under(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    if (real := path.resolve()) in above:
        raise InputError(f"the link {str(path)!r} leads to a folder that holds it")
    with reading(path):
        names = os.listdir(path)
    _check_is_plain_folder(path, names)
    if "state.json" in names and (saved := _saved_files(path)) is not None:
        yield from saved
        return
    entries = (path / name for name in names if not _NOT_DATA.fullmatch(name))
    for entry in sorted(entries, key=_natural_order):
        yield from _files_under(entry, (*above, real))


def _check_is_plain_folder(folder: Path, names: list[str]) -> None:
    """Refuse those whose files, taken together, would be wrong rows."""
    for marker in _TABLE_FORMATS.keys() & names:
        raise InputError(
            f"{str(folder)!r} is {_TABLE_FORMATS[marker]}, which may hold deleted rows: "
            "scan a stream from its own reader"
        )
    if "dataset_dict.json" in names:
        splits = sorted(name for name in names if (folder / name / "state.json").exists())
        if len(splits) > 1:
            raise InputError(
                f"{str(folder)!r} has the splits {', '.join(splits)}: "
                f"name the ones to read, such as {str(folder / splits[0])!r}"
            )
        names.remove("dataset_dict.json")


def _saved_files(folder: Path) -> list[Path] | None:
    """Those of a Hugging Face `save_to_disk`, which may leave caches of other rows beside them."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _natural_order(path: Path) -> tuple[list[list[str | int]], Path]:
    """part-2 comes before part-10."""
    pieces = (enumerate(re.split(r"([0-9]+)", part)) for part in path.parts)
    return [[int(text) if index % 2 else text for index, text in each] for each in pieces], path
