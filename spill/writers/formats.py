"""The output formats, by name and by extension."""

from collections.abc import Callable
from pathlib import Path

from spill.errors import OutputError
from spill.runtime.options import check_choice
from spill.writers.base import Format
from spill.writers.ipc import IpcFileFormat, IpcStreamFormat
from spill.writers.parquet import ParquetFormat
from spill_rowformat.plain import PlainSchema

FORMATS: dict[str, Callable[[PlainSchema, str | None], Format]] = {
    "parquet": ParquetFormat,
    "arrow": IpcFileFormat,
    "arrow-stream": IpcStreamFormat,
}
_BY_EXTENSION = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".arrows": "arrow-stream",
}


def format_name(path: Path, is_folder: bool, asked_for: str | None) -> str:
    if asked_for is not None:
        check_choice("format", asked_for, FORMATS)
        return asked_for
    if (name := _BY_EXTENSION.get(path.suffix.lower())) or is_folder:
        return name or "parquet"
    raise OutputError(
        f"the name {path.name!r} does not tell the format: end it with one of "
        f"{', '.join(_BY_EXTENSION)}, or with / for a folder, or give --format (format=)"
    )
