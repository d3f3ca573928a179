"""Recognises an input's format by its content."""

import re
from collections.abc import Iterable

import pyarrow as pa

from spill.errors import InputError
from spill.parquet.trailer import MAGIC as PARQUET_MAGIC
from spill.readers.base import DataFile
from spill.readers.files import InputFile, reading
from spill.readers.ipc import IpcFile
from spill.readers.ipc_layout import CONTINUATION, FILE_MAGIC
from spill.readers.parquet import ParquetFile
from spill.readers.spill_file import SpillTableFile
from spill.storage.container import MAGIC as SPILL_MAGIC
from spill_rowformat.parts import child_fields, storage_of

_SNIFFED_BYTES = 512
_FEATHER_1_MAGIC = b"FEA1"
_TEXT_NAME = re.compile(r"\.(?:(csv|tsv)|jsonl?|ndjson)(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)


def has_data(file: InputFile) -> bool:
    return _start_of(file).startswith((PARQUET_MAGIC, FILE_MAGIC, CONTINUATION, SPILL_MAGIC))


def _start_of(file: InputFile) -> bytes:
    with reading(file), file.open() as opened:
        return opened.read(0, min(file.size, _SNIFFED_BYTES))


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
    start = _start_of(file)
    if start.startswith(PARQUET_MAGIC):
        return ParquetFile(file)
    if start.startswith((FILE_MAGIC, CONTINUATION)):
        return IpcFile(file, is_stream=start.startswith(CONTINUATION))
    if start.startswith(SPILL_MAGIC):
        return SpillTableFile(file)
    name = repr(str(file))
    if not start:
        raise InputError(f"{name} is empty")
    if start.startswith(_FEATHER_1_MAGIC):
        raise InputError(
            f"{name} is Feather version 1, which is not Arrow: convert it with "
            "pyarrow.feather.write_feather(pyarrow.feather.read_table(old), new)"
        )
    if kind := _text_format(str(file), start):
        raise InputError(
            f"{name} looks like {kind.upper()}, which spill reads through pyarrow: in Python, "
            f"import pyarrow.{kind}, then spill.scan(pyarrow.{kind}.open_{kind}({name}))"
        )
    raise InputError(f"{name} is not a Parquet, Arrow or .spill file")


def _text_format(name: str, start: bytes) -> str | None:
    if named := _TEXT_NAME.search(name):
        return "csv" if named[1] else "json"
    if re.search(rb"[\x00-\x08\x0e-\x1f]", start):
        return None
    if start.lstrip().startswith((b"{", b"[")):
        return "json"
    return "csv" if re.match(rb"[^\n]*[,;\t][^\n]*\n", start) else None
