"""How a CSV file is written, as its first rows show. What they leave in doubt is an error."""

import contextlib
import functools
import io
import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from spill.formats.text.numbers import POINT, DecimalMark
from spill.formats.text.options import NOT_UTF8, TextOptions, option
from spill.formats.text.quotes import Marks, with_doubled_quotes
from spill.formats.text.records import LineError, cut_records

DELIMITERS = ",;\t|"
_STUDIED_ROWS, _STUDIED_BYTES = 100, 1 << 16
_DELIMITER_LINE = re.compile(rb'(?:\xef\xbb\xbf)?"?sep=([ -~\t])"?[\r\n]', re.IGNORECASE)
_KINDS = re.compile(
    r"(?P<blank>|na|n/a|#n/a|null|none|\\n)|(?P<date>\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?:[t ].*)?)"
    r"|(?P<number>[-+]?[.,]?\d[\d.,]*(?:e[-+]?\d+)?)|(?P<boolean>true|false)",
    re.IGNORECASE,
)
_YEARS = range(1900, 2100)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    delimiter: str
    quote: str
    escape: str = ""
    """What comes before a quote in a quoted value, unless that is another quote."""
    has_padding: bool = False
    """Whether a space follows each delimiter."""
    quotes_nulls: bool = False
    decimal_mark: DecimalMark = POINT
    names: tuple[str, ...] = ()
    """An empty one is of a column that holds nothing, as a delimiter ends each line."""
    first_line: int = 1
    """Of the rows."""
    title_lines: int = 0
    """How many lines above the header were passed over unasked."""

    @property
    def marks(self) -> Marks:
        marks = (ord(each or "\0") for each in (self.delimiter, self.quote, self.escape))
        return Marks(*marks, self.has_padding, self.quotes_nulls, self.first_line)


class _Row(NamedTuple):
    line: int
    cells: list[str]
    is_padded: bool | None
    """None if only empty or quoted fields follow its delimiters."""
    quoted_count: int
    """Of its fields that end at their closing quotes."""
    has_stray_quote: bool


def find_dialect(head: bytes, is_whole: bool, options: TextOptions) -> Dialect:
    skipped, delimiters = options.skip_lines or 0, options.delimiter or DELIMITERS
    if stated := _DELIMITER_LINE.match(head):
        skipped, delimiters = max(skipped, 1), options.delimiter or stated[1].decode()
    read = functools.partial(_rows, head, is_whole, skipped)
    marks, rows = _best_marks(read, delimiters, options)
    quotes_nulls = all(row.quoted_count == len(row.cells) for row in rows) and _has_numbers(rows)
    if not (rows := [row for row in rows if any(row.cells)]):
        return replace(marks, first_line=skipped + 1)
    titles = 0
    if options.skip_lines is None:
        titles = _count_titles(rows, marks.delimiter, options.header is not False)
    (first, *_), body = rows[titles:], rows[titles + (options.header is not False) :]
    if options.header is None:
        _check_header(first, body)
    paddings = {row.is_padded for row in rows[titles:]} - {None}
    cells = [cell for row in body for cell in row.cells]
    return replace(
        marks,
        has_padding=paddings == {True},
        quotes_nulls=quotes_nulls,
        decimal_mark=DecimalMark.of(cells, marks.delimiter, options.decimal_mark),
        names=_names(first, body, options),
        first_line=first.line + (options.header is not False),
        title_lines=first.line - 1 - skipped if titles else 0,
    )


def _best_marks(
    read: Callable[[Dialect], list[_Row]], delimiters: str, options: TextOptions
) -> tuple[Dialect, list[_Row]]:
    """With the rows that they give. Only a stray quote speaks for any but the usual quoting."""

    def tried(quote: str, escape: str) -> tuple[Dialect, list[_Row]]:
        dialect = Dialect(delimiter="", quote=quote, escape=escape.replace(quote, ""))
        readings = {each: read(replace(dialect, delimiter=each)) for each in delimiters}
        return replace(dialect, delimiter=(best := _best_delimiter(readings))), readings[best]

    dialect, rows = tried(options.quote_mark, options.escape or "")
    if options.escape is not None or not _has_stray_quote(rows):
        return dialect, rows
    escaping, escaped = tried(options.quote_mark, "\\")
    if any(row.quoted_count for row in escaped) and not _has_stray_quote(escaped):
        return escaping, escaped
    is_plain_tsv = dialect.delimiter == "\t" and not any(row.quoted_count for row in rows)
    return tried("", "") if is_plain_tsv and options.quote is None else (dialect, rows)


