"""The formats: an input's is known by its content, and an output's by its name."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from spill.errors import InputError, OutputError, check_choice
from spill.formats.format import BinaryFormat, Format
from spill.formats.ipc import IPC_FILE, IPC_STREAM
from spill.formats.orc import ORC
from spill.formats.parquet import PARQUET
from spill.formats.reading import DataFile
from spill.formats.spill import SPILL
from spill.formats.text import TEXT_FORMATS
from spill.formats.text.sniffing import NOT_TEXT, SNIFFED_BYTES, UTF16_MARKS, text_format
from spill.formats.text.streams import SUFFIXES, codec_of, unread_codec
from spill.io.files import InputFile, reading
from spill_rowformat.parts import child_fields, storage_of

BINARY_FORMATS = (PARQUET, IPC_FILE, IPC_STREAM, SPILL, ORC)
FORMATS = {each.name: each for each in (*BINARY_FORMATS, *TEXT_FORMATS)}

_FEATHER_1_MAGIC = b"FEA1"


class TextFileError(InputError):
    """Text has no footer, so it is not opened as the other formats are."""

    def __init__(self, file: InputFile) -> None:
        super().__init__(f"{str(file)!r} is text, and not a Parquet, Arrow, ORC or .spill file")
        self.file = file


def format_named(name: str) -> Format:
    check_choice("format", name, FORMATS)
    return FORMATS[name]


def format_for_output(path: Path, is_folder: bool) -> Format:
    by_extension = {suffix: each for each in FORMATS.values() for suffix in each.extensions}
    suffix = path.suffix
    if compression_for_output(path):
        by_extension = {suffix: each for each in TEXT_FORMATS for suffix in each.extensions}
        suffix = path.with_suffix("").suffix
    if (found := by_extension.get(suffix.lower())) or is_folder:
        return found or PARQUET
    if any(suffix.lower() in each.extensions for each in FORMATS.values()):
        raise OutputError(
            f"only text is compressed as a whole, so {path.name!r} cannot end with {path.suffix}: "
            "give --compression (compression=)"
        )
    raise OutputError(
        f"the name {path.name!r} does not tell the format: end it with one of "
        f"{', '.join(by_extension)}, or with / for a folder, or give --format (format=)"
    )


def compression_for_output(path: Path) -> str | None:
    """That which a name such as rows.jsonl.zst asks for."""
    return next((name for name, each in SUFFIXES.items() if each == path.suffix.lower()), None)


def format_of_file(file: InputFile) -> BinaryFormat | None:
    return format_of(_start_of(file))


def format_of(start: bytes) -> BinaryFormat | None:
    found = next((each for each in BINARY_FORMATS if start.startswith(each.magic)), None)
    # A header may start as a magic number does: "ORCID,name", or "PAR1,PAR2".
    is_header = found is ORC or b"\n" in start[:SNIFFED_BYTES]
    return None if is_header and not NOT_TEXT.search(start[:SNIFFED_BYTES]) else found


def _start_of(file: InputFile) -> bytes:
    with reading(file), file.open() as opened:
        return opened.read(0, min(file.size, SNIFFED_BYTES))


def open_file(file: InputFile) -> DataFile:
    with reading(file):
        opened = _open_by_content(file)
        _check_text(opened.schema)
        return opened


def _check_text(fields: Iterable[pa.Field]) -> None:
    """pyarrow decodes names, and fails, only when it is asked for them."""
    for field in fields:
        data_type, _ = storage_of(field.type), field.name
        if pa.types.is_dictionary(data_type):
            _check_text([field.with_type(data_type.value_type)])
        elif pa.types.is_timestamp(data_type):
            _ = data_type.tz
        _check_text(child_fields(data_type))


def _open_by_content(file: InputFile) -> DataFile:
    if found := format_of(start := _start_of(file)):
        return found.open(file)
    name = repr(str(file))
    if not start and not text_format(str(file), start):
        raise InputError(f"{name} is empty")
    if start.startswith(_FEATHER_1_MAGIC):
        raise InputError(
            f"{name} is Feather version 1, which is not Arrow: convert it with "
            "pyarrow.feather.write_feather(pyarrow.feather.read_table(old), new)"
        )
    if codec := unread_codec(start):
        raise InputError(f"{name} is compressed with {codec}: spill reads gzip and zstd")
    is_text = start.startswith(UTF16_MARKS) or not NOT_TEXT.search(start)
    if is_text or codec_of(start) or text_format(str(file), start):
        raise TextFileError(file)
    raise InputError(f"{name} is not a Parquet, Arrow, ORC, .spill, CSV or JSON Lines file")
