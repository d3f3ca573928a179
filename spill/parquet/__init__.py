"""The parts of Parquet that pyarrow does not expose or does slowly. Numbers are parquet.thrift's."""
