"""What a schema's metadata says of its columns and rows stays true through a plan, or goes."""

from spill.metadata.following import Origin, described, of_reordered_rows, of_some_rows

__all__ = ["Origin", "described", "of_reordered_rows", "of_some_rows"]
