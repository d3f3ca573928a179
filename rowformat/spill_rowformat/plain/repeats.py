"""Dictionary and run-end arrays, which store each repeated value once.

Restoring them means finding equal values. Comparing their lazy rows does that for any type, and
keeps apart values that only look equal, such as 0.0 and -0.0.
"""

import graphlib
import itertools
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from spill_kernels import Int64s
from spill_rowformat.decoder import RowDecoder
from spill_rowformat.encoder import RowEncoder
from spill_rowformat.errors import SizeLimitError, UnsupportedTypeError
from spill_rowformat.parts import assemble, is_valid
from spill_rowformat.plain.converter import Converter
from spill_rowformat.plain.row_index import RowIndex


class _RepeatsConverter(Converter):
    def __init__(self, data_type: pa.DataType, values: Converter) -> None:
        super().__init__(data_type, values.plain_type, [values])
        self._schema = pa.schema({"value": values.plain_type})
        self._encoder = RowEncoder(self._schema)

    @property
    def _values(self) -> Converter:
        return self.children[0]

    def _rows(self, plain: pa.Array) -> pa.Array:
        return self._encoder.encode(pa.record_batch([plain], schema=self._schema))

    def _decoded(self, rows: pa.Array) -> pa.Array:
        return RowDecoder(self._schema).decode(rows, max_bytes=sys.maxsize).column(0)


def _check_fits(largest: int, integer_type: pa.DataType, holder: pa.DataType) -> None:
    if largest >> (integer_type.bit_width - pa.types.is_signed_integer(integer_type)):
        raise SizeLimitError(
            f"too many values for one array of {holder}: "
            "use a wider index type, or cast it to the type of its values"
        )


class RunEndConverter(_RepeatsConverter):
    def runs(self, array: pa.Array) -> tuple[pa.Array, Int64s]:
        """The values that the array's slice touches, and how often each repeats."""
        first, count = array.find_physical_offset(), array.find_physical_length()
        ends = array.run_ends.slice(first, count).to_numpy().astype(np.int64) - array.offset
        return array.values.slice(first, count), np.diff(np.minimum(ends, len(array)), prepend=0)

    def to_plain(self, array: pa.Array) -> pa.Array:
        values, repeats = self.runs(array)
        return self._values.to_plain(values).take(np.repeat(np.arange(len(values)), repeats))

    def from_plain(self, array: pa.Array) -> pa.Array:
        _check_fits(len(array), self.type.run_end_type, self.type)
        run_ends = pc.run_end_encode(
            self._rows(array), run_end_type=self.type.run_end_type
        ).run_ends
        values = self._values.from_plain(array.take(run_ends.to_numpy() - 1))
        return assemble(self.type, len(array), [None], [run_ends, values])

    def plain_sizes(self, array: pa.Array) -> Int64s:
        values, repeats = self.runs(array)
        return np.repeat(self._values.plain_sizes(values), repeats)


class DictionaryConverter(_RepeatsConverter):
    """Restored with the values that the array uses, in the order that they first appear."""

    # If set, the entries so far, as lazy rows. Each dictionary then extends the one before it.
    grown: pa.Array | None = None

    def to_plain(self, array: pa.Array) -> pa.Array:
        return self._values.to_plain(array.dictionary).take(array.indices)

    def from_plain(self, array: pa.Array) -> pa.Array:
        rows = self._rows(array)
        entries = self._entries(pc.unique(rows.filter(array.is_valid())))
        if self.grown is not None:
            entries = self._extended(self.grown, entries)
        _check_fits(max(len(entries) - 1, 0), self.type.index_type, self.type)
        self.grown = None if self.grown is None else entries
        indices = pc.if_else(array.is_valid(), pc.index_in(rows, entries), None)
        indices = indices.cast(self.type.index_type)
        dictionary = self._values.from_plain(self._decoded(entries))
        return pa.DictionaryArray.from_buffers(self.type, len(array), indices.buffers(), dictionary)

    def _entries(self, used: pa.Array) -> pa.Array:
        return used

    def _extended(self, grown: pa.Array, entries: pa.Array) -> pa.Array:
        return pa.concat_arrays([grown, _without(entries, grown)])

    def plain_sizes(self, array: pa.Array) -> Int64s:
        sizes = pa.array(self._values.plain_sizes(array.dictionary))
        return np.asarray(sizes.take(array.indices).fill_null(8))


