"""SQL expressions, which mean what they do in DuckDB."""
