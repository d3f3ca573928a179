"""Inputs for the jobs that start from raw files: a crawl, a log of records, and a shop's events."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import workloads

_PAGE_BYTES, _RECORD_BYTES, _PAGES_PER_STEP, _FILES = 1950, 330, 2000, 8
# Each table's share of the shop's data, and the bytes of its rows.
_SHOP = {"events": (0.65, 28), "labels": (0.025, 25), "features": (0.325, 276)}
_ROWS_PER_USER, _ROWS_PER_GROUP, _DIMENSIONS = 100, 1_000_000, 64
_START, _DAY = 1_704_067_200_000_000, 86_400_000_000


def _steps(count: float, size: int) -> Iterator[np.ndarray]:
    total = max(int(count), 1)
    return (np.arange(start, min(start + size, total)) for start in range(0, total, size))


def _lines(columns: dict[str, object]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in pa.table(columns).to_pylist()).encode()


def pages(path: Path, gigabytes: float) -> None:
    """A folder of zstd JSON Lines. A fifth of the texts are another's, but for spaces and case."""
    path.mkdir()
    rng, earlier = np.random.default_rng(0), ["first"]
    for number in range(_FILES):
        with pa.output_stream(path / f"{number}.jsonl.zst") as file:
            for ids in _steps(gigabytes * 1e9 / _PAGE_BYTES / _FILES, _PAGES_PER_STEP):
                texts = workloads.text(rng, len(ids))["text"].to_pylist()
                for row in rng.integers(len(ids), size=len(ids) // 5):
                    texts[row] = f" {earlier[rng.integers(len(earlier))].capitalize()} "
                earlier += (text.strip() for text in texts[:100])
                sites = rng.integers(10**6, size=len(ids))
                columns = {
                    "id": ids + number * 10**8,
                    "url": [f"https://site{n % 9973}.example/page/{n}" for n in sites],
                    "lang": rng.choice(["en", "de", "fr"], len(ids), p=[0.9, 0.05, 0.05]),
                    "meta": [{"status": 200, "score": round(x, 4)} for x in rng.random(len(ids))],
                    "text": texts,
                }
                file.write(_lines(columns))


def vocabulary(path: Path, gigabytes: float) -> None:
    """It lacks the rarest words."""
    common = workloads.vocabulary()[:32_000].unique().to_pylist()
    path.write_text("\n".join(["<unknown>", *common]))


def records(path: Path, gigabytes: float) -> None:
    """One plain JSON Lines file, of short rows with numbers, text, lists and objects."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for ids in _steps(gigabytes * 1e9 / _RECORD_BYTES, 50_000):
            count = len(ids)
            words = workloads.WORDS.take(rng.integers(len(workloads.WORDS), size=8 * count))
            place = {"lat": rng.uniform(-90, 90, count), "lon": rng.uniform(-180, 180, count)}
            columns = {
                "id": ids,
                "user": rng.integers(10**7, size=count),
                "kind": words[:count],
                "price": pa.array(rng.integers(10**5, size=count) / 100, mask=ids % 10 == 0),
                "is_new": rng.random(count) < 0.3,
                "session": [rng.bytes(16).hex() for _ in ids],
                "place": pa.StructArray.from_arrays(place.values(), place),
                "tags": pa.ListArray.from_arrays(
                    np.sort(rng.integers(4 * count, size=count + 1)), words
                ),
                "items": rng.integers(10**6, size=(count, 8)).tolist(),
            }
            file.write(_lines(columns))


def _shop(name: str, first_day: int, days: int) -> Callable[[Path, float], None]:
    """Times never repeat, so that every engine has one right answer. They are in no order."""

    def write(path: Path, gigabytes: float) -> None:
        counts = {
            each: int(gigabytes * 1e9 * share / size) for each, (share, size) in _SHOP.items()
        }
        rng, count = np.random.default_rng([len(name), first_day]), counts[name]
        times = _START + first_day * _DAY + rng.permutation(count) * (days * _DAY // count)
        # Some users are far busier than others.
        users = (counts["events"] // _ROWS_PER_USER * rng.random(count) ** 2).astype(np.int64)
        columns = {"user": users, "ts": pa.array(times, pa.timestamp("us"))}
        if name == "features":
            values = rng.standard_normal(count * _DIMENSIONS, np.float32)
            columns["profile"] = pa.ListArray.from_arrays(
                np.arange(count + 1) * _DIMENSIONS, values
            )
            columns["age"] = rng.integers(18, 90, count, np.int32)
        else:
            columns["item"] = rng.zipf(1.1, count) % 10**6
        if name == "events":
            columns["seconds"] = rng.exponential(30, count).astype(np.float32)
        if name == "labels":
            columns["clicked"] = rng.random(count) < 0.1
        pq.write_table(pa.table(columns), path, _ROWS_PER_GROUP // (8 if name == "features" else 1))

    return write


RAW_DATA = {
    "pages": (pages, ""),
    "vocabulary": (vocabulary, ".txt"),
    "records": (records, ".jsonl"),
    "events": (_shop("events", 0, 60), ".parquet"),
    "labels": (_shop("labels", 60, 14), ".parquet"),
    "features": (_shop("features", 30, 44), ".parquet"),
}
"""What writes each, and how its name ends."""
