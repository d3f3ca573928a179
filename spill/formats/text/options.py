"""What a user may say about text inputs."""

from __future__ import annotations

import codecs
import contextlib
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeAlias

import pyarrow as pa

from spill.errors import PlanError, check_choice
from spill.expressions.sql.types import UnfitError, type_named

CSV, JSONL = "csv", "jsonl"
Types: TypeAlias = pa.Schema | Mapping[str, pa.DataType | str]


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """The options of `scan` that are about text. None leaves a matter to the files."""

    format: str | None = None
    schema: Mapping[str, pa.DataType] = field(default_factory=dict)
    delimiter: str | None = None
    quote: str | None = None
    escape: str | None = None
    header: bool | None = None
    skip_lines: int | None = None
    encoding: str | None = None
    decimal_mark: str | None = None
    day_first: bool | None = None
    keep_empty_rows: bool = False
    infer_all: bool = False
    is_shared: bool = False
    """Whether other inputs have them too, so that those that do not suit this one are no error."""

    @classmethod
    def of(
        cls, format: str | None, schema: Types | None, delimiter: str | None, **others: Any
    ) -> Self:
        """As a user gives them."""
        if format == "tsv":
            format, delimiter = CSV, delimiter or "\t"
        return cls(format=format, schema=types_by_name(schema), delimiter=delimiter, **others)

    def __post_init__(self) -> None:
        if self.format is not None:
            check_choice("format", self.format, (CSV, JSONL))
        if self.delimiter is not None:
            check_delimiter(self.delimiter, self.quote_mark)
        for name, mark in {"quote": self.quote, "escape": self.escape}.items():
            if mark and not _is_mark(mark):
                raise PlanError(f"{name} must be one ASCII character or '', not {mark!r}")
        if self.decimal_mark is not None:
            check_choice("decimal_mark", self.decimal_mark, (".", ","))
        if self.skip_lines is not None and self.skip_lines < 0:
            raise PlanError(f"skip_lines must be at least 0, not {self.skip_lines}")
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise PlanError(f"there is no encoding named {self.encoding!r}") from None

    @property
    def quote_mark(self) -> str:
        return '"' if self.quote is None else self.quote

    @property
    def given(self) -> list[str]:
        """The names of the options that are not at their defaults, and so call for text."""
        default = TextOptions()
        names = () if self.is_shared else (each.name for each in fields(self))
        return [name for name in names if getattr(self, name) != getattr(default, name)]


def check_delimiter(delimiter: str, quote: str = '"') -> None:
    if not _is_mark(delimiter):
        raise PlanError(f"delimiter must be one ASCII character, not {delimiter!r}")
    if delimiter == quote:
        raise PlanError("delimiter and quote must differ")


def _is_mark(text: str) -> bool:
    return len(text) == 1 and text.isascii() and text not in "\r\n\0"


def types_by_name(schema: Types | None) -> dict[str, pa.DataType]:
    if isinstance(schema, pa.Schema):
        return dict(zip(schema.names, schema.types, strict=True))
    return {name: _type_of(given) for name, given in (schema or {}).items()}


def _type_of(given: pa.DataType | str) -> pa.DataType:
    """A name is Arrow's, such as int32, or else SQL's, such as decimal(9,2) or float[]."""
    if isinstance(given, pa.DataType):
        return given
    if not isinstance(given, str):
        raise PlanError(f"a type in schema= must be a pyarrow type or its name, not {given!r}")
    name = given.strip().lower()
    if name.endswith("[]"):
        return pa.list_(_type_of(name.removesuffix("[]")))
    if name == "uuid":
        return pa.uuid()
    with contextlib.suppress(ValueError):
        return pa.type_for_alias(name)
    try:
        return type_named(name.replace(", ", ","))
    except UnfitError:
        raise PlanError(f"there is no type {given!r}") from None


def option(name: str, value: object = None) -> str:
    """As the command line and Python spell it, for a message."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{'' if value else 'no-'}{flag} ({name}={value})"
    return f"--{flag} ({name}=)" if value is None else f"--{flag} {value} ({name}={value!r})"


def advice_on_type(name: str) -> str:
    return (
        f"give its type with --schema {shlex.quote(name + '=TYPE')} (schema=), or have every row "
        f"looked at first with {option('infer_all', True)}"
    )


NOT_UTF8 = f"is not UTF-8: give the file's {option('encoding')}, such as cp1252 or utf-16"
