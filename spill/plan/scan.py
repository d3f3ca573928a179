"""The leaves of a plan."""

from spill.operators.scan import Scan
from spill.plan.flow import Flow, Uses
from spill.plan.node import Lowering, Node
from spill.readers.sources import Source
from spill_rowformat.parts import schema_at
from spill_rowformat.plain import PlainSchema


class ScanNode(Node):
    def __init__(self, source: Source) -> None:
        super().__init__(source.schema)
        self.source = source

    @property
    def row_count(self) -> int | None:
        return self.source.row_count

    @property
    def expected_bytes(self) -> int | None:
        return self.source.stored_bytes

    def describe(self) -> str:
        rows = "" if self.row_count is None else f" ({self.row_count:,} rows)"
        return f"scan {self.source.description}{rows}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        positions = sorted(uses)
        lowering.dropped += [name for i, name in enumerate(self.schema.names) if i not in uses]
        columns = [lowering.new_column(self.schema.field(position)) for position in positions]
        forms = PlainSchema(schema_at(self.schema, positions), [column.form for column in columns])
        scan = Scan(self.source, positions, forms)
        return Flow(scan, list(columns), dict(zip(positions, columns, strict=True)))
