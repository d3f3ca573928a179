"""SQL's string functions, where they are not just one of pyarrow's. Positions count from 1."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from spill.expressions.sql import lists
from spill.expressions.sql.types import TEXT, UnfitError

SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
"""What `trim` takes off: Unicode's space separators, but no tab or line break."""
_NOTHING = pa.scalar("", TEXT)
_MAX_REPEATS = 1 << 16
_WILDCARDS, _PUNCTUATION = {"%": ".*", "_": "."}, re.compile(r"[!-/:-@\[-`{-~]")


def like(text: pa.Array, pattern: str, escape: str = "") -> pa.Array:
    """pyarrow takes any backslash for an escape, and its short cuts misread an escaped one."""
    if len(escape) > 1:
        raise UnfitError("an escape is one character")
    pieces = re.findall(f"{re.escape(escape)}.?|." if escape else ".", pattern, re.DOTALL)
    if escape in pieces:
        raise UnfitError("the pattern ends with its escape")
    if "\\" not in pattern and all(len(piece) == 1 for piece in pieces):
        return pc.match_like(text, pattern)
    parts = (_WILDCARDS.get(piece) or _PUNCTUATION.sub(r"\\\g<0>", piece[-1]) for piece in pieces)
    return pc.match_substring_regex(text, f"(?s)^{''.join(parts)}$")


def ilike(text: pa.Array, pattern: str, escape: str = "") -> pa.Array:
    return like(pc.utf8_lower(text), *pc.utf8_lower(pa.array([pattern, escape])).to_pylist())


def joined(*parts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, pa.scalar("", parts[0].type))


def concat(*parts: pa.Array) -> pa.Array:
    return joined(*(part.fill_null("") for part in parts))


def substring(text: pa.Array, start: int, length: int | None = None) -> pa.Array:
    """A negative start counts from the end, and a negative length goes backwards."""
    first = start - 1 if start >= 0 else start
    if length is None:
        return pc.utf8_slice_codeunits(text, max(first, 0) if start >= 0 else first)
    first, stop = sorted((first, first + length))
    if start >= 0:
        return pc.utf8_slice_codeunits(text, max(first, 0), max(stop, 0))
    return pc.utf8_slice_codeunits(text, first, stop if stop < 0 else None)


def sliced(text: pa.Array, first: int, last: int) -> pa.Array:
    return pc.utf8_slice_codeunits(
        text, first - (first > 0), None if last == -1 else last + (last < 0)
    )


def left(text: pa.Array, count: int) -> pa.Array:
    return pc.utf8_slice_codeunits(text, 0, count)


def right(text: pa.Array, count: int) -> pa.Array:
    return pc.utf8_slice_codeunits(text, -count, None if count else 0)


def position(text: pa.Array, wanted: str) -> pa.Array:
    """In characters, where pyarrow counts bytes."""
    before = (
        pc.list_element(pc.split_pattern(text, wanted, max_splits=1), 0)
        if wanted
        else left(text, 0)
    )
    return pc.if_else(pc.match_substring(text, wanted), pc.add(pc.utf8_length(before), 1), 0)


def replace(text: pa.Array, old: str, new: str) -> pa.Array:
    return pc.replace_substring(text, old, new) if old else text


def repeat(text: pa.Array, count: int) -> pa.Array:
    return pc.binary_repeat(text, _bounded(count))


def padded(side: str, text: pa.Array, width: int, fill: str) -> pa.Array:
    if len(fill) != 1:
        raise UnfitError("only one character is supported as the padding")
    return getattr(pc, f"utf8_{side}pad")(left(text, max(width, 0)), _bounded(width), fill)


def _bounded(count: int) -> int:
    if count > _MAX_REPEATS:
        raise UnfitError(f"a count of over {_MAX_REPEATS:,} is not supported")
    return max(count, 0)


def split(text: pa.Array, separator: str) -> pa.Array:
    if not separator:
        raise UnfitError("an empty separator is not supported")
    return pc.split_pattern(text, separator)


def split_part(text: pa.Array, separator: str, index: int) -> pa.Array:
    return _or_nothing(lists.element(split(text, separator), index), text)


def _or_nothing(found: pa.Array, text: pa.Array) -> pa.Array:
    return pc.if_else(text.is_valid(), pc.coalesce(found, _NOTHING), None)


def _flagged(pattern: str, options: str) -> str:
    if unknown := set(options) - set("cisg"):
        raise UnfitError(f"the option {min(unknown)!r} is not supported")
    ignores_case = options.rfind("i") > options.rfind("c")
    return "(?i)" * ignores_case + "(?s)" * ("s" in options) + pattern


def matches(text: pa.Array, pattern: str, options: str = "") -> pa.Array:
    return pc.match_substring_regex(text, _flagged(pattern, options))


def matches_fully(text: pa.Array, pattern: str, options: str = "") -> pa.Array:
    return matches(text, rf"\A(?:{pattern})\z", options)


def replace_matches(text: pa.Array, pattern: str, new: str, options: str = "") -> pa.Array:
    if "g" in options:
        return pc.replace_substring_regex(text, _flagged(pattern, options), new)
    if {"8", "9"} & set(re.findall(r"\\(\d|\\)", new)):
        raise UnfitError("without the option g, a group is from 0 to 7")
    new = re.sub(r"\\(\d|\\)", lambda m: m[0] if m[1] == "\\" else f"\\{int(m[1]) + 2}", new)
    # With a count, pyarrow matches again inside the match, where `\b` and `$` mean other things.
    whole = rf"\A((?s:.*?))({_flagged(pattern, options)})"
    return pc.replace_substring_regex(text, whole, rf"\1{new}")


def extract(text: pa.Array, pattern: str, group: int = 0) -> pa.Array:
    if not 0 <= group < 9:
        raise UnfitError("a group is from 0 to 8")
    found = pc.replace_substring_regex(text, rf"\A(?s:.*?)({pattern})(?s:.*)", rf"\{group + 1}")
    return pc.if_else(matches(text, pattern), found, _NOTHING)
