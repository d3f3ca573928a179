"""Seeded columns. Each row is a number that picks from a pool, which is all the oracle moves."""

import datetime
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Rng: TypeAlias = np.random.Generator
Ints: TypeAlias = NDArray[np.int64]
Dress: TypeAlias = Callable[[pa.Array], pa.Array]
NULL = -1
_POOL_ROWS = 300


def _as_it_is(array: pa.Array) -> pa.Array:
    return array


@dataclass(frozen=True)
class Column:
    pool: pa.Array
    picks: Ints
    pool_ranks: Ints | None = None
    """The place of each of the pool's values in key order. Equal keys share one."""
    dress: Dress = _as_it_is
    """Gives values a type that Arrow cannot `take`, or that has many forms."""

    @classmethod
    def of_integers(cls, values: Ints, is_null: NDArray[np.bool_] | bool = False) -> Self:
        pool, picks = np.unique(values, return_inverse=True)
        return cls(pa.array(pool), np.where(is_null, NULL, picks), np.arange(len(pool)))

    @property
    def ranks(self) -> Ints:
        assert self.pool_ranks is not None
        return np.append(self.pool_ranks, NULL)[self.picks]

    @property
    def integers(self) -> Ints:
        """With 0 for null."""
        return np.asarray(np.append(self.pool.to_numpy(), 0)[self.picks], np.int64)

    def take(self, rows: Ints) -> Self:
        return replace(self, picks=np.append(self.picks, NULL)[rows])

    def values(self, start: int = 0, stop: int | None = None) -> pa.Array:
        picks = self.picks[start:stop]
        return self.pool.take(pa.array(picks, mask=picks == NULL))


def key_pool(rng: Rng, kind: str, count: int) -> Column:
    """About this many different keys, built in ascending order, with the hard ones among them."""
    numbers = np.unique(rng.integers(-(2**40), 2**40, count))
    pool, dress = KEY_KINDS[kind](numbers)
    ranks = np.arange(len(pool))
    if kind == "float":  # The two zeros are equal, and so are the two NaNs.
        floats = pool.to_numpy()
        ranks = np.cumsum(np.append(0, (floats[1:] != floats[:-1]) & ~np.isnan(floats[:-1])))
    return Column(pool, np.empty(0, np.int64), ranks, dress)


def _float_keys(numbers: Ints) -> pa.Array:
    other_nan = np.array([-1], np.int64).view(np.float64)
    low, high = numbers[numbers < 0] / 7, numbers[numbers > 0] / 7
    parts: list[Any] = [[-np.inf], low, [-0.0, 0.0], high, [np.inf, np.nan], other_nan]
    return pa.array(np.concatenate(parts))


def _string_keys(numbers: Ints) -> pa.Array:
    digits = pc.utf8_lpad(pa.array(numbers + 2**40).cast(pa.string()), 13, "0")
    long = pc.binary_join_element_wise("b shares a prefix longer than a few words ", digits, "")
    return pa.concat_arrays([pa.array(["", "\0", "a", "a\0", "a\1"]), long, pa.array(["é"])])


def _long_keys(numbers: Ints) -> pa.Array:
    return pc.binary_join_element_wise("alike " * 30, _string_keys(numbers), "")


def _pair_keys(numbers: Ints) -> list[pa.Array]:
    return [pa.array(numbers >> 36), pa.array(numbers & (2**36 - 1))]


def _list_keys(numbers: Ints) -> pa.Array:
    items = np.column_stack([numbers >> 36, numbers & (2**36 - 1)]).ravel()
    return pa.ListArray.from_arrays(np.append(0, np.arange(len(numbers) + 1) * 2), items)


def _view(array: pa.Array) -> pa.Array:
    return array.cast(pa.string_view())


