"""Seeded random types and arrays: sliced at every level, with rubbish under their nulls."""

import itertools
import random

import pyarrow as pa

from support.values import is_bytes_like, is_opaque, value_type

T = pa.types

INTEGERS = [
    make()
    for make in (pa.int8, pa.int16, pa.int32, pa.int64, pa.uint8, pa.uint16, pa.uint32, pa.uint64)
]
FLOATS = [pa.float16(), pa.float32(), pa.float64()]
ORDERED_SCALARS = [
    *INTEGERS,
    *FLOATS,
    *(pa.bool_(), pa.null(), pa.string(), pa.binary(), pa.large_string(), pa.large_binary()),
    *(pa.string_view(), pa.binary_view(), pa.binary(3), pa.binary(16), pa.uuid(), pa.json_()),
    *(pa.date32(), pa.time32("ms"), pa.time64("us"), pa.timestamp("ns", "UTC"), pa.duration("s")),
    *(pa.decimal32(7, 2), pa.decimal64(15, 3), pa.decimal128(38, 5), pa.decimal256(70, 0)),
]
SCALARS = [*ORDERED_SCALARS, pa.month_day_nano_interval(), pa.binary(0), pa.bool8()]

_SPECIAL_FLOATS = {
    2: [0x0000, 0x8000, 0x7E00, 0x7E01, 0xFE00, 0x7C00, 0xFC00, 0x3C00],
    4: [0, 1 << 31, 0x7FC00000, 0x7FC00001, 0xFFC00000, 0x7F800000, 0xFF800000, 0x3F800000],
    8: [
        0,
        1 << 63,
        0x7FF8 << 48,
        0x7FF8 << 48 | 1,
        0xFFF8 << 48,
        0x7FF << 52,
        0xFFF << 52,
        0x3FF << 52,
    ],
}
_STRINGS = [
    "",
    "\0",
    "a",
    "a\0",
    "a\1",
    "b",
    "é",
    "shared long prefix 1",
    "shared long prefix 2",
    "x" * 200,
]


def random_type(rng, depth=3, *, has_order=False):
    if depth == 0 or rng.random() < 0.35:
        return rng.choice(ORDERED_SCALARS if has_order else SCALARS)

    def child():
        return random_type(rng, depth - 1, has_order=has_order)

    def fields(least):
        return [pa.field(rng.choice("abc"), child()) for _ in range(rng.randint(least, 3))]

    def union():
        members = fields(1)
        return pa.union(
            members, rng.choice(["sparse", "dense"]), rng.sample(range(100), len(members))
        )

    def encoded(make, *index_types):
        values = child()
        return (
            values
            if T.is_dictionary(values) or T.is_run_end_encoded(values)
            else make(rng.choice(index_types), values)
        )

    makers = [
        lambda: pa.list_(child()),
        lambda: pa.list_(pa.field("element", child(), metadata={"note": "kept"})),
        lambda: pa.large_list(child()),
        lambda: rng.choice([pa.list_view, pa.large_list_view])(child()),
        lambda: pa.list_(child(), rng.choice([0, 1, 3])),
        lambda: pa.struct(fields(0)),
        lambda: pa.map_(rng.choice([pa.string(), pa.int32()]), child()),
        lambda: encoded(pa.dictionary, pa.int8(), pa.uint16(), pa.int32()),
        lambda: encoded(pa.run_end_encoded, pa.int16(), pa.int32(), pa.int64()),
        lambda: pa.fixed_shape_tensor(pa.float32(), [2, 2]),
    ]
    return rng.choice(makers if has_order else [*makers, union])()


def random_schema(rng, columns=4, **options):
    fields = [
        pa.field(f"c{i}", random_type(rng, **options), metadata={"n": str(i)})
        for i in range(columns)
    ]
    return pa.schema(fields, {"origin": "test"})


def random_batch(rng, schema, rows):
    return pa.RecordBatch.from_arrays(
        [random_array(rng, f.type, rows) for f in schema], schema=schema
    )


def seeded_batch(seed):
    rng = random.Random(seed)
    return random_batch(rng, random_schema(rng, rng.randint(1, 4)), rng.choice([0, 1, 7, 40]))


def random_array(rng, t, count, nulls=None):
    skipped = rng.choice([0, 0, 3, 8])
    nulls = rng.choice([0, 0, 0.2, 0.9]) if nulls is None else nulls
    return _whole_array(rng, t, skipped + count + rng.choice([0, 2]), nulls).slice(skipped, count)


