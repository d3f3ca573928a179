"""Which columns stay in their files, while an operator holds just their addresses."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from spill.formats.reading import Wanted
from spill.logical.grouping import Distinct
from spill.logical.node import Node
from spill.logical.scan import Scan
from spill.planner.lowering import can_read_again
from spill.runtime.policy import is_worth_leaving
from spill_rowformat.parts import storage_of
from spill_rowformat.plain import converter_of

_MAX_CANDIDATES = 32


def leave_payload(root: Node, room_bytes: int) -> Node:
    return _marked(root, [False] * len(root.schema), room_bytes)


def _marked(node: Node, is_held: Sequence[bool], room_bytes: int) -> Node:
    """`is_held` tells of each column whether an operator above holds it before any reads it."""
    if isinstance(node, Scan):
        probed = {position for condition in node.conditions for position in condition.columns}
        held = {p for p, flag in zip(node.columns, is_held, strict=True) if flag} - probed
        left = (p for p in _candidates(node, held) if _is_worth(node, p, room_bytes))
        return replace(node, left=frozenset(left))
    holds = node.holds_rows and not (isinstance(node, Distinct) and can_read_again(node.input))
    below = [[False] * len(each.schema) for each in node.inputs]
    if node.takes_addresses:
        for origin, flag in zip(node.origins, is_held, strict=True):
            if origin and origin.column not in node.reads[origin.input]:
                below[origin.input][origin.column] |= flag or holds
    return node.over(*(_marked(*pair, room_bytes) for pair in zip(node.inputs, below, strict=True)))


def _candidates(scan: Scan, held: set[int]) -> list[int]:
    """Each costs a look at a file, so of very many, lists go before strings."""
    types = {p: t for p, t in enumerate(scan.source.schema.types) if p in held}
    possible = (p for p, t in types.items() if not pa.types.is_primitive(t))
    return sorted(possible, key=lambda p: not storage_of(types[p]).num_fields)[:_MAX_CANDIDATES]


def _is_worth(scan: Scan, position: int, room_bytes: int) -> bool:
    source, field = scan.source, scan.source.schema.field(position)
    if scan.conditions and not scan.is_late:
        return False
    column = Wanted(position, field, converter_of(field), position in source.lazy_columns)
    nbytes = source.addressed_bytes(column)
    return nbytes > 0 and is_worth_leaving(nbytes, room_bytes)
