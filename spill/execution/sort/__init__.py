"""External sort. Each batch is sorted as it arrives, and each range of keys as it leaves."""

from spill.execution.sort.operator import RestoreOrder, Sort

__all__ = ["RestoreOrder", "Sort"]
