"""Rewrites that drop what nobody would notice: columns, order, and sorts of sorted rows."""

from collections.abc import Sequence
from dataclasses import replace

from spill.logical.computing import Extension
from spill.logical.concat import Concat
from spill.logical.exploding import Explode
from spill.logical.grouping import Aggregate
from spill.logical.names import SortKey
from spill.logical.node import Node, Places
from spill.logical.ordering import Shuffle, Sort
from spill.logical.rows import Filter, Project
from spill.logical.scan import Scan
from spill.logical.spreading import Exchange, Number, PartitionByValue
from spill_rowformat.parts import schema_at


def drop_needless_sorts(node: Node) -> Node:
    node = node.over(*map(drop_needless_sorts, node.inputs))
    match node:
        case Sort(keys=keys, limit=None) if list(keys) == list(node.input.order[: len(keys)]):
            return node.input
        case PartitionByValue(input=Sort(limit=None) | Shuffle(limit=None) as before):
            return node.over(_by_keys_first(before, node.keys))
    return node


def _by_keys_first(node: Sort | Shuffle, keys: Sequence[int]) -> Node:
    """One sort then does for both the partitions and the order within them."""
    first = [SortKey(key, False) for key in keys]
    if isinstance(node, Sort):
        return replace(node, keys=[*first, *(key for key in node.keys if key.column not in keys)])
    count = len(node.schema)
    ranked = Sort((Number((node.input,), node.seed),), [*first, SortKey(count, False)])
    return Project.of(ranked, range(count))


def without_reordering(node: Node) -> Node:
    """For those who only count its rows."""
    match node:
        case Sort(limit=None) | Shuffle(limit=None):
            return without_reordering(node.input)
        case Project() | Extension() | Filter() | Explode() | Concat():
            return node.over(*map(without_reordering, node.inputs))
    return node


def drop_unseen_order(node: Node) -> Node:
    """Passes down what the root says of its own order."""
    pairs = zip(node.inputs, node.shows_order, strict=True)
    return node.over(
        *(drop_unseen_order(replace(each, is_order_seen=is_seen)) for each, is_seen in pairs)
    )


def drop_unused_columns(node: Node) -> Node:
    return only(node, range(len(node.schema)))


def only(node: Node, columns: Sequence[int]) -> Node:
    """Just these columns, and below them only those that they need."""
    narrowed, places = _narrowed(node, sorted(set(columns)))
    wanted = [places[column] for column in columns]
    return narrowed if wanted == list(range(len(narrowed.schema))) else Project.of(narrowed, wanted)


def _narrowed(node: Node, used: Sequence[int]) -> tuple[Node, Places]:
    """A node that has these columns, and perhaps its keys too; and where they are in it."""
    in_turn = _in_turn(used)
    match node:
        case Scan():
            return replace(node, columns=[node.columns[column] for column in used]), in_turn
        case Exchange(received=[*received]):
            return replace(node, received=[received[column] for column in used]), in_turn
        case Project():
            below = [node.columns[column] for column in used]
            inner, places = _narrowed(node.input, sorted(below))
            names = [node.names[column] for column in used]
            return Project((inner,), [places[column] for column in below], names), in_turn
        case Number() if len(node.input.schema) not in used:
            return _narrowed(node.input, used)
        case Extension():
            return _narrowed_extension(node, used)
        case Concat():
            return _narrowed_concat(node, used), in_turn
        case Aggregate():
            kept = sorted({*range(len(node.keys)), *used})
            own = [node.aggregations[column - len(node.keys)] for column in kept[len(node.keys) :]]
            node = replace(node, aggregations=own)
            return _over_only(node, [{*node.reads[0], *node.columns_of(bool)}]), _in_turn(kept)

    return _narrowed_by_origins(node, used)


def _narrowed_extension(node: Extension, used: Sequence[int]) -> tuple[Node, Places]:
    count = len(node.input.schema)
    if not (added := [column - count for column in used if column >= count]):
        return _narrowed(node.input, used)
    node, kept = node.adding_only(added)
    now = _in_turn([*range(count), *(count + index for index in kept)])
    narrowed, places = _narrowed_by_origins(node, [now[column] for column in used])
    return narrowed, {column: places[now[column]] for column in used}


def _narrowed_concat(node: Concat, used: Sequence[int]) -> Node:
    inputs, places = [], []
    for side, own in zip(node.inputs, node.places, strict=True):
        present = {column: place for column in used if (place := own[column]) is not None}
        inputs.append(only(side, list(present.values())))
        places.append(list(map(_in_turn(list(present)).get, used)))
    return replace(node, inputs=tuple(inputs), common=schema_at(node.common, used), places=places)


def _narrowed_by_origins(node: Node, used: Sequence[int]) -> tuple[Node, Places]:
    in_turn = _in_turn(used)
    needed, origins = [set(each) for each in node.reads], node.origins
    for origin in filter(None, (origins[column] for column in used)):
        needed[origin.input].add(origin.column)
    narrowed = _over_only(node, needed)
    # Columns that the node makes itself stay, and all keep their order.
    places = _in_turn([c for c, o in enumerate(origins) if not o or o.column in needed[o.input]])
    if isinstance(narrowed, Exchange):
        return replace(narrowed, received=[places[column] for column in used]), in_turn
    return narrowed, places


def _over_only(node: Node, needed: Sequence[set[int]]) -> Node:
    columns = list(map(sorted, needed))
    inputs = map(only, node.inputs, columns)
    return node.renumbered(list(map(_in_turn, columns))).over(*inputs)


def _in_turn(columns: Sequence[int]) -> Places:
    return {column: place for place, column in enumerate(columns)}
