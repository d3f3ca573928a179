"""Operators over batches of plain types. To them, a lazy column is just a binary column."""
