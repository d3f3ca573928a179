"""CSV and JSON Lines: files of records, with no footer to tell their types or their rows."""
