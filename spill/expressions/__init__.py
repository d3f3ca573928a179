"""One typed tree, made from SQL text (`sql/`) or from a pyarrow expression (`from_arrow.py`)."""
