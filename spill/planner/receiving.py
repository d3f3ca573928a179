"""The operators at the receiving end of an exchange."""

from collections.abc import Sequence
from dataclasses import replace

from spill.execution.exchange.receive import Receive
from spill.execution.exchange.stages import Send
from spill.logical.join import Join
from spill.logical.spreading import Exchange
from spill.planner.detector import Bundle, PartialPlan, Slot, columns_in


def received(node: Exchange, send: Send, sent: PartialPlan, is_first: bool) -> PartialPlan:
    """Only the first to receive some columns adds to their stories."""
    every = (
        c for s in sent.slots for c in (s.contents if isinstance(s, Bundle) else columns_in(s))
    )
    own = {column: column if is_first else replace(column, story=[]) for column in every}
    columns = [own[sent.columns[column]] for column in node.columns]
    places, slots = [], list[Slot]()
    for place, slot in enumerate(sent.slots):
        if live := [own[column] for column in columns_in(slot) if own[column] in columns]:
            places.append(place)
            slots.append(
                Bundle([own[c] for c in slot.contents], live)
                if isinstance(slot, Bundle)
                else live[0]
            )
    plan = PartialPlan(Receive(send, places), slots, columns)
    plan.operator.label = node.describe()
    return plan


def share_hot_keys(node: Join, sides: Sequence[PartialPlan]) -> None:
    """The exchanges of a join that may be divided must agree on how."""
    if node.divided_sides:
        ends = [
            each for side in sides for each in side.operator.walk() if isinstance(each, Receive)
        ]
        for end in ends:
            end.share_hot_keys([each.send for each in ends], node.divided_sides)
