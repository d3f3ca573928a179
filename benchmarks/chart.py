"""The README's picture of one run of the jobs."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.journal import Entry

_JOBS = {
    "sort-embeddings": "Sort embeddings",
    "sort-nested": "Sort nested rows",
    "pipeline": "Join those, then sort",
    "sort-flat": "Sort narrow rows",
}
_ENGINES = {
    "spill": ("spill", "#d95f02"),
    "duckdb": ("DuckDB", "#34546e"),
    "polars": ("Polars", "#6f97b5"),
    "datafusion": ("DataFusion", "#9fbad0"),
    "chdb": ("chDB", "#d0dde8"),
}
_LABEL_BACKGROUND = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}


def draw(results: Mapping[str, Mapping[str, Entry]], limit_bytes: int, path: Path) -> None:
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True)
    jobs, legend = [job for job in _JOBS if job in results], {}
    for row, job in enumerate(jobs):
        for place, (engine, (label, colour)) in enumerate(_ENGINES.items()):
            if (entry := results[job].get(engine)) is None:
                continue
            y = row + 0.17 * place - 0.34
            for axes, value in ((time, entry.seconds), (memory, entry.peak_bytes / 1e6)):
                legend[label] = bars = axes.barh(
                    y, 0 if entry.failure else value, 0.15, color=colour
                )
                text = entry.failure or f"{value:,.0f}"
                axes.bar_label(bars, [text], padding=3, fontsize=8, bbox=_LABEL_BACKGROUND)
    memory.axvline(limit_bytes / 1e6, color="#b00020", linestyle="--", linewidth=1, zorder=0)
    time.set_yticks(range(len(jobs)), [_JOBS[job] for job in jobs])
    time.invert_yaxis()
    time.set_title("Seconds")
    memory.set_title(f"Peak memory in MB, with the limit set to {limit_bytes / 1e6:.0f}")
    for axes in (time, memory):
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)
