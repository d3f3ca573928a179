"""One shuffled epoch of a Parquet file as tensors, from spill and from Hugging Face's datasets."""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.report import print_header, print_row, print_setting

_BATCH_ROWS, _BUFFER_ROWS, _SEED = 256, 10_000, 7
_LOADERS = {
    "spill": "spill",
    "map-arrow": "datasets, map-style, as Arrow",
    "map-torch": "datasets, map-style, its torch format",
    "stream": f"datasets, streaming with a buffer of {_BUFFER_ROWS:,}",
}


class Epoch(NamedTuple):
    first_seconds: float
    seconds: float
    mixing: float
    """The mean distance in the file between neighbours, against that of a uniform shuffle."""
    peak_bytes: int = 0


def _loader(name: str, path: str, workers: int, memory: str, scratch: str) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    import spill.torch

    # datasets has no type for a map.
    schema = pa.schema(field for field in pq.read_schema(path) if not pa.types.is_map(field.type))
    if name == "spill":
        options = {"shuffle_seed": _SEED, "memory": memory, "spill_dir": scratch, "fill": 0}
        dataset = spill.torch.Dataset(
            spill.scan(path).select(schema.names), batch_rows=_BATCH_ROWS, **options
        )
        return DataLoader(dataset, batch_size=None, num_workers=workers, collate_fn=dict)

    import datasets

    tensors = spill.torch.TensorConversion(schema, 0, None, None)
    rows = datasets.load_dataset(
        "parquet",
        data_files=path,
        split="train",
        columns=schema.names,
        features=datasets.Features.from_arrow_schema(schema),
        cache_dir=scratch,
        streaming=name == "stream",
    )
    if name == "stream":
        rows = rows.with_format("arrow").shuffle(seed=_SEED, buffer_size=_BUFFER_ROWS)
        return map(tensors, rows.iter(_BATCH_ROWS))
    # Its own format is several times as slow as spill's conversion, so it may use that instead.
    rows = rows.shuffle(seed=_SEED).with_format(name.removeprefix("map-"))
    batches = [slice(at, at + _BATCH_ROWS) for at in range(0, len(rows), _BATCH_ROWS)]
    convert = tensors if name == "map-arrow" else dict
    return DataLoader(rows, None, sampler=batches, num_workers=workers, collate_fn=convert)


def feed(name: str, path: str, workers: int, memory: str, scratch: str) -> Epoch:
    """The clock starts once the libraries are imported."""
    for module in "torch", "spill.torch", *["datasets"] * (name != "spill"):
        __import__(module)
    started, first_seconds, parts = time.perf_counter(), 0.0, []
    for batch in _loader(name, path, workers, memory, scratch):
        first_seconds = first_seconds or time.perf_counter() - started
        parts.append(batch["id"].numpy().copy())
    seconds, ids = time.perf_counter() - started, np.concatenate(parts)
    in_file = pq.read_table(path, columns=["id"])["id"].to_numpy()
    if not np.array_equal(np.sort(ids), in_file):
        raise SystemExit("the epoch does not have each row once")
    return Epoch(
        first_seconds, seconds, np.abs(np.diff(ids.argsort().argsort())).mean() * 3 / len(ids)
    )


def measured(name: str, path: Path, workers: int, memory: str, timeout: float) -> Epoch | str:
    """In a process of its own, whose resident size is sampled with those of its workers."""
    os.sync()
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        arguments = json.dumps([name, str(path), workers, memory, scratch])
        command = [sys.executable, "-m", __spec__.name, "--feed", arguments]
        quiet = os.environ | {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "HF_HUB_OFFLINE": "1"}
        process = psutil.Popen(command, stdout=subprocess.PIPE, env=quiet)
        peak_bytes, deadline = 0, time.monotonic() + timeout
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))
                for each in family if time.monotonic() > deadline else ():
                    each.kill()
            time.sleep(0.1)
        if process.returncode:
            return f"over {timeout:.0f} s" if time.monotonic() > deadline else "fails"
        return Epoch(*json.loads(process.stdout.read()))._replace(peak_bytes=peak_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=["embeddings", "nested"])
    parser.add_argument("--loaders", nargs="+", choices=_LOADERS, default=list(_LOADERS))
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--memory", default="512MB")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one run")
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    parser.add_argument("--feed", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.feed:
        print(json.dumps(feed(*options.feed)))
        return

    from benchmarks.jobs import table_path

    print_setting(["lazyspill", "pyarrow", "torch", "datasets"])
    print_header(["Table", "Loader", "Workers", "First batch", "Epoch", "Peak memory", "Mixing"])
    for table in options.tables:
        path, best = table_path(options.data, table, options.gigabytes), dict[bool, float]()
        for name in options.loaders:
            for workers in [0] if name == "stream" else options.workers:  # One file is one stream.
                epoch = measured(name, path, workers, options.memory, options.timeout)
                if isinstance(epoch, str):
                    print_row(table, _LOADERS[name], workers, "", epoch, "", "")
                    continue
                times = f"{epoch.first_seconds:.1f} s", f"{epoch.seconds:.1f} s"
                rest = f"{epoch.peak_bytes / 1e6:,.0f} MB", f"{epoch.mixing:.2f}"
                print_row(table, _LOADERS[name], workers, *times, *rest)
                if name != "stream":
                    best[name == "spill"] = min(best.get(name == "spill", math.inf), epoch.seconds)
        if len(best) == 2:
            print_row(table, "spill's speed", "", "", f"{best[False] / best[True]:.2f}×", "", "")


if __name__ == "__main__":
    main()
