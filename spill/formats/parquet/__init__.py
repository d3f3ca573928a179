"""Parquet: through pyarrow, but for what it hides or does slowly. Numbers are parquet.thrift's."""

from spill.formats.format import BinaryFormat
from spill.formats.parquet.reader import ParquetFile
from spill.formats.parquet.trailer import MAGIC
from spill.formats.parquet.writer import ParquetEncoder

PARQUET = BinaryFormat(
    name="parquet",
    extensions=(".parquet", ".pq"),
    magic=MAGIC,
    open=ParquetFile,
    encoder=ParquetEncoder,
)
