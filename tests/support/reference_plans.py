"""The documented semantics of each operator, on lists of rows in plain Python."""

import collections

from support.reference_order import key_of, sorted_rows

MASK = 2**64 - 1


def mix(value):
    value = (value + 0x9E3779B97F4A7C15) & MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & MASK
    return value ^ value >> 31


def ranks(count, seed):
    first = mix(seed & MASK)
    return [mix((mix(position ^ first) + mix(first)) & MASK) for position in range(count)]


def shuffled(rows, seed):
    return [row for _, row in sorted(zip(ranks(len(rows), seed), rows, strict=True))]


def _key_maker(schema, names):
    indices = [schema.get_field_index(name) for name in names]
    return lambda row: tuple(key_of(schema[index].type, row[index]) for index in indices)


def _groups(schema, rows, names):
    groups, key = collections.defaultdict(list), _key_maker(schema, names)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def distinct(schema, rows, on, keep, order_by):
    numbered = [(*row, position) for position, row in enumerate(rows)]
    if keep == "last":
        flipped = {"ascending": "descending", "descending": "ascending"}
        numbered, order_by = numbered[::-1], [(name, flipped[way]) for name, way in order_by]
    winners = [
        group[0] for group in _groups(schema, sorted_rows(schema, numbered, order_by), on).values()
    ]
    return [row[:-1] for row in sorted(winners, key=lambda row: row[-1])]


def joined(left_schema, left, right_schema, right, on, how):
    left_keys, right_keys = (
        [schema.get_field_index(name) for name in on] for schema in (left_schema, right_schema)
    )
    others = [index for index in range(len(right_schema)) if index not in right_keys]
    by_key, key = _groups(right_schema, right, on), _key_maker(left_schema, on)
    result, matched = [], set()
    for row in left:
        matches = [] if any(row[i] is None for i in left_keys) else by_key.get(key(row), [])
        matched.update(map(id, matches))
        if how in ("semi", "anti"):
            result += [row] * (bool(matches) == (how == "semi"))
        else:
            result += [(*row, *(match[i] for i in others)) for match in matches]
            result += [(*row, *[None] * len(others))] * (not matches and how in ("left", "full"))
    for row in right if how in ("right", "full") else ():
        if id(row) not in matched:
            keys = dict(zip(left_keys, (row[i] for i in right_keys), strict=True))
            result.append((*map(keys.get, range(len(left_schema))), *(row[i] for i in others)))
    return result


def grouped(schema, rows, by, aggregates):
    def aggregate(group, function, name, settings=None):
        if settings:
            group = sorted_rows(schema, group, settings.get("order_by", []))
            group = group[-settings.get("last", 0) :][: settings.get("first")]
        index, t = schema.get_field_index(name), schema.field(name).type
        values = [row[index] for row in group]
        present = [value for value in values if value is not None]
        return {
            "count": lambda: len(present),
            "count_distinct": lambda: len({key_of(t, value) for value in present}),
            "sum": lambda: sum(present) if present else None,
            "min": lambda: min(present, key=lambda value: key_of(t, value), default=None),
            "max": lambda: max(present, key=lambda value: key_of(t, value), default=None),
            "first": lambda: values[0],
            "last": lambda: values[-1],
            "list": lambda: values,
        }[function]()

    return [
        (
            *(group[0][schema.get_field_index(name)] for name in by),
            *(
                len(group) if spec == "count" else aggregate(group, *spec)
                for spec in aggregates.values()
            ),
        )
        for group in _groups(schema, rows, by).values()
    ]


def group_heads(schema, rows, by, order_by, count):
    ordered = sorted_rows(schema, rows, [*((name, "ascending") for name in by), *order_by])
    return [row for group in _groups(schema, ordered, by).values() for row in group[:count]]


def joined_asof(left_schema, left, right_schema, right, on, by, direction, tolerance):
    own, theirs = (schema.get_field_index(on) for schema in (left_schema, right_schema))
    others = [index for index, name in enumerate(right_schema.names) if name not in (on, *by)]
    by_key, key = _groups(right_schema, right, by), _key_maker(left_schema, by)
    sign, result = 1 if direction == "backward" else -1, []
    for row in left:
        has_null = any(row[left_schema.get_field_index(name)] is None for name in (on, *by))
        near = [
            (sign * (row[own] - match[theirs]), -sign * place, match)
            for place, match in enumerate([] if has_null else by_key.get(key(row), []))
            if match[theirs] is not None
        ]
        near = [
            each for each in near if 0 <= each[0] <= (10**9 if tolerance is None else tolerance)
        ]
        result.append((*row, *(min(near)[2][index] if near else None for index in others)))
    return result