KEY_KINDS: dict[str, Callable[[Ints], tuple[pa.Array, Dress]]] = {
    "int": lambda n: (pa.array(np.concatenate([[-(2**63)], n, [2**63 - 1]])), _as_it_is),
    "small int": lambda n: (pa.array(np.unique(n % 256).astype(np.uint8)), _as_it_is),
    "float": lambda n: (_float_keys(n), _as_it_is),
    "timestamp": lambda n: (pa.array(n, pa.timestamp("us", "UTC")), _as_it_is),
    "string": lambda n: (_string_keys(n), _as_it_is),
    "long string": lambda n: (_long_keys(n[:2000]), _as_it_is),
    "string view": lambda n: (_string_keys(n), _view),
    "dictionary": lambda n: (_string_keys(n[:2000]), pc.dictionary_encode),
    "struct": lambda n: (pa.StructArray.from_arrays(_pair_keys(n), ["a", "b"]), _as_it_is),
    "list": lambda n: (_list_keys(n), _as_it_is),
}


def _some_null(rng: Rng, count: int) -> NDArray[np.bool_]:
    return rng.random(count) < float(rng.choice([0, 0.1, 0.9]))


def _lists(rng: Rng, count: int, longest: int, items: Callable[[int], pa.Array]) -> pa.Array:
    lengths, is_null = rng.integers(0, longest + 1, count), rng.random(count) < 0.1
    offsets = np.append(0, np.cumsum(lengths * ~is_null))
    return pa.ListArray.from_arrays(offsets, items(int(offsets[-1])), mask=pa.array(is_null))


def _any_floats(rng: Rng, count: int) -> pa.Array:
    """Every bit pattern, and numpy's NaN more often than chance would have it."""
    bits = np.where(rng.random(count) < 0.02, 0x7FC00000, rng.integers(0, 2**32, count))
    return pa.array(bits.astype(np.uint32).view(np.float32))


def _tokens(rng: Rng, count: int) -> pa.Array:
    values = rng.integers(-(2**62), 2**62, count) >> rng.integers(0, 63, count)
    return pa.array(values, mask=_some_null(rng, count))


def _text(rng: Rng, count: int, longest: int) -> pa.Array:
    return pa.array(
        [rng.bytes(size).hex() for size in rng.integers(0, longest // 2 + 1, count)], pa.string()
    )


def _events(rng: Rng, count: int) -> pa.Array:
    fields = {
        "at": _tokens(rng, count),
        "kind": _text(rng, count, 8),
        "seen": _flags(rng, count),
        "scores": _lists(rng, count, 4, lambda n: _any_floats(rng, n)),
    }
    mask = pa.array(rng.random(count) < 0.1)
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=mask)


def _maps(rng: Rng, count: int) -> pa.Array:
    offsets = np.append(0, np.cumsum(rng.integers(0, 8, count)))
    return pa.MapArray.from_arrays(offsets, _text(rng, offsets[-1], 12), _tokens(rng, offsets[-1]))


def _vectors(rng: Rng, size: int) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(_any_floats(rng, _POOL_ROWS * size), size)


def _tensor(array: pa.Array) -> pa.Array:
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [8, 8]), array)


def _rare_giants(rng: Rng) -> pa.Array:
    return pa.concat_arrays([_text(rng, _POOL_ROWS - 1, 20), _text(rng, 1, 300_000)])


def _flags(rng: Rng, count: int) -> pa.Array:
    return pa.array(rng.random(count) < 0.5, mask=_some_null(rng, count))


def _ranked(rng: Rng) -> tuple[pa.Array, Dress]:
    """An ordered dictionary, of which every batch has all the values."""
    levels = pa.array([f"level {number:034}" for number in rng.permutation(3000)])

    def dress(array: pa.Array) -> pa.Array:
        return pa.DictionaryArray.from_arrays(pc.index_in(array, levels), levels, ordered=True)

    return levels, dress


