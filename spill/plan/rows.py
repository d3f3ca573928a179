"""Steps that choose columns or rows, and hold nothing."""

from collections.abc import Mapping, Sequence

from spill import metadata
from spill.errors import PlanError
from spill.operators.rows import Filter
from spill.plan.flow import Flow, Uses
from spill.plan.node import Lowering, Node, column_index
from spill.predicates import Predicate


class ProjectNode(Node):
    def __init__(self, source: Node, columns: Sequence[int], names: Sequence[str]) -> None:
        fields = [
            source.schema.field(i).with_name(name) for i, name in zip(columns, names, strict=True)
        ]
        super().__init__(
            metadata.described(fields, metadata.Origin(source.schema, columns)), source
        )
        self.columns = list(columns)

    @property
    def row_count(self) -> int | None:
        return self.inputs[0].row_count

    @property
    def unique_columns(self) -> set[int] | None:
        unique = self.inputs[0].unique_columns
        return (
            set(map(self.columns.index, unique)) if unique and unique <= set(self.columns) else None
        )

    def limited(self, count: int) -> Node | None:
        source = self.inputs[0].limited(count)
        return source and ProjectNode(source, self.columns, self.schema.names)

    def sliced(self, rows: range) -> Node | None:
        source = self.inputs[0].sliced(rows)
        return source and ProjectNode(source, self.columns, self.schema.names)

    def filtered(self, predicate: Predicate, columns: Sequence[int]) -> Node | None:
        source = self.inputs[0].filtered(predicate, [self.columns[index] for index in columns])
        return source and ProjectNode(source, self.columns, self.schema.names)

    def describe(self) -> str:
        pairs = zip(
            (self.inputs[0].schema.names[i] for i in self.columns), self.schema.names, strict=True
        )
        return "select " + ", ".join(old if old == new else f"{old} as {new}" for old, new in pairs)

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        below = {self.columns[position]: reader for position, reader in uses.items()}
        flow = self.inputs[0].lower(lowering, below, ordered)
        flow.columns = {position: flow.columns[self.columns[position]] for position in uses}
        return flow


def renamed(source: Node, new_names: Mapping[str, str]) -> ProjectNode:
    names = source.schema.names
    for old, new in new_names.items():
        names[column_index(source.schema, old)] = new
    if taken := [name for name in new_names.values() if names.count(name) > 1]:
        raise PlanError(f"two columns would be named {taken[0]!r}")
    return ProjectNode(source, range(len(names)), names)


class FilterNode(Node):
    def __init__(self, source: Node, predicate: Predicate) -> None:
        super().__init__(metadata.of_some_rows(source.schema), source)
        self.predicate = predicate

    @property
    def unique_columns(self) -> set[int] | None:
        return self.inputs[0].unique_columns

    def describe(self) -> str:
        return f"filter {self.predicate.expression}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        read = self.predicate.columns
        flow = self.inputs[0].lower(lowering, {**uses, **dict.fromkeys(read, self)}, ordered)
        columns = flow.read(read, "filter")
        flow.operator = Filter(flow.operator, self.predicate, columns)
        flow.keep(uses)
        return flow
