"""External sort. Each batch is sorted as it arrives; everything after that is a k-way merge."""

from spill.execution.sort.operator import RestoreOrder, Sort

__all__ = ["RestoreOrder", "Sort"]
