"""Rewrites that move filters and limits towards the scans. Rows and their order stay the same."""

import functools
import sys
from dataclasses import replace

from spill.expressions.predicate import Predicate
from spill.logical.computing import Extension
from spill.logical.concat import Concat
from spill.logical.exploding import Explode
from spill.logical.grouping import Aggregate, Distinct, GroupHead, has_floats
from spill.logical.join import Join
from spill.logical.node import Node, Places
from spill.logical.ordering import Shuffle, Sort
from spill.logical.rows import Filter, Project, Slice
from spill.logical.scan import Scan


def push_down(node: Node) -> Node:
    """Filters and limits each make way for the other, so both move in one pass from the leaves."""
    node = node.over(*map(push_down, node.inputs))
    match node:
        case Filter():
            return filtered(node.input, node.predicate)
        case Slice():
            return sliced(node.input, node.rows)
    return node


def filtered(node: Node, predicate: Predicate) -> Node:
    if isinstance(node, Scan) and node.source.can_filter:
        return replace(node, conditions=[*node.conditions, predicate.moved(node.columns)])
    if isinstance(node, Concat):
        return _filtered_concat(node, predicate)
    inputs, rest = list(node.inputs), predicate
    for side in range(len(inputs)):
        places = {
            column: origin.column
            for column, origin in enumerate(node.origins)
            if origin and origin.input == side
        }
        passing, others = rest.split(functools.partial(_may_pass, node, side, places))
        if passing:
            inputs[side] = filtered(inputs[side], passing.moved(places))
        if others is None:
            return node.over(*inputs)
        rest = others
    return Filter((node.over(*inputs),), rest)


def _filtered_concat(node: Concat, predicate: Predicate) -> Node:
    sides = [node.unchanged(side) for side in range(len(node.inputs))]
    shared = set.intersection(*map(set, sides))
    passing, others = predicate.split(lambda term: shared.issuperset(term.columns))
    if passing:
        node = node.over(*map(filtered, node.inputs, map(passing.moved, sides)))
    return Filter((node,), others) if others else node


def _may_pass(node: Node, side: int, places: Places, term: Predicate) -> bool:
    if not all(column in places for column in term.columns):
        return False
    match node:
        case Project() | Extension() | Sort(limit=None):
            return True
        case Filter() | Explode():
            return not term.can_fail
        case Join(how=how):
            is_never_padded = how not in (("right", "full"), ("left", "full"))[side]
            return is_never_padded and not term.can_fail
        case Distinct(keys=keys) | Aggregate(keys=keys) | GroupHead(keys=keys):
            read = term.moved(places).columns
            return set(read) <= set(keys) and not has_floats(node.input.schema, read)
    return False


def sliced(node: Node, rows: range) -> Node:
    """A scan reads only these rows, and a sort or a shuffle holds none that come after them."""
    match node:
        case Project() | Extension():
            return node.over(sliced(node.input, rows))
        case Scan(stretch=range() as own) if (
            node.source.can_filter and not (node.conditions or node.splits) and rows.step == 1
        ):
            return replace(node, rows=node.rows.clipped(own[rows.start : rows.stop]))
        case Sort(limit=limit) | Shuffle(limit=limit) if rows.stop < sys.maxsize:
            node = replace(node, limit=rows.stop if limit is None else min(limit, rows.stop))
            if (rows.start, rows.step) == (0, 1):
                return node
    return Slice((node,), rows)
