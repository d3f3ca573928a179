"""The pictures of a record. Only this module needs matplotlib."""

import collections
import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from spill.text import printable

_MEGABYTE = 1e6
_MAX_BANDS = 11
_STYLE = {
    "text.parse_math": False,  # Consumers' names are the user's, and may hold a $.
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_EVENT_COLOURS = {"spill": "#d95f02", "wait": "#7570b3", "refusal": "#e7298a"}
_PALETTES = "Blues", "Oranges", "Greens", "Purples", "Reds"


def picture(record: dict[str, Any], image_format: str) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure = _sweep(record["sweep"]) if "sweep" in record else _timeline(record)
        figure.savefig(image := io.BytesIO(), format=image_format, dpi=110)
    return image.getvalue()


def _timeline(record: dict[str, Any]) -> Figure:
    samples = record["samples"]
    figure = Figure((10, 6.2), layout="constrained")
    memory, events, disk = figure.subplots(3, sharex=True, height_ratios=[5, 1.2, 1.8])
    seconds = [sample["seconds"] for sample in samples]

    def megabytes(key: str) -> Any:
        return np.array([sample[key] for sample in samples]) / _MEGABYTE

    bands = _bands(samples)
    if bands:
        memory.stackplot(
            seconds, *bands.values(), labels=map(_shown, bands), colors=_colours(list(bands)), lw=0
        )
    memory.step(seconds, megabytes("limit_bytes"), "--", where="post", c="#c00000", label="limit")
    resident = megabytes("resident_bytes") - record["outside_bytes"] / _MEGABYTE
    memory.plot(seconds, resident, c="black", lw=1.2, label="resident, above the baseline")
    memory.set(ylabel="MB reserved", ylim=(0, None), xlim=(0, max(seconds[-1], 0.01)))
    memory.legend(loc="upper left", bbox_to_anchor=(1.01, 1), reverse=True)

    for row, (kind, colour) in enumerate(_EVENT_COLOURS.items()):
        own = (event for event in record["events"] if event["kind"] == kind)
        spans = [(e["seconds"], max(e["duration_seconds"], seconds[-1] / 500)) for e in own]
        events.broken_barh(spans, (row - 0.35, 0.7), color=colour, lw=0)
    events.set_yticks(range(3), ["made to spill", "waiting", "refused"])
    events.set_ylim(2.6, -0.6)

    disk.plot(seconds, megabytes("written_bytes"), c="#d95f02", label="written so far")
    disk.fill_between(seconds, megabytes("disk_bytes"), color="#fdd0a2", lw=0, label="on disk")
    disk.set(xlabel="seconds", ylabel="MB spilled", ylim=(0, None))
    disk.legend(loc="upper left", bbox_to_anchor=(1.01, 1))
    return figure


def _bands(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """The largest consumers by themselves, and the rest of each job's together."""
    series: dict[str, Any] = collections.defaultdict(lambda: np.zeros(len(samples)))
    for index, sample in enumerate(samples):
        for name, nbytes in sample["consumers"].items():
            series[name][index] = nbytes / _MEGABYTE
    owners = list(dict.fromkeys(map(_owner, series)))
    by_size = sorted(series, key=lambda name: -series[name].sum())
    largest = by_size[: max(_MAX_BANDS - len(owners), 3)]
    bands: dict[str, Any] = {}
    for owner in owners:
        own = [name for name in by_size if _owner(name) == owner]
        shown = [name for name in own if name in largest or len(own) == 1]
        if rest := [series[name] for name in own if name not in shown]:
            bands[f"{owner}: the rest" if owner else "the rest"] = sum(rest)
        bands |= {name: series[name] for name in reversed(shown)}
    return bands


def _owner(consumer: str) -> str:
    return consumer.rpartition(": ")[0]


def _colours(names: list[str]) -> list[Any]:
    """A hue for each job, and a shade for each of its consumers."""
    counts = collections.Counter(map(_owner, names))
    if len(counts) == 1:
        return [matplotlib.colormaps["Set3"](index) for index in range(len(names))]
    return [
        matplotlib.colormaps[_PALETTES[number % len(_PALETTES)]](shade)
        for number, count in enumerate(counts.values())
        for shade in np.linspace(0.25, 0.75, count + 1)[1:]
    ]


def _shown(name: str) -> str:
    # matplotlib leaves out of a legend any label that starts with an underscore.
    return " " + printable(name if len(name) <= 36 else f"{name[:35]}…")


def _sweep(points: list[dict[str, Any]]) -> Figure:
    figure = Figure((10, 3.4), layout="constrained")
    limits = np.array([point["limit_bytes"] for point in points]) / _MEGABYTE
    has_failed = np.array([bool(point["failures"]) for point in points])
    panels = (
        ("seconds", 1, "seconds"),
        ("written_bytes", _MEGABYTE, "MB spilled"),
        ("peak_resident_bytes", _MEGABYTE, "peak MB resident, above the baseline"),
    )
    for axes, (key, unit, label) in zip(figure.subplots(1, 3), panels, strict=True):
        values = np.array([point[key] for point in points]) / unit
        axes.plot(limits[~has_failed], values[~has_failed], "o-", c="#1b6ca8")
        if has_failed.any():
            axes.plot(
                limits[has_failed], values[has_failed], "x", c="#c00000", label="a job failed"
            )
        if key == "peak_resident_bytes":
            axes.plot(limits, limits, "--", c="#c00000", label="limit")
            axes.legend()
        axes.set(xlabel="limit in MB", ylabel=label, xscale="log", ylim=(0, None))
        axes.set_xticks(limits, [f"{limit:,.0f}" for limit in limits])
        axes.minorticks_off()
    return figure
