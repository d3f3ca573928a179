"""What a scan reads: many files as one table, a table in memory, or a stream."""
