"""Recognises an input's format by its content."""

import re

from spill.errors import InputError
from spill.parquet.footer import MAGIC as PARQUET_MAGIC
from spill.readers.base import DataFile
from spill.readers.files import InputFile, reading
from spill.readers.ipc import IpcFile
from spill.readers.ipc_layout import CONTINUATION, FILE_MAGIC
from spill.readers.parquet import ParquetFile
from spill.readers.spill_file import SpillTableFile
from spill.storage.container import MAGIC as SPILL_MAGIC

_SNIFFED_BYTES = 512
_TEXT_NAME = re.compile(r"\.(?:(csv|tsv)|jsonl?|ndjson)(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)


def open_file(file: InputFile) -> DataFile:
    with reading(file):
        with file.open() as opened:
            start = opened.read(0, min(file.size, _SNIFFED_BYTES))
        if start.startswith(PARQUET_MAGIC):
            return ParquetFile(file)
        if start.startswith((FILE_MAGIC, CONTINUATION)):
            return IpcFile(file, is_stream=start.startswith(CONTINUATION))
        if start.startswith(SPILL_MAGIC):
            return SpillTableFile(file)
    name = repr(str(file))
    if not start:
        raise InputError(f"{name} is empty")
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
