"""From the paths, folders and patterns that a user gives, to the files to read."""

import fnmatch
import glob
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from spill.errors import InputError, InputNotFoundError
from spill.locations import Entry, Volume, locate
from spill.readers.files import InputFile, reading
from spill.readers.partitions import partition_of

logger = logging.getLogger("spill")

# What writers and people leave beside data. A partition's key may begin with an underscore.
_NOT_DATA = re.compile(r"\..*|_[^=]*|.*\.(crc|md)|(readme|licen[cs]e)(\.\w+)?|.*_\$folder\$", re.I)
_TABLE_FORMATS = {"_delta_log": "a Delta Lake table", ".hoodie": "a Hudi table"}


class _Given(NamedTuple):
    """A path that exists, and what must follow it. With no pattern, all under it is meant."""

    volume: Volume
    root: Entry
    pattern: tuple[str, ...]

    def __str__(self) -> str:
        return str(self.root.path.joinpath(*self.pattern))


@dataclass
class Listing:
    files: list[InputFile] = field(default_factory=list)
    partitions: list[dict[str, str | None]] = field(default_factory=list)
    given: list[_Given] = field(default_factory=list)

    def would_include(self, volume: Volume, output: Path, is_folder: bool) -> str | None:
        """The folder or pattern, if any, that would take in this output the next time."""
        for given in self.given:
            if given.volume != volume or given.root.kind != "folder":
                continue
            if output.is_relative_to(root := volume.real(given.root.path)):
                parts = output.relative_to(root).parts
                is_data = not any(map(_NOT_DATA.fullmatch, parts))
                if is_data and _may_match(given.pattern, parts, is_folder):
                    return str(given)
        return None


def find_files(paths: Sequence[str | os.PathLike[str]], filesystem: Any = None) -> Listing:
    """In the order given; the files of a folder or a pattern in natural name order."""
    if not paths:
        raise InputError("scan was given no files")
    listing = Listing(given=[_parse(path, filesystem) for path in paths])
    # Only folders below all that was named can tell its files apart.
    roots = (each.root for each in listing.given)
    folders = [(root.path if root.kind == "folder" else root.path.parent).parts for root in roots]
    shared = len(
        list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False)))
    )
    for given in listing.given:
        for file in _expand(given):
            listing.files.append(file)
            listing.partitions.append(partition_of(file.path.parts[shared:-1]))
    return listing


def _parse(given: str | os.PathLike[str], filesystem: Any) -> _Given:
    volume, path = locate(given, filesystem)
    fixed = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    with reading(path):
        root = volume.entry(path) or (volume.entry(fixed) if fixed != path else None)
    if root is None:
        shown = os.fspath(given) if volume.remote is None else str(path)
        raise InputNotFoundError(f"the input {shown!r} does not exist")
    return _Given(volume, root, path.parts[len(root.path.parts) :])


def _may_match(pattern: Sequence[str], parts: Sequence[str], is_folder: bool) -> bool:
    if not pattern or not parts:
        return not pattern or is_folder
    if pattern[0] == "**":
        rests = (parts[skipped:] for skipped in range(len(parts) + 1))
        return any(_may_match(pattern[1:], rest, is_folder) for rest in rests)
    is_match = fnmatch.fnmatchcase(parts[0], pattern[0])
    return is_match and _may_match(pattern[1:], parts[1:], is_folder)


def _expand(given: _Given) -> list[InputFile]:
    found = _walk(given.volume, given.root, {given.pattern}, ())
    files = [InputFile(e.path, e.size, e.modified_ns, given.volume) for e in found]
    if given.root.kind == "file" and files:
        return files
    if empty := [file for file in files if not file.size]:
        logger.info("skipping %d empty file(s), such as %r", len(empty), str(empty[0]))
    if len(empty) == len(files):
        problem = "does not exist" if given.pattern else "has no data files"
        raise InputNotFoundError(f"the input {str(given)!r} {problem}")
    return [file for file in files if file.size]


def _walk(
    volume: Volume, entry: Entry, patterns: set[tuple[str, ...]], above: tuple[Path, ...]
) -> Iterator[Entry]:
    """The files at or under an entry that match any of these remainders of a pattern."""
    patterns = patterns | {each[1:] for each in patterns if each[:1] == ("**",)}
    is_wanted = () in patterns
    if entry.kind != "folder":
        if is_wanted and entry.kind != "file":
            raise InputError(
                f"{str(entry.path)!r} is not a regular file: in Python, scan a pipe as a stream"
            )
        yield from [entry] * is_wanted
        return
    if (real := volume.real(entry.path)) in above:
        raise InputError(f"the link {str(entry.path)!r} leads to a folder that holds it")
    with reading(entry.path):
        children = {child.path.name: child for child in volume.entries(entry.path)}
        if is_wanted:
            _check_is_plain_folder(volume, entry.path, children)
        saved = _saved_files(volume, children) if is_wanted else None
    if saved is not None:
        yield from saved
        return
    for name in sorted(children, key=_natural_order):
        if rests := {rest for each in patterns for rest in _remainders(each, name)}:
            yield from _walk(volume, children[name], rests, (*above, real))


def _remainders(pattern: tuple[str, ...], name: str) -> Iterator[tuple[str, ...]]:
    """What is left of a pattern below this name. One that asks for hidden names gets them."""
    first = pattern[0] if pattern else "**"
    is_visible = first.startswith((".", "_")) or not _NOT_DATA.fullmatch(name)
    if is_visible and fnmatch.fnmatchcase(name, first):
        yield pattern if first == "**" else pattern[1:]


def _check_is_plain_folder(volume: Volume, folder: Path, children: dict[str, Entry]) -> None:
    """Refuse those whose files, taken together, would be wrong rows."""
    for marker in _TABLE_FORMATS.keys() & children:
        raise InputError(
            f"{str(folder)!r} is {_TABLE_FORMATS[marker]}, which may hold deleted rows: "
            "scan a stream from its own reader"
        )
    if children.pop("dataset_dict.json", None):
        splits = sorted(name for name in children if volume.entry(folder / name / "state.json"))
        if len(splits) > 1:
            raise InputError(
                f"{str(folder)!r} has the splits {', '.join(splits)}: "
                f"name the ones to read, such as {str(folder / splits[0])!r}"
            )


def _saved_files(volume: Volume, children: dict[str, Entry]) -> list[Entry] | None:
    """Those of a Hugging Face `save_to_disk`, which may leave caches of other rows beside them."""
    if (state := children.get("state.json")) is None:
        return None
    with InputFile(state.path, state.size, state.modified_ns, volume).open() as file:
        text = file.read(0, state.size)
    try:
        names = [entry["filename"] for entry in json.loads(text)["_data_files"]]
    except (ValueError, LookupError, TypeError):
        return None
    if missing := [name for name in names if name not in children]:
        raise InputNotFoundError(f"{str(state.path)!r} lists {missing[0]!r}, which is not there")
    return [children[name] for name in names]


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """part-2 comes before part-10."""
    pieces = enumerate(re.split(r"([0-9]+)", name))
    return [int(text) if index % 2 else text for index, text in pieces], name
