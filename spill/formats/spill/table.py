"""The `.spill` file: a container with a stream for each column, and three more footer sections.

A nested column is stored as lazy rows of that one field, and any other in its plain type.
"""

import sys
from collections.abc import Mapping, Sequence

import pyarrow as pa

from spill.blocks.block import encode_block, read_block
from spill.blocks.container import ContainerReader
from spill.formats.spill.statistics import Statistics
from spill_rowformat.parts import same_schema
from spill_rowformat.plain import Converter, PlainSchema
from spill_rowformat.plain.repeats import OrderedDictionaryConverter

RANGE_BYTES = 2048
_MAX_RANGE_BYTES = 1 << 17
_STATISTICS = pa.schema({"": pa.large_binary()})
_ORDERS = pa.schema({"": pa.large_list(pa.large_binary())})


def is_stored_lazily(converter: Converter) -> bool:
    return bool(pa.types.is_nested(converter.plain_type))


def stream_schemas(schema: PlainSchema) -> list[pa.Schema]:
    """A table without columns has a stream of nulls, to count its rows."""
    types = [pa.large_binary() if is_stored_lazily(f) else f.plain_type for f in schema.converters]
    return [pa.schema({"": each}) for each in types or [pa.null()]]


def table_sections(schema: PlainSchema, statistics: Sequence[bytes]) -> Mapping[str, bytes]:
    orders = [converter.order for converter in schema.ordered_dictionaries]
    lists = [pa.LargeListArray.from_arrays([0, len(order)], order) for order in orders]
    return {
        "table schema": schema.original.serialize(),
        "statistics": _block(pa.array(statistics, pa.large_binary())),
        "dictionary orders": _block(pa.concat_arrays([pa.nulls(0, _ORDERS[0].type), *lists])),
    }


def _block(column: pa.Array) -> pa.Buffer:
    return encode_block(pa.record_batch([column], [""]))


class TableFooter:
    """What `table_sections` wrote, checked against the container."""

    def __init__(self, container: ContainerReader) -> None:
        try:
            self.schema = PlainSchema(
                pa.ipc.read_schema(pa.py_buffer(container.sections["table schema"]))
            )
            self._statistics = _column(container.sections["statistics"], _STATISTICS)
            self._orders = _column(container.sections["dictionary orders"], _ORDERS)
        except (KeyError, ValueError, OSError, pa.ArrowException) as error:
            raise container.damaged(f"its footer does not describe a table: {error}") from None
        expected, found = stream_schemas(self.schema), [each.original for each in container.schemas]
        if (
            len(found) != len(expected)
            or container.range_bytes > _MAX_RANGE_BYTES
            or not all(map(same_schema, found, expected))
            or len(self._statistics) != len(container.segment_rows)
            or len(self._orders) != len(self.schema.ordered_dictionaries)
        ):
            raise container.damaged("its footer's sections disagree")

    def summaries(self, column: int) -> pa.StructArray | None:
        return Statistics(self.schema.plain).of_column(self._statistics, column)

    def teach_orders(self, column: int, converter: Converter) -> None:
        """Rows hold an ordered dictionary's values, but its converter needs their order too."""
        if not self._orders:
            return
        first = len(self.schema.select(range(column)).ordered_dictionaries)
        ordered = (
            each for each in converter.walk() if isinstance(each, OrderedDictionaryConverter)
        )
        for index, each in enumerate(ordered, first):
            each.learn(self._orders[index].values)


def _column(block: bytes, schema: pa.Schema) -> pa.Array:
    column = read_block(memoryview(block), PlainSchema(schema), sys.maxsize, True).column(0)
    if column.null_count:
        raise ValueError("a section has nulls")
    return column
