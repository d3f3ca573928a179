"""Inputs, read a bounded number of bytes at a time."""
