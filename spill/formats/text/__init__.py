"""CSV and JSON Lines: files of records, with no footer to tell their types or their rows."""

from spill.formats.format import Format
from spill.formats.text.writer import CsvEncoder, JsonEncoder, TsvEncoder

TEXT_FORMATS = (
    Format(name="csv", extensions=(".csv",), encoder=CsvEncoder),
    Format(name="tsv", extensions=(".tsv",), encoder=TsvEncoder),
    Format(name="jsonl", extensions=(".jsonl", ".ndjson", ".json"), encoder=JsonEncoder),
)
