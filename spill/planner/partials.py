"""A grouping in two halves, so that each task reduces its own rows before an exchange."""

from dataclasses import replace
from typing import NamedTuple

from spill.logical.aggregates import Aggregation
from spill.logical.grouping import Aggregate, has_floats


class Halves(NamedTuple):
    """Neither has its input yet. The partial's first columns are the keys of the final."""

    partial: Aggregate
    final: Aggregate
    has_more_keys: bool
    """Whether one task may give several partial rows for a group."""


def halves_of(node: Aggregate, is_in_order: bool) -> Halves | None:
    """None if nothing would be saved, or if an aggregate would lose the order that it needs."""
    counted = node.columns_of(lambda each: each.function == "count_distinct")
    keys = list(dict.fromkeys([*node.keys, *counted]))
    has_more_keys = len(keys) > len(node.keys)
    if any(each.function == "list" and not each.end for each in node.aggregations):
        return None
    if (has_more_keys or not is_in_order) and _needs_every_position(node):
        return None
    partials: list[Aggregation] = []
    finals = []
    for each in node.aggregations:
        if each.function == "count_distinct" and each.column is not None:
            finals.append(replace(each, column=keys.index(each.column)))
            continue
        # A value that was picked is its own state.
        first, last = ("whole", "whole") if each.picks_a_value else ("partial", "final")
        finals.append(replace(each, column=len(keys) + len(partials), order_by=(), phase=last))
        partials.append(replace(each, phase=first))
    partial = replace(node, keys=keys, aggregations=partials)
    final = replace(node, keys=range(len(node.keys)), aggregations=finals)
    return Halves(partial, final, has_more_keys)


def _needs_every_position(node: Aggregate) -> bool:
    """Partial rows that interleave can be ordered only by where each began."""
    extremes = node.columns_of(lambda each: each.function in ("min", "max"))
    is_late = any(each.function in ("last", "list") for each in node.aggregations)
    return is_late or has_floats(node.input.schema, extremes)
