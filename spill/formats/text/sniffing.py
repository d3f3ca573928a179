"""Which kind of text a file holds, if it holds text."""

import re

from spill.formats.text.options import CSV, JSONL

SNIFFED_BYTES = 512
NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1e]")
UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
TEXT_NAME = re.compile(r"\.(?:(csv|tsv|tab|psv)|jsonl?|ndjson)(\.(gz|gzip|zstd?))?$", re.IGNORECASE)
_OBJECT = re.compile(rb'(?:\xef\xbb\xbf)?[\s\[]*\{\s*["}]')
_DELIMITER = re.compile(rb"[,;\t|]")
_SNIFFED_LINES = 20


def text_format(name: str, start: bytes) -> str | None:
    """`start` is of the text, and not of its compressed form."""
    if _OBJECT.match(start):
        return JSONL
    if named := TEXT_NAME.search(name):
        return CSV if named[1] else JSONL
    lines = list(filter(None, start.splitlines()[:_SNIFFED_LINES]))
    is_table = 2 * sum(bool(_DELIMITER.search(line)) for line in lines) > len(lines)
    return CSV if is_table and not NOT_TEXT.search(start) else None
