"""Hash aggregation. Rows become partial states, and batches of states reduce to smaller ones."""

from spill.execution.group.operator import HashAggregate

__all__ = ["HashAggregate"]
