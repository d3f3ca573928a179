"""What a file holds, as text."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import spill
from spill.io.locate import locate
from spill.readers.base import DataFile
from spill.readers.files import InputFile, reading
from spill.readers.formats import open_file
from spill.readers.ipc import IpcFile
from spill.readers.parquet import ParquetFile
from spill.readers.spill_file import SpillTableFile
from spill.storage.block import HEADER, codec_tagged
from spill.text import printable
from spill_memory import format_size


class _Block(NamedTuple):
    """Some of a column of a group. An IPC batch has all the columns."""

    group: int
    column: int | None
    codec: str
    stored_bytes: int
    uncompressed_bytes: int


def inspect(path: str, *, list_blocks: bool, verify: bool) -> Iterator[str]:
    volume, located, _ = locate(path)
    file = open_file(InputFile.at(located, volume))
    with reading(file.file):
        blocks = list(_blocks(file))
    version = f" version {file.container.version}" if isinstance(file, SpillTableFile) else ""
    yield printable(
        f"{located.name}: {file.format}{version}, {format_size(file.file.size)}, "
        f"{file.row_count:,} rows in {len(file.group_starts) - 1:,} groups"
    )
    yield ""
    yield from _aligned(_column_table(file, blocks))
    if list_blocks:
        yield ""
        yield from _aligned(_block_table(file, blocks))
    if verify:
        yield ""
        yield _verified(file, path)


def _blocks(file: DataFile) -> Iterator[_Block]:
    if isinstance(file, SpillTableFile):
        with file.file.open() as opened:
            for group in range(len(file.container.segment_rows)):
                for column, entry in enumerate(file.container.entries(group)[: len(file.schema)]):
                    codec = codec_tagged(HEADER.unpack(opened.read(entry.offset, HEADER.size))[2])
                    yield _Block(group, column, codec.name, entry.length, entry.body_bytes)
    elif isinstance(file, ParquetFile):
        columns = [column for column, leaves in enumerate(file.leaves) for _ in leaves]
        for group in range(len(file.footer.groups)):
            chunks = file.footer.chunks(group, range(len(columns)))
            for column, chunk in zip(columns, chunks, strict=True):
                sizes = chunk.stored_bytes, chunk.uncompressed_bytes
                yield _Block(group, column, chunk.codec.lower(), *sizes)
    elif isinstance(file, IpcFile):
        for group in range(len(file.group_starts) - 1):
            for batch in (file.layout.messages[place] for place in file.batches_of(group)):
                codec_name = "compressed" if batch.decompressed_bytes else "none"
                yield _Block(group, None, codec_name, batch.stored_bytes, batch.decoded_bytes)


def _column_table(file: DataFile, blocks: Sequence[_Block]) -> Iterator[Sequence[str]]:
    by_column = collections.defaultdict(list)
    for block in blocks:
        by_column[block.column].append(block)
    yield "column", "blocks", "codec", "stored", "uncompressed", "type"
    for column, field in enumerate(file.schema):
        notes = " not null" * (not field.nullable) + ", as lazy rows" * (
            column in file.lazy_columns
        )
        yield field.name, *_totals(by_column[column]), f"{field.type}{notes}"
    yield "(all)", *_totals(blocks), ""


def _totals(blocks: Sequence[_Block]) -> Sequence[str]:
    if not blocks:
        return [""] * 4
    return (
        f"{len(blocks):,}",
        ", ".join(sorted({block.codec for block in blocks})),
        format_size(sum(block.stored_bytes for block in blocks)),
        format_size(sum(block.uncompressed_bytes for block in blocks)),
    )


def _block_table(file: DataFile, blocks: Sequence[_Block]) -> Iterator[Sequence[str]]:
    yield "group", "first row", "column", "codec", "stored", "uncompressed"
    names = file.schema.names
    for block in blocks:
        name = "(all)" if block.column is None else names[block.column]
        yield str(block.group), f"{file.group_starts[block.group]:,}", name, *_totals([block])[1:]


def _aligned(table: Iterator[Sequence[str]]) -> Iterator[str]:
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _verified(file: DataFile, path: str) -> str:
    if isinstance(file, SpillTableFile):
        with reading(file.file):
            file.verify()
    rows = sum(batch.num_rows for batch in spill.scan(path).to_reader())
    checked = "" if isinstance(file, IpcFile) else "every checksum holds, and "
    return f"Verified: {checked}all {rows:,} rows decode."
