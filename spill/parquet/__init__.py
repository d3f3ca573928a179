"""What pyarrow hides of Parquet, or does slowly. Numbers are parquet.thrift's."""
