"""How many bytes of Arrow buffers each row takes, so that batches can be cut by size."""

import numpy as np
import pyarrow as pa

from spill_kernels import Int64s, helper, kernel
from spill_rowformat.type_tree import (
    BoundBatch,
    Kind,
    TypeNode,
    TypeTree,
    first_child,
    item_range,
    next_sibling,
)


@helper
def range_bytes(node: TypeNode, start: int, stop: int) -> int:
    """The size of some values of a node that is not primitive."""
    if start == stop:
        return 0
    total = (stop - start) * node.width
    start, stop = item_range(node, start, stop)
    if node.kind == Kind.BINARY:
        return total + stop - start
    child = first_child(node)
    for _ in range(node.children):
        if child.kind < Kind.BINARY:
            total += max(child.width, 1) * (stop - start)
        else:
            total += range_bytes(child, start, stop)
        child = next_sibling(child)
    return total


@kernel
def _measure_rows(root: TypeNode, out: Int64s) -> None:
    for row in range(root.length):
        out[row] = range_bytes(root, row, row + 1)


@kernel
def _measure_batch(root: TypeNode) -> int:
    return range_bytes(root, 0, root.length)


def bound_bytes(bound: BoundBatch) -> int:
    """The sum of the batch's `row_sizes`."""
    return _measure_batch(bound.root)


def row_sizes(batch: pa.RecordBatch) -> Int64s:
    """For a batch of plain types. A bit counts as a byte, and validity as nothing."""
    bound = TypeTree(batch.schema).bind(batch)
    sizes = np.empty(batch.num_rows, np.int64)
    _measure_rows(bound.root, sizes)
    return sizes
