"""Seeded random lists of the kinds that our own Parquet kernels read and write."""

import pyarrow as pa

LEAVES = {
    pa.int32(): lambda rng: rng.choice([0, -1, rng.randrange(-(2**31), 2**31)]),
    pa.uint64(): lambda rng: rng.choice([7, rng.randrange(2**64)]),
    pa.float32(): lambda rng: rng.randrange(50) / 4,
    pa.float64(): lambda rng: rng.random(),
    pa.string(): lambda rng: "é" * rng.randrange(12),
    pa.large_binary(): lambda rng: rng.randbytes(rng.choice([0, 1, 40])),
}


def random_field(rng, name, depth, kinds=("list", "large", "fixed", "map", "struct", "leaf")):
    def child(name):
        return random_field(rng, name, depth - 1)

    data_type = {
        "list": lambda: pa.list_(child("element")),
        "large": lambda: pa.large_list(child("element")),
        "fixed": lambda: pa.list_(child("element"), rng.randint(1, 3)),
        "map": lambda: pa.map_(pa.string(), child("value")),
        "struct": lambda: pa.struct([child(f"f{i}") for i in range(rng.randint(1, 3))]),
        "leaf": lambda: rng.choice(list(LEAVES)),
    }[rng.choice(kinds) if depth else "leaf"]()
    return pa.field(name, data_type, nullable=rng.random() < 0.7)


def random_value(rng, field, nulls):
    t = field.type
    if field.nullable and rng.random() < nulls:
        return None
    if t in LEAVES:
        return LEAVES[t](rng)
    if pa.types.is_struct(t):
        return {child.name: random_value(rng, child, nulls) for child in t}
    count = getattr(t, "list_size", rng.choice([0, 1, 2, 3, 3, 70 * (rng.random() < 0.1)]))
    if pa.types.is_map(t):
        return [(str(i), random_value(rng, t.item_field, nulls)) for i in range(count)]
    return [random_value(rng, t.value_field, nulls) for _ in range(count)]