class OrderedDictionaryConverter(DictionaryConverter):
    """Remembers the order of the dictionaries it has seen, which their values alone do not hold."""

    def __init__(self, data_type: pa.DataType, values: Converter) -> None:
        super().__init__(data_type, values)
        self._order = pa.array([], pa.large_binary())
        self._leader = self  # Copies of this converter go on sharing what it learns.
        self._seen: list[pa.Array] = []
        self._lock = threading.Lock()
        self._learnt: set[int] = set()  # The digest of each dictionary.
        self._restored: tuple[RowIndex, pa.Array] | None = None

    def to_plain(self, array: pa.Array) -> pa.Array:
        entries = self._values.to_plain(array.dictionary)
        if (digest := _digest(entries)) not in self._learnt:
            rows = self._rows(entries.drop_null() if entries.null_count else entries)
            self.learn(rows if RowIndex(rows).is_unique else pc.unique(rows))
            self._learnt.add(digest)
        return entries.take(array.indices)

    def from_plain(self, array: pa.Array) -> pa.Array:
        """Batches share one dictionary for as long as it has all their values."""
        with self._lock:
            if self._restored is None or self._restored[0].rows is not self.order:
                self._restored = None
                values = self._decoded(order := self.order)
                self._restored = RowIndex(order), self._values.from_plain(values)
            index, dictionary = self._restored
        valid = is_valid(array)  # Polars checks the indices under nulls too.
        places = pa.array(index.find(self._rows(array)) * valid, mask=~valid)
        if pc.any(pc.less(places, 0)).as_py() or not len(dictionary):
            return super().from_plain(array)
        _check_fits(len(dictionary) - 1, self.type.index_type, self.type)
        indices = places.cast(self.type.index_type)
        return pa.DictionaryArray.from_buffers(self.type, len(array), indices.buffers(), dictionary)

    @property
    def remembered_bytes(self) -> int:
        """Of the orders that it has seen."""
        orders = {id(each): each for each in (self.order, *self._ranking._seen)}
        return sum(each.get_total_buffer_size() for each in orders.values())

    def share_order_with(self, other: "OrderedDictionaryConverter") -> None:
        """For columns whose values end up in one. Call it before either has seen any."""
        self._ranking._leader = other._ranking

    @property
    def _ranking(self) -> "OrderedDictionaryConverter":
        return self if self._leader is self else self._leader._ranking

    @property
    def order(self) -> pa.Array:
        """The entries so far, as lazy rows."""
        return self._ranking._order

    def learn(self, order: pa.Array) -> None:
        ranking = self._ranking
        with ranking._lock:
            if len(order) and not any(order.equals(seen) for seen in ranking._seen):
                ranking._order = _merge_orders([*ranking._seen, order]) if ranking._seen else order
                ranking._seen.append(order)

    def _entries(self, used: pa.Array) -> pa.Array:
        """Values of unknown rank follow the known ones, sorted if their type can be."""
        order = self.order
        unranked = _without(used, order)
        if len(unranked) > 1 and not pa.types.is_nested(self.plain_type):
            values = self._decoded(unranked)
            try:
                unranked = unranked.take(pc.array_sort_indices(values))
            except pa.ArrowNotImplementedError:
                unranked = unranked.sort()
        return pa.concat_arrays([order, unranked])

    def _extended(self, grown: pa.Array, entries: pa.Array) -> pa.Array:
        return entries  # Appending a value that belongs earlier would change the order.


def _digest(array: pa.Array) -> int:
    digest = xxhash.xxh3_128(f"{array.offset} {len(array)} {array.null_count}".encode())
    # A nested array's buffers do not tell where its children start.
    for buffer in (pa.concat_arrays([array]) if array.type.num_fields else array).buffers():
        digest.update(b"" if buffer is None else buffer)
    return digest.intdigest()


def _without(entries: pa.Array, others: pa.Array) -> pa.Array:
    return entries.filter(pc.invert(pc.is_in(entries, others)))


def _merge_orders(orders: list[pa.Array]) -> pa.Array:
    """An order that agrees with each of these, whichever of them was seen first."""
    graph: graphlib.TopologicalSorter[bytes] = graphlib.TopologicalSorter()
    for entries in sorted(order.to_pylist() for order in orders):
        graph.add(entries[0])
        for earlier, later in itertools.pairwise(entries):
            graph.add(later, earlier)
    try:
        return pa.array(graph.static_order(), pa.large_binary())
    except graphlib.CycleError:
        raise UnsupportedTypeError(
            "the batches of an ordered dictionary column put its values in conflicting orders"
        ) from None
