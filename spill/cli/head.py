"""Rows for a person to look at."""

import shutil
from collections.abc import Iterator

import pyarrow as pa

from spill.formats.text.rendering import decoded, is_string
from spill.text import aligned, printable, shortened

_LEAST_WIDTH, _GAP = 24, 2


def table_of(reader: pa.RecordBatchReader) -> Iterator[str]:
    """Narrow columns leave their share of the terminal to the wide ones."""
    total = shutil.get_terminal_size().columns
    rows = [reader.schema.names, [str(each) for each in reader.schema.types]]
    for batch in reader:
        columns = list(map(decoded, batch.columns))
        rows += ([_cell(column[row], total) for column in columns] for row in range(len(batch)))
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    fits = (
        w for w in range(total, _LEAST_WIDTH, -1) if sum(min(w, n) + _GAP for n in widths) <= total
    )
    most = next(fits, _LEAST_WIDTH)
    return aligned([shortened(cell, most) for cell in row] for row in rows)


def _cell(value: pa.Scalar, room: int) -> str:
    is_text = value.is_valid and is_string(value.type)
    return _start_of(value, room).decode(errors="ignore") if is_text else _shown(value, room)


def _start_of(value: pa.Scalar, room: int) -> bytes:
    data = value.as_buffer()
    return bytes(data[: min(4 * room + 4, len(data))])


def _shown(value: pa.Scalar, room: int) -> str:
    """Only about as much of it is looked at as there is room for."""
    if not value.is_valid:
        return "null"
    if isinstance(value, pa.StructScalar | pa.ListScalar):
        return _nested(value, room)
    if isinstance(
        value, pa.ExtensionScalar | pa.DictionaryScalar | pa.UnionScalar | pa.RunEndEncodedScalar
    ):
        return _shown(value.value, room)
    if isinstance(value, pa.BinaryScalar):
        start = _start_of(value, room)
        return repr(start.decode(errors="ignore") if is_string(value.type) else start)
    if pa.types.is_interval(value.type):
        return str(value)
    unit = value.type.unit if pa.types.is_duration(value.type) else ""
    return f"{value.cast(pa.string())}{unit}"


def _nested(value: pa.Scalar, room: int) -> str:
    if isinstance(value, pa.StructScalar):
        text, end, items = "{", "}", ((f"{f.name}: ", value[n]) for n, f in enumerate(value.type))
    else:
        text, end, items = "[", "]", (("", item) for item in value.values)
    for number, (label, item) in enumerate(items):
        if len(text) > room:
            break
        text += ", " * bool(number) + label + _shown(item, max(room - len(text), 0))
    return text + end
