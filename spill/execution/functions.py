"""A user's function: who may call it when, and whether it gave what was promised."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spill.batches.sizing import concat
from spill.errors import ExpressionError
from spill.execution.computing import Maker
from spill.runtime.job import Job
from spill_memory import Reservation
from spill_rowformat.parts import batch_of, is_list
from spill_rowformat.plain import PlainSchema

_WRONG_RESULTS = pa.ArrowException, ValueError, TypeError, OverflowError


@dataclass(frozen=True, kw_only=True)
class Function:
    call: Callable[..., Any]
    """Or a class, whose instances are called."""
    schema: pa.Schema
    keeps_rows: bool
    batch_rows: int | None
    threads: int | None
    memory_bytes: int
    """For each thread that calls it."""

    def __str__(self) -> str:
        return str(getattr(self.call, "__name__", type(self.call).__name__))


class Caller(Maker):
    outlasts_close = False

    def __init__(self, function: Function, given: PlainSchema) -> None:
        self._function, self._given, self.made = function, given, PlainSchema(function.schema)
        self.most_rows = function.batch_rows or self.most_rows
        self._changed, self._count = threading.Condition(), 0
        self._idle: list[Callable[..., Any]] = []
        self._memory: list[Reservation] = []

    def prepare(self, job: Job) -> None:
        function, nbytes = self._function, self._function.memory_bytes
        self._memory = [job.reserve(f"the function {function}", n) for n in (nbytes, 0)]
        # An instance may hold a model, of a size that nobody has told us.
        wanted = function.threads or (1 if isinstance(function.call, type) else job.threads)
        self._most = min(wanted, job.policy.most_callers(nbytes))
        job.close_at_end(self._idle.clear)

    def make(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        with self._borrowed() as call:
            return [
                _copy(self._call(call, part)) for part in self._given.from_plain_in_parts(batch)
            ]

    def close(self) -> None:
        self._idle.clear()
        for memory in self._memory:
            memory.close()

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[Callable[..., Any]]:
        """A call asks for no memory, so a thread may wait for one to end."""
        with self._changed:
            self._changed.wait_for(lambda: bool(self._idle) or self._admits_another())
            own = [self._idle.pop()] if self._idle else []
        try:
            call = self._function.call
            own = own or [call() if isinstance(call, type) else call]
            yield own[0]
        finally:
            with self._changed:
                self._idle += own
                self._count -= not own
                self._changed.notify()

    def _admits_another(self) -> bool:
        """The first has its minimum. Others only add speed, so they take what is free."""
        is_admitted = not self._count or (
            self._count < self._most and self._memory[1].try_grow(self._function.memory_bytes)
        )
        self._count += is_admitted
        return is_admitted

    def _call(self, call: Callable[..., Any], batch: pa.RecordBatch) -> pa.RecordBatch:
        try:
            result = call(batch)
        except StopIteration as error:  # It would pass for the end of the rows.
            raise ExpressionError(f"the function {self._function} raised StopIteration") from error
        try:
            return self._checked(result, len(batch))
        except _WRONG_RESULTS as error:
            raise ExpressionError(
                f"the function {self._function} gave a wrong result: {error}"
            ) from None

    def _checked(self, result: object, given_rows: int) -> pa.RecordBatch:
        schema = self._function.schema
        if not isinstance(result, pa.RecordBatch | pa.Table | Mapping):
            raise TypeError(f"it is a {type(result).__name__}, not a RecordBatch, Table or dict")
        names = list(result) if isinstance(result, Mapping) else result.column_names
        if sorted(names) != sorted(schema.names):
            raise ValueError(f"its columns are {names}, not the {schema.names} of schema=")
        columns = [_column(result[field.name], field) for field in schema]
        if len(lengths := set(map(len, columns))) > 1:
            raise ValueError(f"its columns have different lengths, {sorted(lengths)}")
        if self._function.keeps_rows and lengths != {given_rows}:
            raise ValueError(f"it has {len(columns[0]):,} rows for {given_rows:,}")
        return batch_of(schema, columns, len(columns[0]))


def _copy(result: pa.RecordBatch) -> pa.RecordBatch:
    """A model may write each result into the same buffer."""
    try:
        return concat([result])
    except pa.ArrowNotImplementedError:  # This takes any type, but copies all that it was cut from.
        return result.copy_to(pa.default_cpu_memory_manager())


def _column(values: Any, field: pa.Field) -> pa.Array:
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = _converted(values, field.type)
        except _WRONG_RESULTS as error:
            raise ValueError(f"its column {field.name!r} is not {field.type}: {error}") from None
    if values.type != field.type:
        raise TypeError(f"its column {field.name!r} is {values.type}, not {field.type}")
    if values.null_count and not field.nullable:
        raise ValueError(f"its column {field.name!r} has a null, which schema= does not allow")
    values.validate(full=True)  # Kernels will trust its offsets.
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _converted(values: Any, wanted: pa.DataType) -> pa.Array:
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return _nested(values, wanted)
    found = wanted
    if isinstance(values, list | tuple):
        with contextlib.suppress(pa.ArrowException):  # A map's pairs have no one type.
            found = pa.infer_type(values)
    if _may_be_misread(found, wanted):
        return pa.array(values, found).cast(wanted)
    return pa.array(values, wanted)


def _nested(values: NDArray[Any], wanted: pa.DataType) -> pa.Array:
    """An axis for each level of lists, or all of them for a tensor."""
    if isinstance(wanted, pa.FixedShapeTensorType) and list(values.shape[1:]) == wanted.shape:
        flat = values.reshape(len(values), wanted.storage_type.list_size)
        return wanted.wrap_array(_nested(flat, wanted.storage_type))
    if not is_list(wanted):
        raise TypeError(f"it has the shape {values.shape}")
    rows, width, *rest = values.shape
    items = _converted(values.reshape(rows * width, *rest), wanted.value_type)
    return pa.LargeListArray.from_arrays(np.arange(rows + 1) * width, items).cast(wanted)


def _may_be_misread(found: pa.DataType, wanted: pa.DataType) -> bool:
    """Given a type, pyarrow cuts 1.9 to 1, and takes a string for a list of its letters."""
    if is_list(found) and is_list(wanted):
        return _may_be_misread(found.value_type, wanted.value_type)
    if is_list(wanted):
        return bool(found == pa.string())
    if pa.types.is_struct(found) and pa.types.is_struct(wanted):
        names = set(found.names) & set(wanted.names)
        return any(_may_be_misread(found[name].type, wanted[name].type) for name in names)
    return bool(pa.types.is_floating(found) and pa.types.is_integer(wanted))
