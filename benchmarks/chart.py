"""The README's picture: time and peak memory against the limit."""

import math
from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.journal import Entry
from spill_memory import format_size

ByLimit = Mapping[int, Mapping[str, Entry]]

_JOBS = {"sort-nested": "Sorting nested rows", "sort-flat": "Sorting narrow rows"}
_ENGINES = {
    "spill": {"label": "spill", "color": "#d95f02", "marker": "o", "linewidth": 2.5, "zorder": 3},
    "duckdb": {"label": "DuckDB", "color": "#1b3a57", "marker": "s"},
    "polars": {"label": "Polars", "color": "#3f88c5", "marker": "^"},
    "datafusion": {"label": "DataFusion", "color": "#1b9e77", "marker": "D"},
    "chdb": {"label": "chDB", "color": "#8a8a8a", "marker": "v"},
}


def draw(results: Mapping[str, ByLimit], path: Path) -> None:
    figure = Figure(figsize=(5 * len(results), 5.6), layout="constrained")
    columns = figure.subplots(2, len(results), sharex=True, squeeze=False).T
    for (job, by_limit), (time, memory) in zip(results.items(), columns, strict=True):
        time.set_title(_JOBS.get(job, job))
        _plot(by_limit, time, memory)
    columns[0][0].set_ylabel("Seconds")
    columns[0][1].set_ylabel("Peak memory")
    handles, labels = columns[0][1].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(path, dpi=100)


def _plot(by_limit: ByLimit, time: Axes, memory: Axes) -> None:
    """An engine has no point where it failed."""
    limits = list(by_limit)
    for engine in by_limit[limits[0]]:
        entries = [by_limit[limit][engine] for limit in limits]
        for axes, figure in ((time, "seconds"), (memory, "peak_bytes")):
            values = [math.nan if each.failure else getattr(each, figure) for each in entries]
            axes.plot(limits, values, **_ENGINES[engine])
    memory.plot(limits, limits, "--", color="#b00020", linewidth=1, label="the limit")
    time.set_ylim(bottom=0)
    memory.set(xscale="log", yscale="log", xlabel="The limit that each was given")
    for axis in (memory.xaxis, memory.yaxis):
        axis.set_ticks(limits, map(format_size, limits))
        axis.minorticks_off()
    for axes in (time, memory):
        axes.spines[["top", "right"]].set_visible(False)
