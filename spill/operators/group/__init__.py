"""Hash aggregation. Rows become partial states, and batches of states reduce to smaller ones."""

from spill.operators.group.operator import Group

__all__ = ["Group"]
