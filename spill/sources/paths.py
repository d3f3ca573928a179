"""From the paths, folders and patterns that a user gives, to the files to read."""

import contextlib
import fnmatch
import glob
import itertools
import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from spill.errors import InputError, InputNotFoundError
from spill.formats.registry import format_of_file
from spill.formats.text.sniffing import TEXT_NAME
from spill.io.files import InputFile, reading
from spill.io.locate import locate
from spill.io.volume import UNFINISHED_MARK, Entry, Volume
from spill.sources import huggingface
from spill.sources.partitions import partition_of
from spill.sources.tables import TableGuard

logger = logging.getLogger("spill")

# A partition's key may begin with an underscore.
_HIDDEN = re.compile(r"\.(?!\.$).*|_[^=]*", re.DOTALL)
# What writers and people leave beside data. The contents of such a file decide.
_SIDE_FILE = re.compile(r".*\.(crc|md)|(readme|licen[cs]e)(\.\w+)?|.*_\$folder\$", re.IGNORECASE)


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
                is_data = not any(map(_HIDDEN.fullmatch, parts))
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
    guard = TableGuard()
    for given in listing.given:
        for file in _expand(given, guard):
            listing.files.append(file)
            listing.partitions.append(partition_of(file.path.parts[shared:-1]))
    return listing


def _parse(given: str | os.PathLike[str], filesystem: Any) -> _Given:
    volume, path, _ = location = locate(given, filesystem)
    fixed = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    with reading(path):
        root = location.entry() or (volume.entry(fixed) if fixed != path else None)
    if root is None:
        shown = str(path) if volume.is_remote else os.fspath(given)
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


def _expand(given: _Given, guard: TableGuard) -> list[InputFile]:
    files = list(_walk(given.volume, given.root, {given.pattern}, (), guard))
    if given.root.kind == "file" and files:
        return files
    if empty := [file for file in files if not file.size]:
        logger.info("skipping %d empty file(s), such as %r", len(empty), str(empty[0]))
    if len(empty) == len(files):
        problem = "does not exist" if given.pattern else "has no data files"
        raise InputNotFoundError(f"the input {str(given)!r} {problem}")
    return [file for file in files if file.size]


def _walk(
    volume: Volume,
    entry: Entry,
    patterns: set[tuple[str, ...]],
    above: tuple[Path, ...],
    guard: TableGuard,
) -> Iterator[InputFile]:
    """The files at or under an entry that match any of these remainders of a pattern."""
    patterns = patterns | {each[1:] for each in patterns if each[:1] == ("**",)}
    is_wanted = () in patterns
    if entry.kind != "folder":
        if is_wanted and not (above and _is_side_file(volume, entry)):
            guard.check_above(volume, entry.path)
            yield _regular_file(volume, entry)
        return
    if (real := volume.real(entry.path)) in above:
        raise InputError(f"the link {str(entry.path)!r} leads to a folder that holds it")
    with reading(entry.path):
        children = volume.entries(entry)
        named = {child.path.name: child for child in children}
        # A pattern may pass through a table on its way to other files.
        with contextlib.nullcontext() if is_wanted else contextlib.suppress(InputError):
            guard.check(volume, entry.path, named)
        _check_is_finished(entry.path, named)
        saved = huggingface.saved_files(volume, entry.path, named) if is_wanted else None
    if saved is not None:
        yield from (InputFile(each, volume) for each in saved)
        return
    for child in sorted(children, key=lambda each: (_natural_order(each.path.name), each.key)):
        if is_wanted and child.path.name == huggingface.SPLITS_FILE:
            continue
        if rests := {rest for each in patterns for rest in _remainders(each, child.path.name)}:
            yield from _walk(volume, child, rests, (*above, real), guard)


def _remainders(pattern: tuple[str, ...], name: str) -> Iterator[tuple[str, ...]]:
    """What is left of a pattern below this name. One that asks for hidden names gets them."""
    first = pattern[0] if pattern else "**"
    is_visible = first.startswith((".", "_")) or not _HIDDEN.fullmatch(name)
    if is_visible and fnmatch.fnmatchcase(name, first):
        yield pattern if first == "**" else pattern[1:]


def _is_side_file(volume: Volume, entry: Entry) -> bool:
    if not _SIDE_FILE.fullmatch(name := entry.path.name) or TEXT_NAME.search(name):
        return False
    return entry.kind != "file" or not format_of_file(InputFile(entry, volume))


def _regular_file(volume: Volume, entry: Entry) -> InputFile:
    if entry.kind != "file":
        raise InputError(
            f"{str(entry.path)!r} is not a regular file: give a pipe as -, or as an open file"
        )
    return InputFile(entry, volume)


def _check_is_finished(folder: Path, names: Collection[str]) -> None:
    if UNFINISHED_MARK in names:
        raise InputError(
            f"{str(folder)!r} holds {UNFINISHED_MARK!r}: it is being written, "
            "or its job was stopped with only some of its files in place"
        )


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """part-2 comes before part-10."""
    pieces = enumerate(re.split(r"([0-9]+)", name))
    return [int(text) if index % 2 else text for index, text in pieces], name
