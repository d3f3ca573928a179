"""A shuffle of which only some places are wanted becomes a sort of just the rows that go there.

A row's place follows from the seed, its position and the number of rows, so no row need be read to
find it.
"""

from dataclasses import replace

from spill.batches.ranks import RankRange
from spill.logical.computing import Compute, Extension
from spill.logical.concat import Concat
from spill.logical.exploding import Explode
from spill.logical.join import Join
from spill.logical.names import SortKey
from spill.logical.node import Node
from spill.logical.ordering import Shuffle, Sort
from spill.logical.rows import Filter, Project, Slice
from spill.logical.scan import Scan
from spill.logical.sharing import Counted, Share
from spill.logical.spreading import Number
from spill.planner.unused import only, without_reordering

# Above this, picking rows out of the input costs more than the few others do.
_MOST_SHARE = 0.9
_CHEAP_TO_REPEAT = Project, Filter, Compute, Concat, Explode, Number, Slice, Join


def share_shuffles(node: Node) -> Node:
    """After limits have been pushed down."""
    match node:
        case Slice(input=Shuffle() as shuffle, rows=rows):
            shared = _share_of(shuffle, slice(rows.start, rows.stop, rows.step))
        case Shuffle(limit=int()):
            shared = _share_of(node, slice(None))
        case _:
            shared = None
    return shared or node.over(*map(share_shuffles, node.inputs))


def is_worth_counting(node: Node) -> bool:
    """Whether it ends in a shuffle, whose rows can be counted for less than holding them takes."""
    if isinstance(node, Project | Extension):
        return is_worth_counting(node.input)
    return isinstance(node, Shuffle) and all(
        each.source.row_count is not None
        if isinstance(each, Scan)
        else isinstance(each, _CHEAP_TO_REPEAT)
        for each in only(without_reordering(node), []).walk()
    )


def counted(node: Node, count: int) -> Node:
    """The count goes as far down as it holds, where a shuffle can use it."""
    match node:
        case Project() | Extension() | Shuffle(limit=None) | Sort(limit=None):
            return node.over(counted(node.input, count))
    return Counted((node,), count)


def _share_of(shuffle: Shuffle, wanted: slice) -> Node | None:
    count, width = shuffle.input.row_count, len(shuffle.schema)
    places = range(shuffle.row_count or 0)[wanted]
    if count is None or not 0 < len(places) <= _MOST_SHARE * count:
        return None
    ranked = _ranked(share_shuffles(shuffle.input), shuffle.seed, places)
    return Project.of(Sort((ranked,), [SortKey(width, False)]), range(width))


def _ranked(node: Node, seed: int, places: range) -> Node:
    """As a `Share` of it, but with the other rows dropped before any work is done on them."""
    match node:
        case Project():
            below = _ranked(node.input, seed, places)
            rank = len(node.input.schema)
            return Project((below,), [*node.columns, rank], [*node.names, below.schema[rank].name])
        case Extension():
            rank, whole = len(node.input.schema), node.over(_ranked(node.input, seed, places))
            return Project.of(whole, [*range(rank), *range(rank + 1, len(whole.schema)), rank])
        case Scan(source=source, stretch=range() as rows, conditions=[]) if (
            source.can_filter and places.step == 1 and len(source.schema) not in node.columns
        ):
            ranks = RankRange(seed, len(rows), places, rows.start)
            return replace(node, columns=[*node.columns, len(source.schema)], ranks=ranks)
    return Share((node,), seed, places)
