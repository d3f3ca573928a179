"""The as-of join: each left row, with the right row nearest before it or after it."""

import datetime
import decimal
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from spill.errors import PlanError, check_choice
from spill.execution.join.asof import Tolerance
from spill.expressions.exact import unit_nanoseconds
from spill.logical.join import Join
from spill.logical.node import Node
from spill_rowformat.errors import UnsupportedTypeError

Distance = float | decimal.Decimal | datetime.timedelta


@dataclass(frozen=True, eq=False)
class AsofJoin(Join):
    """Its last key is the time. The others must be equal."""

    direction: str = "backward"
    distance: Distance | None = None

    @classmethod
    def between(
        cls,
        left: Node,
        right: Node,
        keys: tuple[Sequence[int], Sequence[int]],
        direction: str,
        distance: Distance | None,
        suffix: str | None,
    ) -> Self:
        check_choice("direction", direction, ("backward", "forward"))
        distance = distance.item() if isinstance(distance, np.number) else distance
        node = cls.of(left, right, keys, "left", suffix)
        node = replace(node, direction=direction, distance=distance)
        node._check_time()
        return node

    def _check_time(self) -> None:
        field, types = self._key_fields[-1][0], pa.types
        merged = self.key_types[-1].merged
        is_time = types.is_temporal(merged) and not types.is_interval(merged)
        is_number = (
            types.is_integer(merged) or types.is_floating(merged) or types.is_decimal(merged)
        )
        if not (is_time or is_number or types.is_string(merged) or types.is_large_string(merged)):
            raise UnsupportedTypeError(
                f"an as-of join is on times, numbers or text, and {field.name!r} is {field.type}"
            )
        if (distance := self.distance) is None:
            return
        wanted = datetime.timedelta if is_time else (int, float, decimal.Decimal)
        if not (is_time or is_number) or not isinstance(distance, wanted):
            fitting = "a span of time" if is_time else "a number" if is_number else "none"
            raise PlanError(
                f"the tolerance for {field.name!r} ({field.type}) must be {fitting}, "
                f"not {distance!r}"
            )
        if not 0 <= (self.tolerance or 0) < float("inf"):
            raise PlanError(f"the tolerance must be finite and at least 0, not {distance}")

    @functools.cached_property
    def tolerance(self) -> Tolerance | None:
        distance, compared = self.distance, self.key_types[-1].compared
        if not isinstance(distance, datetime.timedelta):
            is_exact = isinstance(distance, float) and pa.types.is_decimal(compared)
            return decimal.Decimal(str(distance)) if is_exact else distance
        nanoseconds = distance // datetime.timedelta(microseconds=1) * 1000
        nanoseconds += getattr(distance, "nanoseconds", 0)  # As pandas' have.
        if pa.types.is_decimal(compared):  # Unlike units are compared as seconds.
            return decimal.Decimal(nanoseconds).scaleb(-9)
        return nanoseconds // unit_nanoseconds(compared)

    @property
    def shows_order(self) -> Sequence[bool]:
        """The right's breaks ties."""
        return [self.is_order_seen, True]

    @property
    def row_count(self) -> int | None:
        return self.inputs[0].row_count

    def describe(self) -> str:
        *by, on = (left.name for left, _ in self._key_fields)
        within = "" if self.distance is None else f" within {self.distance}"
        return f"as-of join on {on}, {self.direction}{within}" + f", by {', '.join(by)}" * bool(by)
