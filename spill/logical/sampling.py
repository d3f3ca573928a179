"""Samples and splits: filters on a number that looks random, and that a seed fixes for ever."""

import itertools
import math
import operator
from collections.abc import Sequence

import pyarrow as pa

from spill.errors import PlanError
from spill.expressions.predicate import Predicate
from spill.logical.node import Node
from spill.logical.rows import Filter, Project
from spill.logical.spreading import Number
from spill_rowformat.parts import schema_at

_DRAWS = 2**64


def sample(node: Node, fraction: float, seed: int, keys: Sequence[int] | None) -> Node:
    if not 0 <= fraction <= 1:
        raise PlanError(f"a sample's fraction must be from 0 to 1, not {fraction}")
    return _drawn(node, range(int(fraction * _DRAWS)), 2 * operator.index(seed), keys)


def split(
    node: Node, fractions: Sequence[float], seed: int, keys: Sequence[int] | None
) -> list[Node]:
    """Its draws are not those of a sample with the same seed, or they would all be low ones."""
    if min(fractions, default=-1) < 0 or not math.isclose(math.fsum(fractions), 1, rel_tol=1e-6):
        raise PlanError(f"a split's fractions must be 0 or more, and add up to 1: {fractions}")
    starts = (int(math.fsum(fractions[:count]) * _DRAWS) for count in range(len(fractions)))
    sides = itertools.starmap(range, itertools.pairwise([*starts, _DRAWS]))
    return [_drawn(node, draws, 2 * operator.index(seed) + 1, keys) for draws in sides]


def _drawn(node: Node, draws: range, salt: int, keys: Sequence[int] | None) -> Node:
    test, salt = f"BETWEEN {draws.start} AND {draws.stop - 1}", (salt + 2**63) % _DRAWS - 2**63
    if keys is None:
        ranked, count = Number((node,), salt), len(node.schema)
        predicate = Predicate(f"rank {test}", pa.schema([ranked.schema[count]])).moved([count])
        return Project.of(Filter((ranked,), predicate), range(count))
    if not keys:
        raise PlanError("by needs at least one column")
    schema = schema_at(node.schema, keys)
    names = ", ".join('"{}"'.format(name.replace('"', '""')) for name in schema.names)
    return Filter((node,), Predicate(f"stable_hash({names}, {salt}) {test}", schema).moved(keys))
