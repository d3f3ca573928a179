"""The output formats, by name and by extension."""

from pathlib import Path

from spill.errors import OutputError
from spill.runtime.options import check_choice
from spill.writers.base import Format
from spill.writers.ipc import IpcFileFormat, IpcStreamFormat
from spill.writers.parquet import ParquetFormat
from spill.writers.spill_file import SpillFormat

FORMATS: dict[str, type[Format]] = {
    "parquet": ParquetFormat,
    "arrow": IpcFileFormat,
    "arrow-stream": IpcStreamFormat,
    "spill": SpillFormat,
}
_BY_EXTENSION = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".arrows": "arrow-stream",
    ".spill": "spill",
}


def output_format(name: str) -> type[Format]:
    check_choice("format", name, FORMATS)
    return FORMATS[name]


def format_name(path: Path, is_folder: bool) -> str:
    if (name := _BY_EXTENSION.get(path.suffix.lower())) or is_folder:
        return name or "parquet"
    raise OutputError(
        f"the name {path.name!r} does not tell the format: end it with one of "
        f"{', '.join(_BY_EXTENSION)}, or with / for a folder, or give --format (format=)"
    )
