"""A pyarrow expression, bound to the columns that it reads."""

import functools
import pickle
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.errors import PlanError
from spill.expressions import Term, evaluate, parse
from spill.text import no_such_column
from spill_rowformat.jit import Int64s
from spill_rowformat.parts import batch_of, empty_batch, schema_at
from spill_rowformat.plain import plain_schema


class Predicate:
    """Evaluated on plain types, for which Arrow has the most functions."""

    def __init__(self, expression: pc.Expression, schema: pa.Schema) -> None:
        if not isinstance(expression, pc.Expression):
            raise TypeError(f"a filter is a pyarrow.compute expression, not {expression!r}")
        self.expression = expression
        plain = plain_schema(schema).plain
        try:
            result = self._evaluate(empty_batch(plain))
        except pa.ArrowException as error:
            reason = str(error).partition("\n")[0]
            if missing := re.match(r"No match for FieldRef\.Name\((.*?)\) in ", reason):
                reason = no_such_column(schema.names, missing[1])
            raise PlanError(f"the filter {expression} does not fit the columns: {reason}") from None
        if not (pa.types.is_boolean(result.type) or pa.types.is_null(result.type)):
            raise PlanError(f"the filter {expression} gives {result.type}, not true or false")
        everything = range(len(schema))
        self.columns = list(self._needed(plain, everything) if self._uses_names() else everything)
        self.schema = schema_at(plain, self.columns)

    @functools.cached_property
    def term(self) -> Term:
        return parse(self.expression)

    def matches(self, batch: pa.RecordBatch) -> Int64s:
        """The rows for which it is true, in a batch of just its columns, in plain types."""
        result = self._evaluate(batch_of(self.schema, batch.columns, batch.num_rows))
        return np.flatnonzero(result.cast(pa.bool_()).fill_null(False).to_numpy())

    def _evaluate(self, batch: pa.RecordBatch) -> pa.ChunkedArray:
        return evaluate([self.expression], pa.table(batch)).column(0)

    def _uses_names(self) -> bool:
        """Arrow refuses to pickle an expression that refers to a column by its position."""
        try:
            pickle.dumps(self.expression)
        except pa.ArrowException:
            return False
        return True

    def _needed(self, schema: pa.Schema, suspects: range) -> Iterator[int]:
        """An expression does not list its columns, so find those without which it fails."""
        others = (index for index in range(len(schema)) if index not in suspects)
        try:
            self._evaluate(empty_batch(schema_at(schema, others)))
        except pa.ArrowException:
            if len(suspects) == 1:
                yield suspects[0]
            else:
                yield from self._needed(schema, suspects[: len(suspects) // 2])
                yield from self._needed(schema, suspects[len(suspects) // 2 :])
