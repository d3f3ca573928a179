"""A plan as text: its steps, then what happens to each column and why."""

from spill.plan.node import Lowering, Node
from spill.text import printable


def explanation(root: Node, lowering: Lowering) -> str:
    steps = ["  " * depth + printable(node.describe()) for depth, node in root.walk()]
    fates = [
        (
            printable(column.name),
            "lazy" if column.was_packed else "eager",
            printable("; ".join(column.story)) or "no operator holds it",
        )
        for column in lowering.columns
    ]
    fates += [
        (printable(name), "dropped", "not needed, so never read") for name in lowering.dropped
    ]
    width = max((len(name) for name, _, _ in fates), default=0)
    return "\n".join([*steps, "", *(f"{n:<{width}}  {fate:<7}  {why}" for n, fate, why in fates)])
