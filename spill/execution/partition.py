"""The partitions of a plan's output, by hash or by value. Either is a stable sort."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.batches.sizing import with_column
from spill.errors import OutputError
from spill.execution.hashing import Hasher, buckets_of
from spill.execution.operator import Operator, Tasks, Transform
from spill.execution.sort import Sort
from spill.formats.text.rendering import decoded, scalar_text
from spill.sources.partitions import folder_name
from spill.text import shortened
from spill_rowformat.parts import schema_at, with_schema
from spill_rowformat.plain import PlainSchema

_SEED = 0
_MAX_NAME_BYTES = 255
_PARTITION = pa.field("partition", pa.int32())


def hashed_types(schema: pa.Schema, columns: Sequence[int]) -> list[pa.DataType]:
    """Integers of any width hash alike, so that tables partitioned apart can still be joined."""
    types = (schema.field(column).type for column in columns)
    return [pa.int64() if pa.types.is_integer(t) and t != pa.uint64() else t for t in types]


class _Assign(Transform):
    def __init__(self, source: Operator, columns: Sequence[int], partitions: int) -> None:
        super().__init__(source.schema.append(_PARTITION), source)
        self._hasher = Hasher(source.schema, columns, hashed_types(source.schema, columns))
        self._partitions = partitions

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        numbers = buckets_of(self._hasher.hash(batch, _SEED).hashes, self._partitions)
        yield with_column(batch, _PARTITION, numbers.astype(np.int32))


class Partition(Operator):
    fills_parts = True

    def __init__(self, source: Operator, columns: Sequence[int], partitions: int) -> None:
        assigned, key = _Assign(source, columns, partitions), (len(source.schema), False)
        super().__init__(source.schema, Sort(assigned, [key], name="partition"))

    def tasks(self) -> Tasks:
        """Their batches end with each row's partition."""
        return self.inputs[0].tasks()

    def by_partition(self, batch: pa.RecordBatch) -> Iterator[tuple[int, pa.RecordBatch]]:
        last = batch.num_columns - 1
        numbers, rows = batch.column(last).to_numpy(), batch.select(range(last))
        changes = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), len(numbers)]):
            yield int(numbers[start]), rows[start:stop]


class PartitionByValue(Operator):
    """Its source's batches end with the keys, and so do its own, though its schema does not."""

    def __init__(self, source: Operator, keys: PlainSchema, is_grouped: bool) -> None:
        self._keys, count = keys, len(source.schema) - len(keys.original)
        self._places = range(count, len(source.schema))
        if not is_grouped:
            source = Sort(source, [(place, False) for place in self._places], name="partition")
        super().__init__(schema_at(source.schema, range(count)), source)
        self.fills_parts = source.fills_parts

    def tasks(self) -> Tasks:
        return self.inputs[0].tasks()

    def by_partition(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        if not len(batch):
            return
        plain = with_schema(self._keys.plain, batch.select(self._places))
        keys = list(map(_comparable, self._keys.from_plain(plain).columns))
        stops = np.unique(np.concatenate([pc.run_end_encode(key).run_ends for key in keys]))
        values = (scalar_text(key.take(stops - 1)).to_pylist() for key in keys)
        rows, start = batch.select(range(len(self.schema))), 0
        for stop, *texts in zip(stops.tolist(), *values, strict=True):
            names = list(map(folder_name, self._keys.original.names, texts))
            if len(longest := max(names, key=len)) > _MAX_NAME_BYTES:
                raise OutputError(
                    f"a folder's name has at most {_MAX_NAME_BYTES} characters, and a partition "
                    f"would be {shortened(longest, 60)!r}: partition by a shorter column"
                )
            yield "/".join(names), rows[start:stop]
            start = stop


def _comparable(key: pa.Array) -> pa.Array:
    """The two zeros are one key, as they are to a sort."""
    key = decoded(key)
    if pa.types.is_float16(key.type):
        key = key.cast(pa.float32())
    return pc.add(key, pa.scalar(0, key.type)) if pa.types.is_floating(key.type) else key
