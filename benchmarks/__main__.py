"""Every figure of the docs, in one run. After a cut, the same command goes on where it stopped.

Each part's tables are saved as Markdown in the data folder, under `report`. To start afresh, delete
that and `runs.json`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

_CHART = Path(__file__).parents[1] / "docs" / "limits.png"
# `limits` comes before `jobs`, which uses some of its runs, and would cut the slower peers short.
_PARTS = {
    "spark": "--rounds 3",
    "cluster": "--rounds 3",
    "limits": "--resume --rounds 1 --timeout 120",
    "jobs": "--resume --rounds 1 --race",
    "threads": "",
    "formats": "",
    "selectivity": "--selectivities 0.01 1",
    "training": "--timeout 110",
    "scale": "",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    options = parser.parse_args()
    (folder := options.data / "report").mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        if not (report := folder / f"{part}.md").exists():
            command = [sys.executable, "-m", f"benchmarks.{part}", *_PARTS[part].split()]
            command += [] if part == "formats" else ["--data", options.data]
            command += ["--chart", _CHART] if part == "limits" else []
            with (unfinished := report.with_suffix(".unfinished")).open("w") as file:
                subprocess.run(command, stdout=file, check=True)
            unfinished.rename(report)
        print(f"## {part}\n\n{report.read_text()}", flush=True)


if __name__ == "__main__":
    main()