def _has_stray_quote(rows: Sequence[_Row]) -> bool:
    """Outside what may be a title."""
    return any(row.has_stray_quote and _filled_width(row) > 1 for row in rows)


def _rows(head: bytes, is_whole: bool, skipped: int, dialect: Dialect) -> list[_Row]:
    delimiter, quote = dialect.delimiter, dialect.quote
    marks = replace(dialect, has_padding=delimiter != " ", first_line=sys.maxsize).marks
    records: list[tuple[int, bytes]] = []
    with contextlib.suppress(LineError):  # The head may end inside a quote.
        for chunk in cut_records(io.BytesIO(head), marks, _STUDIED_BYTES, _STUDIED_ROWS):
            kept = chunk.from_line(skipped + 1).without_empty_rows()
            texts = with_doubled_quotes(kept.text, marks).to_pylist()
            records += zip(kept.lines.tolist(), texts, strict=True)
            if len(records) > _STUDIED_ROWS:
                break
    if not is_whole and len(records) > 1:
        records.pop()
    mark, other = re.escape(quote or "\0"), f"[^{re.escape(delimiter)}]"
    quoted = f"{mark}(?:[^{mark}]++|{mark}{mark})*+{mark}"
    field = re.compile(f"((?:(?={other}) )*)({quoted})?({other}*){re.escape(delimiter)}")
    rows = []
    for line, record in records:
        fields = field.findall(record.decode(errors="replace").rstrip("\r\n") + delimiter)
        values = (inner[1:-1].replace(2 * quote, quote) + rest for _, inner, rest in fields)
        cells = [value.strip()[:_STUDIED_BYTES] for value in values]
        spaced = [bool(spaces) for spaces, _, rest in fields[1:] if spaces or rest]
        is_padded = all(spaced) if spaced else None
        go_on = [bool(rest.strip()) for _, inner, rest in fields if inner]
        rows.append(_Row(line, cells, is_padded, go_on.count(False), any(go_on)))
    return rows


def _width(rows: Sequence[_Row]) -> int:
    """The commonest number of fields, or that of the later rows if there is a tie."""
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0] if rows else 0


def _best_delimiter(readings: dict[str, list[_Row]]) -> str:
    shares = {
        delimiter: sum(len(row.cells) == width for row in rows) / len(rows)
        for delimiter, rows in readings.items()
        if (width := _width(rows)) > 1
    }
    best = [delimiter for delimiter, share in shares.items() if share == max(shares.values())]
    if "\t" in best:  # Values seldom hold one.
        return "\t"
    if len(best) > 1:
        raise ValueError(
            f"its delimiter may be {' or '.join(map(repr, best))}: give {option('delimiter')}"
        )
    in_header = (each for each, rows in readings.items() if rows and len(rows[0].cells) > 1)
    return best[0] if best else next(in_header, next(iter(readings)))


def _kind(cell: str) -> str | None:
    found = _KINDS.fullmatch(cell)
    return found.lastgroup if found else "text"


def _has_numbers(rows: Sequence[_Row]) -> bool:
    return any(_kind(cell) == "number" for row in rows for cell in row.cells)


def _kinds_over(row: _Row, body: Sequence[_Row]) -> list[tuple[str, bool]]:
    """Each cell that stands over a column of numbers or dates, and whether it is one too."""
    found = []
    columns = zip(*(each.cells for each in body if len(each.cells) == len(row.cells)), strict=True)
    for cell, column in zip(row.cells, columns, strict=False):
        kinds = set(map(_kind, column)) - {"blank"}
        if len(kinds) == 1 and kinds != {"text"} and _kind(cell) != "blank":
            found.append((cell, _kind(cell) in kinds))
    return found


