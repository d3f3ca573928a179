"""A schema flattened into a table that kernels walk, so that nothing is compiled per schema.

    id: int64, tags: list<string>        0 STRUCT  span 4    the row
                                         1 SIGNED  span 1    id
                                         2 LIST    span 2    tags
                                         3 BINARY  span 1    its items

Nodes are in preorder: a node's first child follows it, and its next sibling is `span` further on.
"""

import ctypes
from collections.abc import Iterator
from enum import IntEnum

import pyarrow as pa

from spill_kernels import Address, Record, helper, inline, kernel
from spill_kernels.intrinsics import load64, record_at, step
from spill_kernels.raw import get_bit, load_offset
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.parts import child_fields

MAX_ITEMS = 2**31 - 1


class Kind(IntEnum):
    """How values are laid out. The order matters: primitives, then BINARY, then nested kinds."""

    NULL = 0
    BOOL = 1
    SIGNED = 2
    UNSIGNED = 3
    FLOAT = 4
    DECIMAL = 5
    FIXED = 6
    BINARY = 7
    LIST = 8
    MAP = 9
    FIXED_LIST = 10
    STRUCT = 11


class TypeNode(Record):
    kind: int
    width: int  # Bytes per value, or per offset for BINARY, LIST and MAP.
    list_size: int
    span: int
    children: int
    nullable: int
    is_shallow: int  # A scalar or a list of primitives: common enough to decode without a call.
    is_row: int  # The root: a STRUCT that is never null, and has no byte to say so.
    # The array that the node reads or fills. Slices are resolved: index 0 is its first value.
    length: int
    null_count: int
    validity: Address  # 0 when reading an array without nulls.
    bit_offset: int  # Of `validity`, and of BOOL `values`.
    values: Address  # Or offsets.
    data: Address
    data_length: int


@inline
def first_child(node: TypeNode) -> TypeNode:
    return step(node, 1)


@inline
def next_sibling(node: TypeNode) -> TypeNode:
    return step(node, node.span)


@inline
def is_null(node: TypeNode, index: int) -> bool:
    if node.validity == 0:
        return node.kind == Kind.NULL
    return get_bit(node.validity, node.bit_offset + index) == 0


@inline
def item_range(node: TypeNode, start: int, stop: int) -> tuple[int, int]:
    """Which bytes, items or fields make up the values from `start` to `stop`."""
    if node.kind == Kind.STRUCT:
        return start, stop
    if node.kind == Kind.FIXED_LIST:
        return start * node.list_size, stop * node.list_size
    return load_offset(node.values, node.width, start), load_offset(node.values, node.width, stop)


_layouts_by_id: dict[int, tuple[Kind, int]] = {}


def kind_and_width(data_type: pa.DataType) -> tuple[Kind, int]:
    """The layout of a plain type (see `plain/`)."""
    if (layout := _layouts_by_id.get(data_type.id)) is None:
        layout = _layout_of(data_type)
        if layout[0] != Kind.FIXED:  # Only there does the width vary within one id.
            _layouts_by_id[data_type.id] = layout
    return layout


def _layout_of(data_type: pa.DataType) -> tuple[Kind, int]:
    types = pa.types
    if types.is_null(data_type):
        return Kind.NULL, 0
    if types.is_boolean(data_type):
        return Kind.BOOL, 0
    if types.is_struct(data_type):
        return Kind.STRUCT, 0
    if types.is_fixed_size_list(data_type):
        return Kind.FIXED_LIST, 0
    if types.is_map(data_type):
        return Kind.MAP, 4
    if types.is_list(data_type) or types.is_large_list(data_type):
        return Kind.LIST, 4 if types.is_list(data_type) else 8
    if types.is_string(data_type) or types.is_binary(data_type):
        return Kind.BINARY, 4
    if types.is_large_string(data_type) or types.is_large_binary(data_type):
        return Kind.BINARY, 8
    if types.is_decimal(data_type):
        return Kind.DECIMAL if data_type.byte_width > 8 else Kind.SIGNED, data_type.byte_width
    if types.is_fixed_size_binary(data_type) or is_compound_interval(data_type):
        return Kind.FIXED, data_type.bit_width // 8
    if types.is_floating(data_type):
        return Kind.FLOAT, data_type.byte_width
    if types.is_unsigned_integer(data_type):
        return Kind.UNSIGNED, data_type.byte_width
    if types.is_primitive(data_type):
        return Kind.SIGNED, data_type.byte_width
    raise UnsupportedTypeError(f"the type {data_type} is not supported")


