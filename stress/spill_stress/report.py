"""A record as one HTML file that needs nothing else, or as a picture."""

import collections
import html
import importlib.util
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from spill_memory import format_size
from spill_memory.timeline import VERSION, check_json_output

_NO_CHARTS = "Charts need matplotlib: install spill with the extra 'plot'"
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>
  body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; color: #222; }}
  svg {{ width: 100%; height: auto; }}
  table {{ border-collapse: collapse; margin: 1.5rem 0; font-variant-numeric: tabular-nums; }}
  th, td {{ padding: .2rem 1.5rem .2rem 0; text-align: left; border-bottom: 1px solid #ddd; }}
</style>
<h1>{title}</h1>
<p>{description}</p>
{body}
</html>
"""


def check_paths(output: Path, *, with_json: bool) -> None:
    if output.suffix not in (".html", ".svg", ".png"):
        raise ValueError(f"a report is an .html, .svg or .png file, not {output.name!r}")
    if not output.absolute().parent.is_dir():
        raise OSError(f"the folder of {str(output)!r} does not exist")
    if output.suffix != ".html" and not _can_plot():
        raise ValueError(_NO_CHARTS)
    if with_json:
        check_json_output(output.with_suffix(".json"), "report")


def read_record(path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = {"name": path.stem, **json.loads(path.read_bytes())}
        if record["version"] > VERSION:
            raise OSError(f"{str(path)!r} has version {record['version']}: upgrade spill")
        list(_tables(record))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{str(path)!r} is not a timeline that spill recorded") from None
    return record


def write(record: dict[str, Any], output: Path, *, with_json: bool) -> None:
    if with_json:
        output.with_suffix(".json").write_text(json.dumps(record))
    if output.suffix != ".html":
        output.write_bytes(_picture(record, output.suffix[1:]))
        return
    chart = f"<p>{html.escape(_NO_CHARTS)}</p>"
    if _can_plot():
        svg = _picture(record, "svg").decode()
        chart = svg[svg.index("<svg") :]
    title, description = (html.escape(str(record.get(key, ""))) for key in ("name", "description"))
    body = "\n".join([chart, *_tables(record)])
    output.write_text(_PAGE.format(title=title, description=description, body=body), "utf-8")


def _can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def _picture(record: dict[str, Any], image_format: str) -> bytes:
    from spill_stress.charts import picture

    return picture(record, image_format)


def _tables(record: dict[str, Any]) -> Iterator[str]:
    if "sweep" in record:
        yield _table(
            ["Limit", "Seconds", "Spilled", "Peak resident", "Failures"],
            (
                [
                    format_size(point["limit_bytes"]),
                    f"{point['seconds']:.1f}",
                    format_size(point["written_bytes"]),
                    format_size(max(point["peak_resident_bytes"], 0)),
                    "; ".join(point["failures"]),
                ]
                for point in record["sweep"]
            ),
        )
        return
    if jobs := record.get("jobs"):
        yield _table(
            ["Job", "Start", "Seconds", "Result"],
            ([j["name"], f"{j['start']:g}", f"{j['seconds']:.1f}", j["result"]] for j in jobs),
        )
    yield _table(["Over the whole run", ""], _totals(record))
    yield _table(
        ["Consumer", "Peak", "Times made to spill", "Freed", "Seconds waiting"], _consumers(record)
    )


def _totals(record: dict[str, Any]) -> Iterator[Sequence[str]]:
    samples, outside_bytes = record["samples"], record["outside_bytes"]
    peak_bytes = max(sample["resident_bytes"] for sample in samples)
    yield "Seconds", f"{samples[-1]['seconds']:.1f}"
    yield "Highest limit", format_size(max(sample["limit_bytes"] for sample in samples))
    yield "Baseline: resident, but outside the budget", format_size(max(outside_bytes, 0))
    yield "Peak resident, above that", format_size(max(peak_bytes - outside_bytes, 0))
    yield "Written to spill files", format_size(samples[-1]["written_bytes"])
    yield "Peak on disk", format_size(max(sample["disk_bytes"] for sample in samples))
    for kind in ("spill", "wait", "refusal"):
        yield f"{kind.capitalize()}s", f"{record['event_counts'].get(kind, 0):,}"


def _consumers(record: dict[str, Any]) -> Iterator[Sequence[str]]:
    peaks: collections.Counter[str] = collections.Counter()
    for sample in record["samples"]:
        peaks |= collections.Counter(sample["consumers"])
    for name, peak_bytes in peaks.most_common():
        own = [event for event in record["events"] if event["consumer"] == name]
        freed = [event["bytes"] for event in own if event["kind"] == "spill"]
        waited = sum(event["duration_seconds"] for event in own if event["kind"] == "wait")
        yield (
            name,
            format_size(peak_bytes),
            f"{len(freed):,}",
            format_size(sum(freed)),
            f"{waited:.2f}",
        )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(["<table>", line(header, "th"), *(line(r, "td") for r in rows), "</table>"])
