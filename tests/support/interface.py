"""What a program may rely on, as JSON. At a release, keep it in `tests/golden`:

PYTHONPATH=tests python -m support.interface > tests/golden/release-N.json
"""

import dataclasses
import inspect
import json
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq

import spill
import spill_stress
from spill.cli.commands import spill as spill_command
from spill_stress.cli import stress as stress_command

_PROTOCOLS = "__init__", "__iter__", "__len__", "__enter__", "__exit__", "__arrow_c_stream__"
# Users are given these, and never make them.
_GIVEN = "Plan", "GroupBy", "Reader", "Reservation"
_KEYS = {
    "int8": pa.array(range(-20, 20), pa.int8()),
    "uint64": pa.array([2**64 - 1 - n for n in range(40)], pa.uint64()),
    "float": pa.array([-0.0, float("nan"), None, *(n / 3 for n in range(37))]),
    "text": pa.array([None, *("é" * n for n in range(39))]),
    "instant": pa.array(range(40), pa.timestamp("us")),
    "list": pa.array([list(range(n)) for n in range(40)]),
    "struct": pa.array([{"a": n, "b": str(n)} for n in range(40)]),
}


def names():
    """Each with its parameters, or an error's bases, or None."""
    found = {}
    for module in spill, spill_stress:
        for name in module.__all__:
            found |= _described(f"{module.__name__}.{name}", getattr(module, name))
    return found


def _described(name, value):
    if inspect.isfunction(value):
        return {name: list(map(_parameter, inspect.signature(value).parameters.values()))}
    if not inspect.isclass(value):
        return {name: None}
    if issubclass(value, Exception):
        return {f"{name} is {base.__name__}": None for base in value.__mro__ if _is_public(base)}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    found = dict.fromkeys([name, *(f"{name}.{field.name}" for field in fields)])
    for member, each in inspect.getmembers(value):
        is_protocol = member in _PROTOCOLS and inspect.isfunction(each)
        is_hidden = member == "__init__" and value.__name__ in _GIVEN
        if (is_protocol or not member.startswith("_")) and not is_hidden:
            found |= _described(f"{name}.{member}", each)
    return found


def _is_public(error):
    return error.__module__ == "builtins" or error.__name__ in spill.__all__


def _parameter(parameter):
    has_default = parameter.default is not parameter.empty
    return [parameter.name, parameter.kind.name, repr(parameter.default) if has_default else None]


def flags():
    """Each spelling of each flag, and each argument."""
    found = {}
    for program, group in {"spill": spill_command, "spill-stress": stress_command}.items():
        for name, command in {"": group, **group.commands}.items():
            for parameter in command.params:
                for spelling in parameter.opts + parameter.secondary_opts:
                    found[" ".join(filter(None, [program, name, spelling]))] = {
                        "is_required": parameter.required,
                        "is_switch": getattr(parameter, "is_flag", False),
                        "choices": list(getattr(parameter.type, "choices", ())),
                    }
    return found


def shuffles():
    plan = spill.scan(pa.table({"n": range(40)}))
    return {
        str(seed): plan.shuffle(seed=seed).to_reader().read_all()["n"].to_pylist()
        for seed in (0, 1, 42, -1, 2**63, 2**70 + 5)
    }


def partitions():
    """The partition of each row, by each key and by two."""
    plan, found = spill.scan(pa.table({"n": range(40), **_KEYS})), {}
    for keys in [*_KEYS, "int8,text"]:
        with tempfile.TemporaryDirectory() as folder:
            files = plan.write(f"{folder}/out", partition_by=keys.split(","), partitions=13).files
            rows = [pq.read_table(file)["n"].to_pylist() for file in files]
        found[keys] = [next(p for p, own in enumerate(rows) if n in own) for n in range(40)]
    return found


if __name__ == "__main__":
    sections = (
        f'"{section.__name__}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in section().items())
        + "\n}"
        for section in (names, flags, shuffles, partitions)
    )
    print("{" + ",\n".join(sections) + "}")
