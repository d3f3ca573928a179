"""The aggregate functions: what each accepts and gives, and what computes it."""

from dataclasses import dataclass

import pyarrow as pa

from spill.errors import PlanError
from spill.operators.group.choosing import Collect, First, Last, Least
from spill.operators.group.reduction import Aggregate
from spill.operators.group.summing import Count, ExactSum, FloatSum, VectorSum
from spill.plan.node import column_index
from spill.plan.sort import check_has_order
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.plain import Form, form_of
from spill_rowformat.plain.nested import NestedForm

FUNCTIONS = "count", "count_distinct", "sum", "mean", "min", "max", "first", "last", "list"


@dataclass(frozen=True)
class Call:
    function: str
    column: int | None
    result: pa.Field

    @classmethod
    def parse(cls, schema: pa.Schema, name: str, spec: object) -> "Call":
        if spec == "count":
            return cls("count", None, pa.field(name, pa.int64(), nullable=False))
        if not (isinstance(spec, tuple | list) and len(spec) == 2 and spec[0] in FUNCTIONS):
            raise PlanError(
                f"the aggregate {name!r} must be count, or one of {', '.join(FUNCTIONS)} "
                f"with a column, not {spec!r}"
            )
        column = column_index(schema, spec[1])
        return cls(spec[0], column, _result_field(spec[0], schema.field(column)).with_name(name))

    @property
    def only_carries(self) -> bool:
        """Whether it moves values without reading them. Those that do depend on the rows' order."""
        return self.function in ("first", "last", "list")

    @property
    def picks_a_value(self) -> bool:
        return self.function in ("first", "last", "min", "max")

    def result_form(self, source: Form | None) -> Form:
        """Where values pass through, so does their form, which knows a dictionary's order."""
        if source is None or not (self.only_carries or self.function in ("min", "max")):
            return form_of(self.result)
        if self.function != "list":
            return source
        return form_of(self.result) if source.is_plain else NestedForm(self.result.type, [source])

    def aggregate(
        self, index: int, field: pa.Field, plain_result: pa.DataType, is_lazy: bool
    ) -> Aggregate:
        """For a column at `index` of the operator's input, where it has the plain `field`."""
        is_mean = self.function == "mean"
        match self.function:
            case "count":
                return Count(index)
            case "first" | "last":
                return (First if self.function == "first" else Last)([index], [field.type])
            case "min" | "max":
                return Least([index], [field.type], [self.function == "max"])
            case "list":
                return Collect(index, plain_result, is_lazy)
        if pa.types.is_nested(field.type):
            return VectorSum(index, field.name, plain_result, is_mean)
        if pa.types.is_floating(plain_result):
            return FloatSum(index, is_mean)
        return ExactSum(index, field, plain_result)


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
    types, plain = pa.types, form_of(field).plain_type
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
