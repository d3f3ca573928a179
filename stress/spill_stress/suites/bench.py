"""What a hard case has to work with: a folder, the real command, and checks."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spill_memory import parse_size
from spill_stress.measure import Measurement, measure
from spill_stress.tables import difference, read_output

LIMIT_BYTES = 512_000_000
HARD_CASES: dict[str, Callable[["Bench"], None]] = {}
_DIMENSIONS = 768


class CheckFailedError(Exception):
    pass


def hard_case(case: Callable[["Bench"], None]) -> Callable[["Bench"], None]:
    HARD_CASES[case.__name__.replace("_", "-")] = case
    return case


def check(holds: object, claim: str) -> None:
    if not holds:
        raise CheckFailedError(f"it should be that {claim}")


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder, self.rng = folder, np.random.default_rng(0)
        self.spill_dir, self.outputs = folder / "spill", folder / "outputs"
        self.spill_dir.mkdir()
        self.outputs.mkdir()
        self.runs = self.peak_bytes = 0
        self.stats: dict[str, Any] = {}

    def table(self, rows: int, **columns: Any) -> pa.Table:
        """With `id`, and a unique `key` unless one is given."""
        return pa.table({"id": np.arange(rows), "key": self.rng.permutation(rows), **columns})

    def embeddings(self, rows: int) -> pa.Array:
        values = self.rng.standard_normal(rows * _DIMENSIONS, np.float32)
        return pa.ListArray.from_arrays(np.arange(rows + 1) * _DIMENSIONS, values)

    def save(self, table: pa.Table, name: str = "in.parquet", **options: Any) -> str:
        """Returns its path, quoted for a command. By default, no column can be left in Parquet."""
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        if path.suffix == ".parquet":
            pq.write_table(table, path, **{"data_page_version": "1.0"} | options)
        else:
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table, **options)
        return shlex.quote(str(path))

    def command(self, words: str, output: str, limit_bytes: int | None = LIMIT_BYTES) -> list[str]:
        limit = [] if limit_bytes is None else ["--memory", str(limit_bytes)]
        spill_dir = [] if "--spill-dir" in words else ["--spill-dir", str(self.spill_dir)]
        places = ["-o", f"{self.outputs}/{output}", "--stats", str(self.folder / "stats.json")]
        return [
            sys.executable,
            "-m",
            "spill",
            *shlex.split(words),
            *limit,
            *spill_dir,
            *places,
            "--overwrite",
        ]

    def watch(
        self,
        command: list[str],
        limit_bytes: int = LIMIT_BYTES,
        environment: Mapping[str, str] | None = None,
    ) -> Measurement:
        run = measure(command, environment, timeout=1200)
        self.runs, self.peak_bytes = self.runs + 1, max(self.peak_bytes, run.peak_bytes)
        check(run.peak_bytes <= limit_bytes, f"{run.peak_bytes:,} bytes are within {limit_bytes:,}")
        check(not os.listdir(self.spill_dir), "no spill file is left")
        return run

    def spill(
        self,
        words: str,
        output: str = "out.arrows",
        limit_bytes: int = LIMIT_BYTES,
        environment: Mapping[str, str] | None = None,
    ) -> Path:
        """Run a command that must succeed."""
        run = self.watch(self.command(words, output, limit_bytes), limit_bytes, environment)
        check(run.exit_code == 0, f"`spill {words}` succeeds, but: {run.output[-1000:]}")
        self.stats = json.loads((self.folder / "stats.json").read_text())
        return self.outputs / output

    def spill_or_take_advice(self, words: str, output: str, limit_bytes: int) -> Path:
        """A refusal must keep the limit, and advise one that works and is not far too much."""
        run = self.watch(self.command(words, output, limit_bytes), limit_bytes)
        if not run.exit_code:
            return self.outputs / output
        advice = re.search(r"A limit of (\S+) would do", run.output)
        check(advice, f"`spill {words}` succeeds or gives advice, but: {run.output[-1000:]}")
        assert advice
        advised_bytes = parse_size(advice[1])
        if (less_bytes := advised_bytes * 2 // 3) > limit_bytes:
            run = self.watch(self.command(words, output, less_bytes), less_bytes)
            check(run.exit_code, f"two thirds of the {advice[1]} advised is too little")
        return self.spill(words, output, advised_bytes)

    def script(self, code: str, *arguments: object, limit_bytes: int = LIMIT_BYTES) -> str:
        run = self.watch([sys.executable, "-c", code, *map(str, arguments)], limit_bytes)
        check(run.exit_code == 0, f"the script succeeds, but: {run.output[-1000:]}")
        return run.output

    def expect(self, output: Path, expected: pa.Table) -> None:
        wrong = difference(read_output(output), expected)
        check(wrong is None, f"the rows are right, but {wrong}")

    def sorts(self, table: pa.Table, source: str, **options: Any) -> None:
        self.expect(self.spill(f"sort {source} --by key", **options), by_key(table))


def by_key(table: pa.Table) -> pa.Table:
    return table.take(np.argsort(table["key"].to_numpy(), kind="stable"))
