"""Hash join: it streams if one side fits, pairs buckets if neither does, and chunks a hot key."""

from spill.execution.join.operator import Join
from spill.execution.join.sides import JOIN_TYPES, KeyTypes

__all__ = ["JOIN_TYPES", "Join", "KeyTypes"]
