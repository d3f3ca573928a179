"""pyarrow expressions: their values, and their structure, which pyarrow shows only by pickling."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from spill.flatbuffers import Table


class Call(NamedTuple):
    function: str
    arguments: list["Term"]
    options: pa.StructScalar | None


# A call, a column's name, a literal, or None for anything else.
Term: TypeAlias = Call | str | pa.Scalar | None

_FOOTER_SCHEMA, _SCHEMA_METADATA, _KEY, _VALUE = 1, 2, 0, 1


def evaluate(expressions: Sequence[pc.Expression], table: pa.Table) -> pa.Table:
    from pyarrow import acero  # It takes time and memory, which plans without a filter save.

    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("project", acero.ProjectNodeOptions(list(expressions))),
    ]
    return acero.Declaration.from_sequence(steps).to_table(use_threads=False)


def parse(expression: pc.Expression) -> Term:
    """A pickled expression is an IPC file. Its schema's metadata lists the terms in prefix order,
    and its one row holds the literals and options. If that should change, the result is None."""
    try:
        (data,) = expression.__reduce__()[1]
        row = pa.ipc.open_file(data).get_batch(0)
        tokens = _metadata(data.to_pybytes())
        return _term(next(tokens), tokens, row)
    except (
        pa.ArrowException,
        ValueError,
        LookupError,
        StopIteration,
        struct.error,
        RecursionError,
    ):
        return None


def _metadata(file: bytes) -> Iterator[tuple[str, str]]:
    """pyarrow gives metadata as a dict, which would lose the repeated keys."""
    end = len(file) - len(b"ARROW1") - 4
    footer = Table(file[end - int.from_bytes(file[end : end + 4], "little") : end])
    for pair in footer.table(_FOOTER_SCHEMA).tables(_SCHEMA_METADATA):
        yield pair.text(_KEY), pair.text(_VALUE)


def _term(token: tuple[str, str], rest: Iterator[tuple[str, str]], row: pa.RecordBatch) -> Any:
    match token:
        case "field_ref", name:
            return name
        case "literal" | "options", column:
            return row.column(int(column))[0]
        case "nested_field_ref", count:
            for _ in range(int(count)):
                _term(next(rest), rest, row)
            return None
        case "call", function:
            arguments, options = [], None
            while (token := next(rest))[0] != "end":
                if token[0] == "options":
                    options = _term(token, rest, row)
                else:
                    arguments.append(_term(token, rest, row))
            return Call(function, arguments, options)
    raise ValueError(f"the unknown term {token}")