def is_compound_interval(data_type: pa.DataType) -> bool:
    # pyarrow has no predicate or constructor for day-time intervals, but it reads them from files.
    return data_type.id in (pa.lib.Type_INTERVAL_DAY_TIME, pa.lib.Type_INTERVAL_MONTH_DAY_NANO)


class TypeTree:
    """The nodes of a plain schema, under a STRUCT that stands for the row."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        flattened = list(_flatten(pa.field("", pa.struct(schema)), 1))
        self.types = [data_type for _, data_type in flattened]
        self._template = TypeNode.table(len(flattened))
        self._template[:] = [node for node, _ in flattened]
        self._template[0].is_row = True
        self.children = [list(self._children_of(index)) for index in range(len(flattened))]

    def _children_of(self, parent: int) -> Iterator[int]:
        child = parent + 1
        while child < parent + self._template[parent].span:
            yield child
            child += self._template[child].span

    def blank(self) -> "ctypes.Array[TypeNode]":
        """A copy for one call of a kernel to work on."""
        return type(self._template).from_buffer_copy(self._template)

    def bind(self, batch: pa.RecordBatch) -> "BoundBatch":
        return BoundBatch(self, batch)


def _flatten(field: pa.Field, slots: int) -> Iterator[tuple[TypeNode, pa.DataType]]:
    """`slots` counts the values that one null of an enclosing fixed-size list stands for."""
    kind, width = kind_and_width(field.type)
    list_size = field.type.list_size if kind == Kind.FIXED_LIST else 0
    slots = {Kind.FIXED_LIST: slots * list_size, Kind.STRUCT: slots}.get(kind, 1)
    if slots > MAX_ITEMS:
        raise UnsupportedTypeError(f"{field.name!r} has over {MAX_ITEMS} items in one value")
    below = [pair for child in child_fields(field.type) for pair in _flatten(child, slots)]
    node = TypeNode(kind, width, list_size, 1 + len(below), field.type.num_fields, field.nullable)
    node.is_shallow = kind <= Kind.BINARY or (kind == Kind.LIST and below[0][0].kind < Kind.BINARY)
    yield node, field.type
    yield from below


class ArrowArray(Record):
    """The C data interface's struct of this name."""

    length: int
    null_count: int
    offset: int
    buffer_count: int
    child_count: int
    buffers: Address
    children: Address
    dictionary: Address
    release: Address
    private_data: Address


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class BoundBatch:
    """A batch, and nodes that point into its buffers for as long as this object lives."""

    def __init__(self, tree: TypeTree, batch: pa.RecordBatch) -> None:
        if not batch.schema.equals(tree.schema) and batch.schema.types != tree.schema.types:
            raise TypeError(f"expected a batch of {tree.schema.types}, not {batch.schema.types}")
        self.tree, self.batch = tree, batch
        self.nodes = tree.blank()
        self.root, self.address = self.nodes[0], ctypes.addressof(self.nodes)
        # Exporting walks the arrays in C++, many times faster than asking for each buffer here.
        _, self._exported = batch.__arrow_c_array__()
        address = _capsule_pointer(self._exported, b"arrow_array")
        _bind_batch(self.root, ArrowArray.from_address(address))


@helper
def bind_array(node: TypeNode, array: ArrowArray, inherited_offset: int) -> None:
    offset = array.offset + inherited_offset
    node.length = array.length - inherited_offset
    node.bit_offset = offset
    if node.kind != Kind.NULL and array.null_count != 0:
        node.validity = load64(array.buffers)
    if Kind.NULL < node.kind < Kind.FIXED_LIST:
        node.values = load64(array.buffers + 8) + offset * node.width
    if node.kind == Kind.BINARY:
        node.data = load64(array.buffers + 16)
        if node.length > 0:
            node.data_length = load_offset(node.values, node.width, node.length)

    passed_on = offset if node.kind == Kind.STRUCT else offset * node.list_size
    child = first_child(node)
    for index in range(node.children):
        bind_array(child, record_at(array, load64(array.children + 8 * index)), passed_on)
        child = next_sibling(child)


@kernel
def _bind_batch(root: TypeNode, array: ArrowArray) -> None:
    bind_array(root, array, 0)
