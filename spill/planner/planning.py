"""The one way from a plan to what runs: rewrites, exchanges if there is a cluster, operators."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from spill.errors import check_choice
from spill.execution.exchange.receive import Receive
from spill.execution.operator import Operator, Transform
from spill.execution.program import Program
from spill.execution.scan import Scan
from spill.formats.spill.table import is_stored_lazily
from spill.logical import scan as logical
from spill.logical.names import SortKey
from spill.logical.node import Node
from spill.planner.detector import LAZY_MODES, OUTPUT, ROOMY, STORAGE
from spill.planner.distribution import Cluster, distribute
from spill.planner.leaving import leave_payload
from spill.planner.lowering import Lowering
from spill.planner.pushdown import push_down
from spill.planner.sharing import share_shuffles
from spill.planner.unused import drop_needless_sorts, drop_unseen_order, drop_unused_columns
from spill.runtime.policy import fits_unpacked
from spill.text import printable
from spill_rowformat.plain import PlainSchema, converter_of

REWRITES = drop_needless_sorts, push_down, drop_unused_columns


@dataclass(frozen=True)
class Blueprint:
    """A rewritten plan. Operators run once, so each run and each task builds its own."""

    root: Node
    schema: pa.Schema
    lazy: str
    stores_lazy_rows: bool
    order: Sequence[SortKey]

    def program(self) -> Program:
        return self._lowered(Lowering(self.lazy))

    def explain(self) -> str:
        """The operators, then what happens to each column and why."""
        steps = _steps(self._lowered(lowering := Lowering(self.lazy)).last, 0)
        fates = [
            (
                each.name,
                "in file" if each.was_left else "lazy" if each.was_packed else "eager",
                "; ".join(each.story) or "no operator holds it",
            )
            for each in lowering.columns
        ]
        fates += [(name, "dropped", "not needed, so never read") for name in lowering.unread]
        width = max((len(printable(name)) for name, _, _ in fates), default=0)
        table = (f"{printable(name):<{width}}  {fate:<7}  {why}" for name, fate, why in fates)
        return "\n".join(map(printable, [*steps, "", *table]))

    def _lowered(self, lowering: Lowering) -> Program:
        reader = STORAGE if self.stores_lazy_rows else OUTPUT
        plan = lowering.in_order(self.root, [reader] * len(self.schema))
        stored = [
            i
            for i, field in enumerate(self.schema)
            if self.stores_lazy_rows and is_stored_lazily(converter_of(field))
        ]
        plan.fetch(plan.columns)
        operator = plan.operator
        plan.arrange_output(stored)
        if stored and all(isinstance(each, Scan | Transform) for each in operator.walk()):
            operator = plan.operator  # The sink then gathers packed rows, and so more of them.
        schema = PlainSchema(self.schema, [column.converter for column in plan.columns])
        tasks = self.root.distribution.tasks
        rows, order = self.root.row_count, self.order
        return Program(operator, plan.operator, schema, rows, lowering.stages, tasks, order)


def make_blueprint(
    root: Node,
    *,
    lazy: str = "auto",
    ordered: bool = True,
    stores_lazy_rows: bool = False,
    cluster: Cluster | None = None,
    room_bytes: int = 0,
    rewrites: Sequence[Callable[[Node], Node]] = REWRITES,
) -> Blueprint:
    """`room_bytes` is its budget, if known. With no rewrites, every node runs as written."""
    check_choice("lazy", lazy, LAZY_MODES)
    node = root
    for rewrite in rewrites:
        node = rewrite(node)
    if rewrites:
        node = node if cluster else share_shuffles(node)
        node = drop_unseen_order(replace(node, is_order_seen=ordered))
    if cluster is not None:
        node = drop_unseen_order(
            replace(drop_unused_columns(distribute(node, cluster)), is_order_seen=False)
        )
    elif lazy == "auto":
        node = leave_payload(node, room_bytes) if rewrites else node
        lazy = ROOMY if room_bytes and _fits_unpacked(node, room_bytes) else lazy
    return Blueprint(node, root.schema, lazy, stores_lazy_rows, root.order)


def _fits_unpacked(root: Node, room_bytes: int) -> bool:
    """A plan that holds rows which may have grown, as a join's do, is not known to fit."""
    nodes = list(root.walk())
    holders = [node for node in nodes if node.holds_rows]
    if not holders or any(n.may_grow for h in holders for i in h.inputs for n in i.walk()):
        return False
    sizes = [node.decoded_bytes for node in nodes if isinstance(node, logical.Scan)]
    return None not in sizes and fits_unpacked(sum(filter(None, sizes)), room_bytes)


def _steps(operator: Operator, depth: int) -> Iterator[str]:
    if operator.label:
        yield "  " * depth + operator.label
    for each in [operator.send.root] if isinstance(operator, Receive) else operator.inputs:
        yield from _steps(each, depth + bool(operator.label))