_DATES = [datetime.date(1900 + year, 1, 1) for year in range(_POOL_ROWS)]
PAYLOAD_KINDS: dict[str, Callable[[Rng], tuple[pa.Array, Dress]]] = {
    "float": lambda rng: (_any_floats(rng, _POOL_ROWS), _as_it_is),
    "bool": lambda rng: (pa.array([True, False]), _as_it_is),
    "null": lambda rng: (pa.nulls(1), _as_it_is),
    "date": lambda rng: (pa.array(_DATES), _as_it_is),
    "decimal": lambda rng: (pa.array([Decimal(7**n) / -100 for n in range(25)]), _as_it_is),
    "text": lambda rng: (_text(rng, _POOL_ROWS, 600), _as_it_is),
    "giants": lambda rng: (_rare_giants(rng), _as_it_is),
    "view": lambda rng: (_text(rng, _POOL_ROWS, 40), _view),
    "dictionary": lambda rng: (_text(rng, _POOL_ROWS, 200), pc.dictionary_encode),
    "embedding": lambda rng: (_vectors(rng, 300), _as_it_is),
    "tensor": lambda rng: (_vectors(rng, 64), _tensor),
    "tokens": lambda rng: (_lists(rng, _POOL_ROWS, 200, lambda n: _tokens(rng, n)), _as_it_is),
    "events": lambda rng: (_lists(rng, _POOL_ROWS, 12, lambda n: _events(rng, n)), _as_it_is),
    "map": lambda rng: (_maps(rng, _POOL_ROWS), _as_it_is),
    "ranked": _ranked,
    "nulls": lambda rng: (_lists(rng, _POOL_ROWS, 2000, pa.nulls), _as_it_is),
    "flags": lambda rng: (_lists(rng, _POOL_ROWS, 2000, lambda n: _flags(rng, n)), _as_it_is),
}
POOL_VARIANTS = 12
SKEWS = "uniform", "zipf", "hot", "sorted", "reversed"


@functools.cache
def payload_pool(kind: str, variant: int) -> tuple[pa.Array, Dress]:
    """Making one takes longer than a small case does, so cases share them."""
    return PAYLOAD_KINDS[kind](np.random.default_rng(variant))


def mean_bytes(pool: pa.Array) -> float:
    """A null or a flag in a list counts as a byte."""
    items = len(pool.values) if pa.types.is_list(pool.type) else 0
    return float(max(pool.nbytes, items) / len(pool))


def skewed_picks(rng: Rng, skew: str, pool_size: int, count: int) -> Ints:
    picks = rng.integers(0, pool_size, count)
    if skew == "zipf":
        picks = rng.permutation(pool_size)[np.minimum(rng.zipf(1.3, count), pool_size) - 1]
    elif skew == "hot":
        picks[rng.random(count) < 0.5] = rng.integers(pool_size)
    elif skew != "uniform":
        picks = np.sort(picks)[:: 1 if skew == "sorted" else -1]
    return np.where(rng.random(count) < rng.choice([0, 0, 0.05, 0.5]), NULL, picks)


def bare(array: pa.Array) -> pa.Array:
    """The same values in a form of which Arrow's equality compares every bit, and nothing else."""
    types, data_type = pa.types, array.type
    if isinstance(data_type, pa.BaseExtensionType):
        return bare(array.storage)
    if types.is_dictionary(data_type):
        return bare(array.dictionary_decode())
    if types.is_string(data_type) or types.is_string_view(data_type):
        return array.cast(pa.large_string())
    if types.is_floating(data_type):
        return array.view(pa.binary(data_type.byte_width))
    if types.is_struct(data_type):
        fields = [bare(field) for field in array.flatten()]
        names = [str(number) for number in range(len(fields))]
        return pa.StructArray.from_arrays(fields, names, mask=array.is_null()) if fields else array
    if types.is_map(data_type):
        return bare(array.view(pa.list_(data_type.field(0))))
    if (
        types.is_list(data_type)
        or types.is_large_list(data_type)
        or types.is_fixed_size_list(data_type)
    ):
        lengths = array.value_lengths().fill_null(0).to_numpy()
        offsets = pa.array(np.append(0, np.cumsum(lengths, dtype=np.int64)))
        return pa.LargeListArray.from_arrays(offsets, bare(array.flatten()), mask=array.is_null())
    return array


def in_parts(row_count: int, rows: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise([*range(0, row_count, rows), row_count]))
