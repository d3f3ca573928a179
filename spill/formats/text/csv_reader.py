"""CSV records as columns. Arrow splits the fields, and `values` gives them their types."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from spill.formats.text.csv_dialect import Dialect
from spill.formats.text.numbers import COMMA, POINT, DecimalMark
from spill.formats.text.options import NOT_UTF8, advice_on_type, option
from spill.formats.text.quotes import with_doubled_quotes
from spill.formats.text.records import LineError, Records, first_failing
from spill.formats.text.values import NOT_READ, Spelling
from spill.text import shortened
from spill_kernels.raw import POOL


def split_fields(records: Records, dialect: Dialect, places: Sequence[int]) -> list[pa.Array]:
    """The text of some columns, of records that are not empty."""
    if not len(records):
        return [pa.array([], pa.string())] * len(places)
    try:
        return _split(records, dialect, places)
    except pa.ArrowInvalid:
        row = first_failing(len(records), lambda rows: _split(records[rows], dialect, places))
    raise LineError(int(records.lines[row]), _fault_of(records[row : row + 1], dialect))


def _split(records: Records, dialect: Dialect, places: Sequence[int]) -> list[pa.Array]:
    unnamed = [place for place, name in enumerate(dialect.names) if not name]
    columns = _parse(_text_of(records, dialect), dialect, [*places, *unnamed] or [0])
    if any(column.null_count < len(column) for column in columns[len(places) :][: len(unnamed)]):
        raise pa.ArrowInvalid("a value has no column")
    if len(columns[0]) != len(records):
        raise pa.ArrowInvalid("the records were cut in other places")
    return columns[: len(places)]


def _text_of(records: Records, dialect: Dialect) -> pa.Buffer:
    records = replace(records, text=with_doubled_quotes(records.text, dialect.marks))
    if not dialect.has_padding:
        return records.joined
    delimiter, quote = (
        rf"\x{ord(mark):02x}" for mark in (dialect.delimiter, dialect.quote or "\0")
    )
    field = f"(^|{delimiter}) *({quote}(?:[^{quote}]|{quote}{quote})*{quote})?"
    return Records(pc.replace_substring_regex(records.text, field, r"\1\2"), records.lines).joined


def _parse(text: pa.Buffer, dialect: Dialect, places: Sequence[int]) -> list[pa.Array]:
    wanted = list(map(str, places))
    table = pa.csv.read_csv(
        pa.BufferReader(text),
        pa.csv.ReadOptions(
            use_threads=False,
            block_size=text.size + 1,
            column_names=list(map(str, range(len(dialect.names)))),
        ),
        _parsing(dialect),
        pa.csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.string()),
            include_columns=wanted,
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=dialect.quotes_nulls,
        ),
        memory_pool=POOL,
    )
    return [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table]


def _parsing(dialect: Dialect) -> pa.csv.ParseOptions:
    return pa.csv.ParseOptions(
        delimiter=dialect.delimiter, quote_char=dialect.quote or False, newlines_in_values=True
    )


def _fault_of(record: Records, dialect: Dialect) -> str:
    try:
        text = record.joined.to_pybytes().decode()
    except UnicodeDecodeError:
        return NOT_UTF8
    count = pa.csv.read_csv(
        pa.BufferReader(padless := _text_of(record, dialect)),
        pa.csv.ReadOptions(
            use_threads=False, block_size=padless.size + 1, autogenerate_column_names=True
        ),
        _parsing(dialect),
    ).num_columns
    expected = len(dialect.names) if count != len(dialect.names) else sum(map(bool, dialect.names))
    fields = "1 field" if count == 1 else f"{count:,} fields"
    return f"has {fields}, and the header has {expected:,}: {shortened(repr(text.rstrip()))}"


def read_columns(
    records: Records,
    dialect: Dialect,
    wanted: Sequence[tuple[str, int]],
    spellings: Mapping[str, Spelling],
) -> list[pa.Array]:
    """`wanted` has each column's name and its place in the file."""
    columns = split_fields(records, dialect, [place for _, place in wanted])
    for index, (name, _) in enumerate(wanted):
        columns[index] = read_column(
            columns[index], name, spellings[name], records.lines, dialect.decimal_mark
        )
    return columns


def read_column(
    text: pa.Array, name: str, spelling: Spelling, lines: np.ndarray, decimal_mark: DecimalMark
) -> pa.Array:
    try:
        return spelling.read(text, decimal_mark)
    except NOT_READ:
        row = first_failing(len(text), lambda rows: spelling.read(text[rows], decimal_mark))
    found = f"has {shortened(repr(text[row].as_py()))} in the column {name!r}"
    advice = _advice(text[row : row + 1], name, spelling)
    raise LineError(int(lines[row]), f"{found}, which is not {spelling.type}, {advice}")


def _advice(value: pa.Array, name: str, spelling: Spelling) -> str:
    """It names an option only if that would make the value fit."""
    source = "as the schema says" if spelling.is_lenient else "as the rows that were sampled are"
    if any(spelling.fits(value, mark) for mark in (POINT, COMMA)):
        return f"{source}, unless {option('decimal_mark')} says how to read it"
    if not spelling.is_lenient:
        return f"{source}: {advice_on_type(name)}"
    if any(replace(spelling, day_first=order).fits(value) for order in (True, False)):
        return f"{source}, unless {option('day_first')} says how to read it"
    return source
