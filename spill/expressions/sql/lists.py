"""SQL's list functions. Positions count from 1, and negative ones from the end."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.expressions.sql.numbers import from_numpy, only, to_numpy
from spill_kernels import Int64s
from spill_rowformat.plain.converter import running_totals


def _parts(lists: pa.Array) -> tuple[Int64s, pa.Array]:
    """The offsets from zero, and the items. A null list has none."""
    sizes = to_numpy(pc.list_value_length(lists)).astype(np.int64)
    return running_totals(sizes), pc.list_flatten(lists)


def _assembled(offsets: Int64s, items: pa.Array, like: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=like.is_null())


def entries(maps: pa.Array) -> pa.Array:
    return maps.cast(pa.list_(maps.type.field(0)))


def mapped(change: Callable[[pa.Array], pa.Array], lists: pa.Array) -> pa.Array:
    offsets, items = _parts(lists)
    return _assembled(offsets, change(items), lists)


def of(*columns: pa.Array) -> pa.Array:
    rows, width = len(columns[0]), len(columns)
    order = np.arange(rows * width).reshape(width, rows).T.ravel()
    offsets = pa.array(np.arange(rows + 1) * width, pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.concat_arrays(columns).take(order))


def element(lists: pa.Array, index: pa.Array | int) -> pa.Array:
    offsets, items = _parts(lists)
    numbers = to_numpy(index).astype(np.int64) if isinstance(index, pa.Array) else np.int64(index)
    places = np.where(numbers > 0, offsets[:-1] + (numbers - 1), offsets[1:] + numbers)
    return items.take(pa.array(places, mask=(places < offsets[:-1]) | (places >= offsets[1:])))


def sliced(lists: pa.Array, first: pa.Array, last: pa.Array) -> pa.Array:
    offsets, items = _parts(lists)
    sizes, low, high = np.diff(offsets), *(to_numpy(end).astype(np.int64) for end in (first, last))
    starts = np.clip(np.where(low < 0, sizes + low, low - 1), 0, sizes)
    stops = np.clip(np.where(high < 0, sizes + high + 1, high), starts, sizes)
    like = from_numpy(sizes, lists, first, last)
    kept = running_totals(sizes := (stops - starts) * like.is_valid().to_numpy(False))
    places = np.arange(kept[-1]) + (offsets[:-1] + starts - kept[:-1]).repeat(sizes)
    return _assembled(kept, items.take(places), like)


def contains(
    is_equal: Callable[[pa.Array, pa.Array], pa.Array], lists: pa.Array, wanted: pa.Array
) -> pa.Array:
    offsets, items = _parts(lists)
    rows = np.arange(len(lists)).repeat(np.diff(offsets))
    found = np.zeros(len(lists), np.bool_)
    found[rows[is_equal(items, wanted.take(rows)).fill_null(False).to_numpy(False)]] = True
    is_known = pc.or_(wanted.is_valid(), pa.array(np.diff(offsets) == 0))
    return only(from_numpy(found, lists), is_known)


def to_string(lists: pa.Array, separator: str) -> pa.Array:
    """Nulls are left out, and a list of only nulls gives null."""
    offsets, items = _parts(lists)
    kept = running_totals(items.is_valid().to_numpy(False).astype(np.int64))[offsets]
    text = pc.binary_join(
        _assembled(kept, items.drop_null(), lists), pa.scalar(separator, items.type)
    )
    return pc.if_else(pa.array((np.diff(kept) == 0) & (np.diff(offsets) > 0)), None, text)
