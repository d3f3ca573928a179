"""Outputs, encoded on several threads and published whole."""
