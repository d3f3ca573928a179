"""What a file or a folder holds, as text."""

import collections
from collections.abc import Iterator, Sequence

import click

from spill.api.plan import Plan, node_of
from spill.errors import InputError
from spill.formats.reading import DataFile, StoredPart
from spill.formats.registry import open_file
from spill.io.files import InputFile, reading
from spill.logical.scan import Scan
from spill.sources.dataset import Dataset
from spill.sources.request import Source
from spill.sources.texts import TextSource
from spill.text import aligned, printable
from spill_memory import format_size


def inspect(plan: Plan, path: str, *, list_blocks: bool, verify: bool) -> Iterator[str]:
    """`plan` only scans."""
    scan = node_of(plan)
    assert isinstance(scan, Scan)
    source, files = scan.source, scan.source.listing.files if scan.source.listing else []
    if isinstance(source, Dataset) and len(files) == 1 and not any(source.listing.partitions):
        yield from _one_file(open_file(files[0]), list_blocks)
    elif list_blocks:
        raise click.UsageError("--blocks is for one Parquet, Arrow, ORC or .spill file")
    else:
        yield from _table(source, path)
    if verify:
        yield ""
        yield _verified(plan, files if isinstance(source, Dataset) else [])


def _table(source: Source, path: str) -> Iterator[str]:
    files, partitions = (
        (source.listing.files, source.listing.partitions) if source.listing else ([], [])
    )
    facts = []
    if sizes := [file.size for file in files]:
        facts += [f"{len(files):,} file{'s' * (len(files) > 1)}", format_size(sum(sizes))]
    if len(sizes) > 1:
        facts[-1] += f" (from {format_size(min(sizes))} to {format_size(max(sizes))} each)"
    if isinstance(source, TextSource):
        facts.append(f"{'CSV' if source.is_csv else 'JSON Lines'} with types from its first rows")
    else:
        facts.append(f"{source.row_count:,} rows")
    yield printable(f"{path}: {', '.join(facts)}")
    yield ""
    rows = [["column", "type", ""]]
    for column, field in enumerate(source.schema):
        values = {each[field.name] for each in partitions if field.name in each}
        note = f"from folders, {len(values):,} value{'s' * (len(values) > 1)}" if values else ""
        try:
            source.check_readable([column])
        except InputError as conflict:
            note = str(conflict)
        rows.append([field.name, f"{field.type}{' not null' * (not field.nullable)}", note])
    yield from aligned(rows)


def _one_file(file: DataFile, list_blocks: bool) -> Iterator[str]:
    with reading(file.file):
        blocks = list(file.stored_parts())
    yield printable(
        f"{file.file.path.name}: {file.title}, {format_size(file.file.size)}, "
        f"{file.row_count:,} rows in {len(file.group_starts) - 1:,} groups"
    )
    yield ""
    yield from aligned(_column_table(file, blocks))
    if list_blocks:
        yield ""
        yield from aligned(_block_table(file, blocks))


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


def _verified(plan: Plan, binary_files: Sequence[InputFile]) -> str:
    has_checksums = bool(binary_files)
    for file in map(open_file, binary_files):
        with reading(file.file):
            file.verify()
        has_checksums &= file.has_checksums
    rows = sum(batch.num_rows for batch in plan.to_reader())
    return f"Verified: {'every checksum holds, and ' * has_checksums}all {rows:,} rows decode."
