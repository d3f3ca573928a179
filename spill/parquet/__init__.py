"""The parts of the Parquet format that pyarrow does not expose: page headers and raw footers."""
