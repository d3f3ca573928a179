"""Every run as it ends, so that a cut loses little, and peers need not run again."""

import dataclasses
import importlib.metadata
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from spill_stress.measure import Measurement


@dataclass
class Entry:
    """One engine, with one of its settings, on one job."""

    engine: str
    setting: str
    runs: list[Measurement] = field(default_factory=list)
    failure: str | None = None
    stats: dict[str, int] = field(default_factory=dict)
    size_ratio: float | None = None
    """Of its output to pyarrow's default for the same rows."""

    @property
    def seconds(self) -> float:
        return float("inf") if self.failure else median(run.seconds for run in self.runs)

    @property
    def peak_bytes(self) -> int:
        return max(run.peak_bytes for run in self.runs)

    def cell(self, limit_bytes: int) -> str:
        over = " (over)" * (self.peak_bytes > limit_bytes)
        return self.failure or f"{self.seconds:.1f} s, {self.peak_bytes / 1e6:,.0f} MB{over}"


class Journal:
    def __init__(self, path: Path, reused_engines: Collection[str]) -> None:
        self._path, self._reused_engines = path, reused_engines
        self._saved = json.loads(path.read_text()) if path.exists() else {}

    def entry(self, conditions: str, engine: str, setting: str) -> Entry:
        saved = self._saved.get(_key(conditions, engine, setting))
        if saved is None or engine not in self._reused_engines:
            return Entry(engine, setting)
        return Entry(**saved | {"runs": [Measurement(**run) for run in saved["runs"]]})

    def record(self, conditions: str, entry: Entry) -> None:
        self._saved[_key(conditions, entry.engine, entry.setting)] = dataclasses.asdict(entry)
        (unfinished := self._path.with_suffix(".new")).write_text(json.dumps(self._saved))
        unfinished.replace(self._path)


def _key(conditions: str, engine: str, setting: str) -> str:
    version = importlib.metadata.version("lazyspill" if engine.startswith("spill") else engine)
    return f"{conditions}, {engine} {version}, {setting}"
