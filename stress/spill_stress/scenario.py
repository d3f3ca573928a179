"""A scenario: who wants memory, how much, and when. `docs/stress.md` describes its TOML."""

import dataclasses
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

from spill_memory import parse_size

T = TypeVar("T")
OPERATIONS = "sort", "shuffle", "distinct", "group", "join"
_NAMED = resources.files("spill_stress") / "scenarios"
_SIZES = "size", "limit", "row_size", "disk_speed"


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    name: str
    operation: str
    size: int
    row_size: int = 1000
    hot_share: float = 0
    """Of the rows, those that have one key."""
    start: float = 0
    threads: int = 2

    def __post_init__(self) -> None:
        if self.operation not in OPERATIONS:
            raise ValueError(f"operation must be one of {', '.join(OPERATIONS)}")
        if not 0 <= self.hot_share <= 1:
            raise ValueError("hot_share must be from 0 to 1")


@dataclass(frozen=True, kw_only=True)
class HolderSpec:
    """A consumer that cannot spill."""

    name: str
    size: int
    start: float = 0
    seconds: float


@dataclass(frozen=True, kw_only=True)
class LimitChange:
    at: float
    limit: int


@dataclass(frozen=True, kw_only=True)
class Scenario:
    name: str
    description: str = ""
    limit: int
    disk_speed: int | None = None
    spill_codec: str = "auto"
    jobs: Sequence[JobSpec]
    holders: Sequence[HolderSpec] = ()
    limits: Sequence[LimitChange] = ()

    def at_limit(self, limit_bytes: int) -> "Scenario":
        """Its later limits keep their proportions."""
        scaled = [
            LimitChange(at=change.at, limit=change.limit * limit_bytes // self.limit)
            for change in self.limits
        ]
        return dataclasses.replace(self, limit=limit_bytes, limits=scaled)


def scenario_names() -> list[str]:
    return sorted(Path(entry.name).stem for entry in _NAMED.iterdir())


def load_scenario(name: str) -> Scenario:
    """One of `scenario_names`, or the path of a TOML file."""
    source = _NAMED / f"{name}.toml" if name in scenario_names() else Path(name)
    if not source.is_file():
        raise ValueError(f"{name!r} is neither a file nor one of {', '.join(scenario_names())}")
    try:
        table = {"name": Path(name).stem, **tomllib.loads(source.read_text())}
        for key, kind in (("jobs", JobSpec), ("holders", HolderSpec), ("limits", LimitChange)):
            if key in table:
                table[key] = [_built(kind, each, f"[[{key}]]") for each in table[key]]
        scenario = _built(Scenario, table, "the scenario")
        names = [each.name for each in scenario.jobs] + [each.name for each in scenario.holders]
        if len(set(names)) < len(names) or not scenario.limit:
            raise ValueError("it needs a limit, and a different name for each job and holder")
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot use the scenario {name!r}: {error}") from None
    return scenario


def _built(kind: type[T], table: dict[str, Any], place: str) -> T:
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key, value in dict(table).items():
        if key not in fields:
            raise ValueError(f"{place} has no setting {key!r}, but {', '.join(fields)}")
        if key in _SIZES:
            table[key] = parse_size(value)
        elif fields[key].type in (int, float) and not (
            isinstance(value, int | float) and value >= 0
        ):
            raise ValueError(f"{key} must be a number, and not negative, in {place}")
        elif fields[key].type is str and not isinstance(value, str):
            raise ValueError(f"{key} must be text in {place}")
    for key, field in fields.items():
        if key not in table and field.default is dataclasses.MISSING:
            raise ValueError(f"{place} lacks {key!r}")
    return kind(**table)
