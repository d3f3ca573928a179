"""The aggregate functions: what each accepts and gives."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from spill.errors import PlanError
from spill.logical.names import SortKey, check_has_order, column_index, describe_keys, sort_keys
from spill.logical.node import Places, moved_keys
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.plain import converter_of

FUNCTIONS = "count", "count_distinct", "sum", "mean", "min", "max", "first", "last", "list"


@dataclass(frozen=True)
class Aggregation:
    function: str
    column: int | None
    result: pa.Field
    order_by: Sequence[SortKey] = ()
    """Of a list's items."""
    end: str | None = None
    count: int | None = None
    """A list keeps only this many, at its "first" or "last" end."""
    phase: str = "whole"
    """On a cluster, a "partial" one gives its state in place of `result`, for a "final" one."""

    @classmethod
    def parse(cls, schema: pa.Schema, name: str, spec: object) -> Self:
        if spec == "count":
            return cls("count", None, pa.field(name, pa.int64(), nullable=False))
        if isinstance(spec, tuple | list) and len(spec) == 3 and isinstance(spec[2], Mapping):
            return cls.parse(schema, name, spec[:2])._with_settings(schema, spec[2])
        if not (isinstance(spec, tuple | list) and len(spec) == 2 and spec[0] in FUNCTIONS):
            raise PlanError(
                f"the aggregate {name!r} must be count, or one of {', '.join(FUNCTIONS)} "
                f"with a column, not {spec!r}"
            )
        column = column_index(schema, spec[1])
        return cls(spec[0], column, _result_field(spec[0], schema.field(column)).with_name(name))

    def _with_settings(self, schema: pa.Schema, settings: Mapping[str, Any]) -> Self:
        name, ends = self.result.name, [end for end in ("first", "last") if end in settings]
        if self.function != "list":
            raise PlanError(f"only list takes settings, and {name!r} is {self.function}")
        if len(ends) > 1 or settings.keys() - {"order_by", *ends}:
            raise PlanError(f"{name!r} takes order_by, and first or last, not {list(settings)}")
        end, count = (ends[0], operator.index(settings[ends[0]])) if ends else (None, None)
        if count is not None and count < 1:
            raise PlanError(f"the list {name!r} must keep at least 1 item, not {count}")
        order_by = sort_keys(schema, settings.get("order_by"))
        return replace(self, order_by=order_by, end=end, count=count)

    def describe(self, schema: pa.Schema) -> str:
        argument = "" if self.column is None else schema[self.column].name
        argument += f" by {describe_keys(schema, self.order_by)}" if self.order_by else ""
        argument += f", {self.end} {self.count:,}" if self.end else ""
        phase = "" if self.phase == "whole" else f"{self.phase} "
        return f"{self.result.name} = {phase}{self.function}({argument})"

    def renumbered(self, places: Places) -> Self:
        column = None if self.column is None else places[self.column]
        return replace(self, column=column, order_by=moved_keys(self.order_by, places))

    @property
    def only_carries(self) -> bool:
        """Whether it moves values without reading them. Those that do depend on the rows' order."""
        return self.function in ("first", "last", "list") and self.phase != "final"

    @property
    def picks_a_value(self) -> bool:
        return self.function in ("first", "last", "min", "max")


def _result_field(function: str, field: pa.Field) -> pa.Field:
    match function:
        case "count" | "count_distinct":
            return pa.field(field.name, pa.int64(), nullable=False)
        case "first" | "last":
            return field
        case "min" | "max":
            check_has_order(field)
            return field
        case "list":
            items = pa.field("item", field.type, metadata=field.metadata)
            return pa.field(field.name, pa.list_(items), nullable=False)
    if (total := _total_type(field, function == "mean")) is None:
        raise UnsupportedTypeError(
            f"cannot take the {function} of column {field.name!r} ({field.type})"
        )
    return pa.field(field.name, total)


def _is_number(data_type: pa.DataType) -> bool:
    """Or a boolean, which counts as 0 or 1."""
    return bool(
        pa.types.is_integer(data_type)
        or pa.types.is_boolean(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_decimal(data_type)
    )


def _total_type(field: pa.Field, is_mean: bool) -> pa.DataType | None:
    types, plain = pa.types, converter_of(field).plain_type
    is_list = types.is_list(plain) or types.is_large_list(plain) or types.is_fixed_size_list(plain)
    if is_list and _is_number(plain.value_type):
        if isinstance(field.type, pa.FixedShapeTensorType):
            tensor = field.type
            return pa.fixed_shape_tensor(
                pa.float64(), tensor.shape, tensor.dim_names, tensor.permutation
            )
        return pa.list_(pa.float64(), getattr(plain, "list_size", -1))
    if types.is_duration(plain) and not is_mean:
        return plain
    if not _is_number(plain):
        return None
    if is_mean or types.is_floating(plain):
        return pa.float64()
    if types.is_decimal(plain):
        return (
            pa.decimal256(76, plain.scale)
            if plain.byte_width > 16
            else pa.decimal128(38, plain.scale)
        )
    return pa.uint64() if types.is_unsigned_integer(plain) else pa.int64()
