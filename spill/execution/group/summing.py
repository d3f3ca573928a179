"""Counts, sums and means, of numbers and of vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.errors import AggregateError, SumOverflowError
from spill.execution.group.reduction import Accumulator, Groups, Reduced
from spill_kernels import Float64s, Int64s, kernel
from spill_kernels.intrinsics import load64, wrapping_add
from spill_kernels.raw import POOL, below, load_unsigned, sign_extend
from spill_rowformat.parts import (
    assemble,
    is_valid,
    offsets_of,
    split_nested,
    validity_of,
    values_of,
)
from spill_rowformat.plain.converter import running_totals
from spill_rowformat.type_tree import Kind, TypeNode, TypeTree, is_null, item_range

_NO_VECTOR = -1


def _array(data_type: pa.DataType, values: np.ndarray, present: np.ndarray) -> pa.Array:
    validity = None if present.all() else np.packbits(present, bitorder="little")
    buffers = [None if validity is None else pa.py_buffer(validity), pa.py_buffer(values)]
    return assemble(data_type, len(values), buffers)


class Count(Accumulator):
    """Counts rows: if given a column, where it is not null; if a mark too, where that is true."""

    def __init__(self, column: int | None = None, mark: int | None = None) -> None:
        super().__init__([each for each in (column, mark) if each is not None], [pa.int64()])
        self._has_mark = mark is not None

    def initial(self, inputs: pa.RecordBatch) -> list[pa.Array]:
        counts = np.ones(inputs.num_rows, np.int64)
        if inputs.num_columns and inputs.column(0).null_count:
            counts *= is_valid(inputs.column(0))
        if self._has_mark:
            counts *= inputs.column(1).to_numpy(zero_copy_only=False)
        return [pa.array(counts)]

    def reduce(self, groups: Groups) -> Reduced:
        totals = _total_counts(groups, 0)
        return lambda start, stop: [pa.array(totals[start:stop].copy())], 8


def _total_counts(groups: Groups, column: int) -> Int64s:
    totals = np.zeros(groups.count, np.int64)
    for states, numbers in zip(groups.states, groups.numbers, strict=True):
        _add_counts(values_of(states.column(column), 1, np.int64), numbers, len(numbers), totals)
    return totals


class ExactSum(Accumulator):
    """Of integers, decimals or booleans, in words enough that only the final total can overflow."""

    def __init__(self, column: int, field: pa.Field, result_type: pa.DataType) -> None:
        field = field.with_type(pa.int8()) if pa.types.is_boolean(field.type) else field
        self._words = (field.type.byte_width + 4 + 7) // 8
        super().__init__([column], [pa.binary(8 * self._words)])
        self._name, self.result_types = field.name, [result_type]
        self._input_tree = TypeTree(pa.schema([field]))

    def initial(self, inputs: pa.RecordBatch) -> list[pa.Array]:
        if pa.types.is_boolean(inputs.column(0).type):
            inputs = inputs.rename_columns([self._name]).cast(self._input_tree.schema)
        bound = self._input_tree.bind(inputs)
        words = np.empty((len(inputs), self._words), np.int64)
        _widen(bound.nodes[1], self._words, words)
        buffers = [validity_of(inputs.column(0)), pa.py_buffer(words)]
        return [assemble(self.tree.types[1], len(inputs), buffers)]

    def reduce(self, groups: Groups) -> Reduced:
        # Each total has one more word, which says whether the group has had a value.
        totals = np.zeros((groups.count, self._words + 1), np.int64)
        for source, numbers in zip(groups.bind(self.tree), groups.numbers, strict=True):
            _add_words(source.nodes[1], numbers, self._words, totals)

        def build(start: int, stop: int) -> list[pa.Array]:
            part = totals[start:stop]
            return [_array(self.tree.types[1], part[:, :-1].copy(), part[:, -1] != 0)]

        return build, 8 * self._words

    def finish(self, states: list[pa.Array]) -> list[pa.Array]:
        (result_type,), (state,) = self.result_types, states
        words = values_of(state, 1, (np.int64, (self._words,)))
        kept, is_unsigned = result_type.byte_width // 8, pa.types.is_unsigned_integer(result_type)
        signs = np.repeat(words[:, -1:] >> 63, max(kept - self._words, 0), axis=1)
        result = np.concatenate([words[:, :kept], signs], axis=1)
        array = assemble(result_type, len(state), [validity_of(state), pa.py_buffer(result)])
        try:
            array.validate(full=pa.types.is_decimal(result_type))
            fits = (words[:, kept:] == (0 if is_unsigned else result[:, -1:] >> 63)).all()
        except pa.ArrowInvalid:
            fits = False
        if not fits:
            raise SumOverflowError(f"a sum of column {self._name!r} does not fit in {result_type}")
        return [array]


class FloatSum(Accumulator):
    """The sum or the mean of numbers, in float64. Its state is a sum and a count."""

    def __init__(self, column: int, is_mean: bool) -> None:
        super().__init__([column], [pa.float64(), pa.int64()])
        self.result_types, self._is_mean = [pa.float64()], is_mean

    def initial(self, inputs: pa.RecordBatch) -> list[pa.Array]:
        values = inputs.column(0).cast(pa.float64(), safe=False, memory_pool=POOL)
        return [values.fill_null(0.0), values.is_valid().cast(pa.int64(), memory_pool=POOL)]

    def reduce(self, groups: Groups) -> Reduced:
        sums, counts = np.zeros(groups.count), _total_counts(groups, 1)
        for states, numbers in zip(groups.states, groups.numbers, strict=True):
            _add_floats(values_of(states.column(0), 1, np.float64), numbers, len(numbers), sums)
        return lambda start, stop: [
            pa.array(each[start:stop].copy()) for each in (sums, counts)
        ], 16

    def finish(self, states: list[pa.Array]) -> list[pa.Array]:
        sums, counts = (state.to_numpy() for state in states)
        return [
            _array(
                pa.float64(), sums / np.maximum(counts, 1) if self._is_mean else sums, counts > 0
            )
        ]


class VectorSum(Accumulator):
    """The element-wise sum or mean of vectors, in float64. Null vectors are skipped."""

    def __init__(self, column: int, name: str, result_type: pa.DataType, is_mean: bool) -> None:
        super().__init__([column], [pa.large_list(pa.float64()), pa.int64()])
        self._name, self.result_types, self._is_mean = name, [result_type], is_mean

    def initial(self, inputs: pa.RecordBatch) -> list[pa.Array]:
        vectors = inputs.column(0)
        items = vectors.flatten()  # Without whatever lies under null vectors.
        if items.null_count:
            raise AggregateError(f"column {self._name!r} has a vector with a null in it")
        offsets = running_totals(pc.list_value_length(vectors).fill_null(0).to_numpy())
        items = items.cast(pa.float64(), safe=False, memory_pool=POOL)
        return [
            self._vectors(offsets, items, validity_of(vectors)),
            pa.array(is_valid(vectors).astype(np.int64)),
        ]

    def reduce(self, groups: Groups) -> Reduced:
        sources, lengths = groups.bind(self.tree), np.full(groups.count, _NO_VECTOR)
        for source, numbers in zip(sources, groups.numbers, strict=True):
            if (ragged := _agree_on_lengths(source.nodes[1], numbers, lengths)) >= 0:
                raise AggregateError(
                    f"column {self._name!r} has vectors of different lengths "
                    f"in {groups.describe(ragged)}"
                )
        offsets, counts = running_totals(np.maximum(lengths, 0)), _total_counts(groups, 1)
        sums = np.zeros(offsets[-1])
        for source, states, numbers in zip(sources, groups.states, groups.numbers, strict=True):
            items = values_of(states.column(0).values, 1, np.float64)
            _add_vectors(source.nodes[1], items, numbers, offsets, sums)

        def build(start: int, stop: int) -> list[pa.Array]:
            own, own_counts = offsets[start : stop + 1], pa.array(counts[start:stop].copy())
            items = pa.array(sums[own[0] : own[-1]].copy())
            return [
                self._vectors(own - own[0], items, pc.greater(own_counts, 0).buffers()[1]),
                own_counts,
            ]

        return build, 8 * np.diff(offsets) + 16

    def finish(self, states: list[pa.Array]) -> list[pa.Array]:
        (result_type,), (vectors, counts) = self.result_types, states
        (validity, _), (items,) = split_nested(vectors)
        offsets, values = offsets_of(vectors)[0], items.to_numpy()
        if self._is_mean:
            values = values / np.repeat(counts.to_numpy(), np.diff(offsets))
        if not pa.types.is_fixed_size_list(result_type):
            buffers = [validity, pa.py_buffer(offsets.astype(np.int32))]
            return [assemble(result_type, len(vectors), buffers, [pa.array(values)])]
        slots, present = np.zeros((len(vectors), result_type.list_size)), is_valid(vectors)
        slots[present] = values.reshape(present.sum(), result_type.list_size)
        return [assemble(result_type, len(vectors), [validity], [pa.array(slots.ravel())])]

    def _vectors(self, offsets: Int64s, items: pa.Array, validity: pa.Buffer | None) -> pa.Array:
        return assemble(
            self.tree.types[1], len(offsets) - 1, [validity, pa.py_buffer(offsets)], [items]
        )


@kernel
def _add_counts(counts: Int64s, groups: Int64s, rows: int, totals: Int64s) -> None:
    for row in range(rows):
        totals[groups[row]] += counts[row]


@kernel
def _add_floats(values: Float64s, groups: Int64s, rows: int, totals: Float64s) -> None:
    for row in range(rows):
        totals[groups[row]] += values[row]


@kernel
def _widen(values: TypeNode, words: int, out: Int64s) -> None:
    width, is_signed = values.width, values.kind != Kind.UNSIGNED
    for row in range(values.length):
        last = 0
        for word in range(words):
            if 8 * word < width:
                last = load_unsigned(values.values + row * width + 8 * word, min(width, 8))
                last = sign_extend(last, min(width, 8)) if is_signed else last
            else:
                last = last >> 63 if is_signed else 0
            out[row * words + word] = last


@kernel
def _add_words(states: TypeNode, groups: Int64s, words: int, totals: Int64s) -> None:
    for row in range(states.length):
        if is_null(states, row):
            continue
        total, carry = groups[row] * (words + 1), 0
        for word in range(words):
            addend = load64(states.values + 8 * (row * words + word))
            partial = wrapping_add(totals[total + word], addend)
            totals[total + word] = wrapping_add(partial, carry)
            carry = int(below(partial, addend) or (carry != 0 and partial == -1))
        totals[total + words] = 1


@kernel
def _agree_on_lengths(vectors: TypeNode, groups: Int64s, lengths: Int64s) -> int:
    """Returns a group whose vectors differ in length, or -1."""
    for row in range(vectors.length):
        start, stop = item_range(vectors, row, row + 1)
        if not is_null(vectors, row):
            if lengths[groups[row]] != _NO_VECTOR and lengths[groups[row]] != stop - start:
                return int(groups[row])
            lengths[groups[row]] = stop - start
    return -1


@kernel
def _add_vectors(
    vectors: TypeNode, items: Float64s, groups: Int64s, offsets: Int64s, totals: Float64s
) -> None:
    for row in range(vectors.length):
        start, stop = item_range(vectors, row, row + 1)
        for item in range(start, stop):  # A null vector has none.
            totals[offsets[groups[row]] + item - start] += items[item]
