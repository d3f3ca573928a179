"""Hive partitions: folders named `key=value`, which give a column to every file under them."""

import contextlib
import datetime
import re
from collections.abc import Sequence
from urllib.parse import quote, unquote

import pyarrow as pa

_NULL = "__HIVE_DEFAULT_PARTITION__"
# Only what would be written back the same way: 007 is a name, not a number.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


def partition_of(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (name.partition("=") for name in folders)
    return {
        unquote(key): None if value == _NULL else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def folder_name(key: str, value: str | None) -> str:
    """Escaped so that no reader takes it for a path, for a hidden folder or for a null."""
    text = _NULL if value is None else _escaped(value, value.upper() in (_NULL, "NULL"))
    return f"{_escaped(key, key.startswith(('.', '_')))}={text}"


def _escaped(text: str, hides_start: bool) -> str:
    if hides_start:
        return f"%{ord(text[0]):02X}{quote(text[1:], safe='')}"
    return quote(text, safe="")


def partition_columns(partitions: Sequence[dict[str, str | None]]) -> dict[str, pa.Array]:
    """For each key, its value for each file."""
    keys = dict.fromkeys(key for each in partitions for key in each)
    return {key: _typed([each.get(key) for each in partitions]) for key in keys}


def _typed(values: list[str | None]) -> pa.Array:
    present = [value for value in values if value is not None]
    with contextlib.suppress(ValueError, OverflowError):
        if present and all(map(_INTEGER.fullmatch, present)):
            return pa.array([value and int(value) for value in values], pa.int64())
        if present and all(map(_DATE.fullmatch, present)):
            return pa.array([value and datetime.date.fromisoformat(value) for value in values])
    return pa.array(values, pa.string())


def key_in_some_files(key: str) -> str:
    return f"{key!r} is a column in only some files, and is also a folder's key"
