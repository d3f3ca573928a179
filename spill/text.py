"""Names from files and users, as messages show them."""

import difflib
import zlib
from collections.abc import Iterable, Iterator, Sequence


def no_such_column(names: Sequence[str], name: str) -> str:
    by_folded_name = {each.casefold(): each for each in names}
    if close := difflib.get_close_matches(name.casefold(), by_folded_name, 1):
        return f"there is no column {name!r}. Did you mean {by_folded_name[close[0]]!r}?"
    listed = ", ".join(map(repr, names[:20])) + (", …" if len(names) > 20 else "")
    return f"there is no column {name!r}. The columns are {listed}"


def printable(text: str) -> str:
    """Control characters become escapes, so that a name cannot drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def abridged(text: str) -> str:
    """Short, but unlike that of any other text, since a plan is told by its description."""
    short = shortened(text)
    return text if short == text else f"{short} #{zlib.crc32(ascii(text).encode()):08x}"


def shortened(text: str, most: int = 200) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def aligned(table: Iterable[Sequence[str]]) -> Iterator[str]:
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