def _packed(numbers, width):
    return pa.py_buffer(b"".join((n % (1 << 8 * width)).to_bytes(width, "little") for n in numbers))


def _with_runs(rng, count, draw):
    values, stickiness = [], rng.choice([0, 0, 0.9])
    for _ in range(count):
        values.append(values[-1] if values and rng.random() < stickiness else draw())
    return values


def _number(rng, t, bits):
    if T.is_floating(t):
        return (
            rng.choice(_SPECIAL_FLOATS[t.byte_width])
            if rng.random() < 0.4
            else rng.getrandbits(t.bit_width)
        )
    if T.is_time(t):
        return rng.randrange(86_400)
    if T.is_decimal(t):
        return rng.choice([-1, 1]) * rng.randrange(10 ** rng.randint(0, t.precision))
    if rng.random() < 0.1:
        return rng.choice([0, -1, 1 << t.bit_width >> 1, (1 << t.bit_width >> 1) - 1])
    return rng.getrandbits(rng.randint(0, bits)) * (
        1 if is_opaque(t) or T.is_unsigned_integer(t) else rng.choice([-1, 1])
    )


def _whole_array(rng, t, count, nulls):
    if isinstance(t, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(t, _whole_array(rng, t.storage_type, count, nulls))
    if T.is_null(t):
        return pa.nulls(count)
    is_valid = _with_runs(rng, count, lambda: rng.random() >= nulls)
    validity = pa.array(is_valid, pa.bool_()).buffers()[1] if nulls else None

    def build(buffers, children=None, validity=validity):
        return pa.Array.from_buffers(t, count, [validity, *buffers], children=children)

    if T.is_boolean(t):
        return build(pa.array(_with_runs(rng, count, lambda: rng.random() < 0.5), t).buffers()[1:])
    if is_bytes_like(t):
        return build(
            pa.array(_with_runs(rng, count, lambda: rng.choice(_STRINGS)), t).buffers()[1:]
        )
    if T.is_dictionary(t):
        has_nulls = not T.is_union(value_type(t))  # A null cannot come back as a null of a union.
        indices = [None if has_nulls and not valid else rng.randrange(5) for valid in is_valid]
        entries = random_array(rng, t.value_type, 5, None if nulls else 0)
        return pa.DictionaryArray.from_arrays(pa.array(indices, t.index_type), entries)
    if T.is_nested(t) or T.is_run_end_encoded(t):
        return _nested_array(rng, t, count, build)
    bits = rng.choice([3, 12, t.bit_width])
    return build([_packed(_with_runs(rng, count, lambda: _number(rng, t, bits)), t.bit_width // 8)])


def _nested_array(rng, t, count, build):
    types = [t.field(i).type for i in range(t.num_fields)]
    if T.is_struct(t):
        return build([], [random_array(rng, each, count) for each in types])
    if T.is_fixed_size_list(t):
        return build([], [random_array(rng, t.value_type, count * t.list_size)])
    if T.is_run_end_encoded(t):
        ends = [end for end in range(1, count + 1) if end == count or rng.random() < 0.3]
        return build(
            [], [pa.array(ends, t.run_end_type), random_array(rng, t.value_type, len(ends))], None
        )
    if T.is_union(t):
        buffers = [_packed([rng.choice(t.type_codes) for _ in range(count)], 1)]
        buffers += [_packed(range(count), 4)] if t.mode == "dense" else []
        return build(buffers, [random_array(rng, each, count) for each in types], None)

    longest = rng.choice([2, 4, 80]) if not T.is_nested(types[0]) and count < 100 else 3
    sizes = [rng.randint(0, longest) for _ in range(count)]
    offsets = list(itertools.accumulate(sizes, initial=rng.choice([0, 2])))
    width = 8 if T.is_large_list(t) or T.is_large_list_view(t) else 4
    if T.is_map(t):
        fields = (
            random_array(rng, t.key_type, offsets[-1], 0),
            random_array(rng, t.item_type, offsets[-1]),
        )
        return build(
            [_packed(offsets, width)],
            [pa.Array.from_buffers(types[0], offsets[-1], [None], children=fields)],
        )
    items = random_array(rng, t.value_type, offsets[-1])
    if T.is_list(t) or T.is_large_list(t):
        return build([_packed(offsets, width)], [items])
    starts = [rng.randint(0, len(items) - size) for size in sizes]
    return build([_packed(starts, width), _packed(sizes, width)], [items])
