"""Decides who reads each of a query's inputs, and what is packed, and puts that into its plan."""

from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import StructField

from spill.runtime.options import RunOptions
from spill.spark import jvm
from spill.spark.conditions import Condition
from spill.spark.detector import MEETS_ANOTHER, Column, conditions_at, follow_columns
from spill.spark.inputs import Input
from spill.spark.scanning import scanned
from spill.spark.steps import Step, asks_for_files, step_of
from spill.spark.types import arrow_field
from spill.text import aligned, printable
from spill_rowformat.errors import UnsupportedTypeError


class Rewrite:
    def __init__(
        self, catalyst: jvm.Catalyst, frame: DataFrame, inputs: Sequence[Input], mode: str
    ) -> None:
        self._catalyst, self.plain, self.inputs = catalyst, frame, inputs
        self._plans = [(jvm.plan_of(each.frame), each) for each in inputs]
        self._sources: dict[Step, Input] = {}
        inlined = catalyst.with_clauses_inlined(frame)
        self._root = self._step(jvm.plan_of(inlined))
        conditions = dict(conditions_at(self._root))
        self._uses = {
            step: _Use(self._sources[step], step, columns, conditions[step])
            for step, columns in follow_columns(self._root, self._sources).items()
        }
        objection = _objection(frame, self._root, mode)
        held = jvm.held_ids(inlined) if mode == "auto" and not objection else None
        for use in self._uses.values():
            use.decide(objection, held)

    @property
    def packed_positions(self) -> frozenset[int]:
        """In the result."""
        packed = (use.columns[index] for use in self._uses.values() for index in use.packed)
        return frozenset(position for column in packed for position in column.positions)

    def frame(self, options: RunOptions) -> DataFrame:
        plan = self._rebuilt(self._root, options)
        return self.plain if plan is None else self._catalyst.frame_of(plan)

    def explain(self) -> str:
        return "\n\n".join("\n".join(use.lines()) for use in self._uses.values())

    def _step(self, node: jvm.Proxy) -> Step:
        for plan, source in self._plans:
            if plan.nodeName() == node.nodeName() and plan.sameResult(node):
                self._sources[step := Step(node, (), jvm.ids(node.output()))] = source
                return step
        return step_of(node, list(map(self._step, jvm.items(node.children()))))

    def _rebuilt(self, step: Step, options: RunOptions) -> jvm.Proxy | None:
        """None if it stays as it is."""
        if use := self._uses.get(step):
            return use.plan(self._catalyst, options) if use.is_read_by_spill else None
        children = [self._rebuilt(each, options) for each in step.inputs]
        if all(each is None for each in children):
            return None
        pairs = zip(children, step.inputs, strict=True)
        return self._catalyst.over(
            step.node, [old.node if new is None else new for new, old in pairs]
        )


class _Use:
    """One scan of an input. A self-join has two."""

    def __init__(
        self, source: Input, step: Step, columns: Sequence[Column], conditions: Sequence[Condition]
    ) -> None:
        self._source, self._step, self.columns = source, step, columns
        self._needed = [index for index, column in enumerate(columns) if column.is_needed]
        self._conditions = [(step.output.index(each.column), each) for each in conditions]

    def decide(self, objection: str | None, held: Collection[int] | None) -> None:
        """With `held`, it packs only where that pays."""
        doubt = objection or self._source.doubt(self._needed)
        for column, field in zip(self.columns, self._source.schema, strict=True):
            column.why_eager = _reason_to_stay_eager(column, field, held) or (
                doubt and f"not packed, as {doubt}"
            )

    @property
    def packed(self) -> list[int]:
        return [index for index, column in enumerate(self.columns) if column.is_packed]

    @property
    def is_read_by_spill(self) -> bool:
        return bool(self.packed) or not self._source.can_spark_read

    def plan(self, catalyst: jvm.Catalyst, options: RunOptions) -> jvm.Proxy:
        plan, _ = self._source.filtered(self._conditions)
        # Rows cannot come from Python without a column.
        needed = self._needed or [min(range(len(self.columns)), key=self._is_nested)]
        frame = scanned(catalyst, plan, self._source.schema, needed, self.packed, options)
        return catalyst.in_place_of(self._step.node, frame)

    def lines(self) -> Iterator[str]:
        conditions = self._source.filtered(self._conditions)[1] if self.is_read_by_spill else []
        reader = "spill" if self.is_read_by_spill else "Spark"
        where = "".join(f", where {each}" for each in conditions)
        yield printable(f"{self._source.name}: read by {reader}{where}")
        names = self._source.schema.names
        fates = ((name, *_fate(column)) for name, column in zip(names, self.columns, strict=True))
        yield from (f"  {line}" for line in aligned(fates))

    def _is_nested(self, column: int) -> bool:
        return _is_nested(self._source.schema[column])


def _objection(frame: DataFrame, root: Step, mode: str) -> str | None:
    """To packing any column at all."""
    if mode == "never":
        return "lazy is never"
    if any(map(asks_for_files, root.walk())):
        return "the query asks which file a row is from"
    if jvm.is_cached(frame):
        return "Spark has part of the query cached"
    try:
        list(map(arrow_field, frame.schema))
    except UnsupportedTypeError as error:
        return str(error)
    return None


def _reason_to_stay_eager(
    column: Column, field: StructField, held: Collection[int] | None
) -> str | None:
    if column.reader:
        return column.reader
    if not column.is_carried:
        return "does not reach the result"
    if not _is_nested(field):
        return "not nested"
    if held is not None and not column.is_among(held):
        return "not packed, as no shuffle or sort holds it"
    return None


def _is_nested(field: StructField) -> bool:
    try:
        return bool(pa.types.is_nested(arrow_field(field).type))
    except UnsupportedTypeError:
        return False


def _fate(column: Column) -> tuple[str, str]:
    if column.is_packed:
        return "lazy", "only carried, so packed as it is read and decoded at the end"
    if not column.is_needed:
        return "dropped", "not needed, so never read"
    return "eager", column.why_eager or MEETS_ANOTHER
