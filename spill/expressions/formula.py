"""A column that is computed from others."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from spill.errors import ExpressionError
from spill.expressions.from_arrow import described, from_arrow
from spill.expressions.movable import Movable, Written
from spill.expressions.sql.binding import bind_value
from spill.expressions.sql.types import BLOB, HUGEINT, TEXT
from spill.expressions.tree import Expression
from spill.text import abridged
from spill_rowformat.plain import plain_schema

# SQL computes in wider types than it gives.
_GIVEN_AS = {TEXT: pa.string(), BLOB: pa.binary(), HUGEINT: pa.decimal128(38)}


class Formula(Movable):
    def __init__(self, name: str, written: Written, schema: pa.Schema) -> None:
        self._origin, plain = (name, written, schema), plain_schema(schema).plain
        self._tree: Expression
        if isinstance(written, str):
            self._text, self._tree = written, bind_value(written, plain)
            self.field = pa.field(name, _given_as(self._tree.type))
        elif isinstance(written, pc.Expression):
            self._text, self._tree = described(written), from_arrow(written, plain)
            self.field = pa.field(name, self._tree.type)
        else:
            raise TypeError(
                f"a column is made from SQL text or a pyarrow.compute expression, not {written!r}"
            )
        self._places = {position: position for position in self._tree.columns}

    def __str__(self) -> str:
        return f"{self.field.name} = {abridged(self._text)}"

    def evaluate(self, batch: pa.RecordBatch) -> pa.Array:
        """On a batch of just its columns."""
        try:
            return self._tree.evaluate_typed(self._scope(batch)).cast(self.field.type)
        except pa.ArrowInvalid as error:
            raise ExpressionError(f"the column {self} fails on a row: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        """A tree holds functions, so it is made again."""
        return type(self), self._origin, {"_places": self._places}


def _given_as(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_list(data_type):
        return pa.list_(_given_as(data_type.value_type))
    return _GIVEN_AS.get(data_type, data_type)
