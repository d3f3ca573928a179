"""What a file holds, as text."""

import collections
from collections.abc import Iterator, Sequence

import spill
from spill.formats.reading import DataFile, StoredPart
from spill.formats.registry import open_file
from spill.io.files import InputFile, reading
from spill.io.locate import locate
from spill.text import printable
from spill_memory import format_size


def inspect(path: str, *, list_blocks: bool, verify: bool) -> Iterator[str]:
    volume, located, _ = locate(path)
    file = open_file(InputFile.at(located, volume))
    with reading(file.file):
        blocks = list(file.stored_parts())
    yield printable(
        f"{located.name}: {file.title}, {format_size(file.file.size)}, "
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


def _column_table(file: DataFile, blocks: Sequence[StoredPart]) -> Iterator[Sequence[str]]:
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


def _totals(blocks: Sequence[StoredPart]) -> Sequence[str]:
    if not blocks:
        return [""] * 4
    return (
        f"{len(blocks):,}",
        ", ".join(sorted({block.codec for block in blocks})),
        format_size(sum(block.stored_bytes for block in blocks)),
        format_size(sum(block.uncompressed_bytes for block in blocks)),
    )


def _block_table(file: DataFile, blocks: Sequence[StoredPart]) -> Iterator[Sequence[str]]:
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
    with reading(file.file):
        file.verify()
    rows = sum(batch.num_rows for batch in spill.scan(path).to_reader())
    checked = "every checksum holds, and " if file.has_checksums else ""
    return f"Verified: {checked}all {rows:,} rows decode."