def _filled_width(row: _Row) -> int:
    return max((place + 1 for place, cell in enumerate(row.cells) if cell), default=0)


def _is_comment(row: _Row, start: str = "#") -> bool:
    return row.cells[0].startswith(start)


def _count_titles(rows: Sequence[_Row], delimiter: str, has_header: bool) -> int:
    """A title is narrower than the table, though a spreadsheet pads it with delimiters."""
    width = _width(rows)
    comments = list(itertools.takewhile(_is_comment, rows))
    filled = max(_filled_width(row) for row in rows if len(row.cells) == width)
    if 0 < len(comments) < len(rows) and len(comments[-1].cells) == 1 < filled:
        return len(comments) + _count_titles(rows[len(comments) :], delimiter, has_header)
    count = next(
        place
        for place, row in enumerate(rows)
        if len(row.cells) in (width, filled)
        and (_filled_width(row) >= filled or not (has_header or _is_comment(row, "# ")))
    )
    if not count or width == 1:
        return 0
    titles, header, body = rows[:count], rows[count], rows[count + 1 :]
    if all(map(_is_comment, titles)):
        return count
    over, has_gap = _kinds_over(header, body), header.line > titles[-1].line + 1
    are_lone = width > 2 and all(_filled_width(row) == 1 for row in titles)
    if has_header and (over or has_gap or are_lone) and not any(is_alike for _, is_alike in over):
        return count
    if len(rows[0].cells) == width or len(rows[0].cells) > 1:
        return 0  # It is the header. Rows that do not match it will be told of.
    raise LineError(
        header.line,
        f"has {width} fields between {delimiter!r}, and line {rows[0].line} has one: if that is a "
        f"title, give {option('skip_lines', header.line - 1)}, and if the file has one column, "
        f"give a {option('delimiter')} that it does not hold",
    )


def _check_header(header: _Row, body: Sequence[_Row]) -> None:
    over = _kinds_over(header, body)
    if over and all(is_alike for _, is_alike in over) and not _are_labels([c for c, _ in over]):
        raise LineError(
            header.line,
            f"looks like a row, not a header: give {option('header', False)}, or "
            f"{option('header', True)} if it is one, or {option('skip_lines')} if one comes later",
        )
    over = _kinds_over(body[0], body[1:]) if len(body) > 2 else []
    is_set_apart = bool(over) and (
        _is_comment(header, "# ") or body[0].line - header.line > body[1].line - body[0].line
    )
    if (len(over) > 1 or is_set_apart) and not any(is_alike for _, is_alike in over):
        raise LineError(
            body[0].line,
            f"looks like a second header or a row of units: take it out, or give "
            f"{option('skip_lines', body[0].line - 1)} if it has the names, or "
            f"{option('header', True)} if it is a row",
        )


def _are_labels(cells: list[str]) -> bool:
    """Columns are often named by years, or numbered from 0."""
    if len(cells) < 2 or not all(cell.isdecimal() and len(cell) < 9 for cell in cells):
        return False
    numbers = list(map(int, cells))
    are_years = all(number in _YEARS for number in numbers) and numbers == sorted(set(numbers))
    return are_years or numbers == list(range(len(numbers)))


def _names(first: _Row, body: Sequence[_Row], options: TextOptions) -> tuple[str, ...]:
    cells = first.cells
    if options.header is False:
        cells = list(options.schema) if len(options.schema) == len(cells) else [""] * len(cells)
    filled = max(map(_filled_width, [first._replace(cells=cells), *body]))
    if filled <= len(cells):
        cells = [*cells[:filled], *[""] * (_width(body or [first]) - filled)]
    names: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for place, cell in enumerate(cells[:filled], 1):
        if "\ufffd" in cell:
            raise LineError(first.line, NOT_UTF8)
        name = stem = cell or f"column_{place}"
        while name in names:
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem]}"
        names[name] = None
    return (*names, *cells[filled:])
