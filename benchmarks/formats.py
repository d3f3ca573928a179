"""Lazy rows, raw blocks and varints beside their alternatives, on one core."""

import functools
import statistics
import time
from collections.abc import Callable

import numpy as np
import pyarrow as pa

import spill
import spill_kernels as jit
from benchmarks import workloads
from benchmarks.report import print_header, print_row, print_setting
from benchmarks.row_layouts import avro_bytes, compact_row_bytes, unsafe_row_bytes

_ROUNDS = 41


def seconds(*tasks: Callable[[], object]) -> list[float]:
    """Medians. The tasks take turns, so that a slow spell of the machine hits them all."""
    times: list[list[float]] = [[] for _ in tasks]
    for _ in range(_ROUNDS):
        for task, own in zip(tasks, times, strict=True):
            started = time.perf_counter()
            task()
            own.append(time.perf_counter() - started)
    return [statistics.median(own) for own in times]


def ipc_stream(batch: pa.RecordBatch, codec: str = "none") -> pa.Buffer:
    options = pa.ipc.IpcWriteOptions(
        compression=None if codec == "none" else codec, use_threads=False
    )
    with pa.ipc.new_stream(
        sink := pa.BufferOutputStream(), batch.schema, options=options
    ) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def ipc_round_trip(batch: pa.RecordBatch, codec: str) -> None:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    pa.ipc.open_stream(ipc_stream(batch, codec), options=options).read_next_batch().validate(
        full=True
    )


def block_round_trip(batch: pa.RecordBatch, codec: str) -> None:
    spill.decode_block(spill.encode_block(batch, codec=codec), batch.schema)


def moved_block_round_trip(batch: pa.RecordBatch) -> None:
    """Both as read from a file or a socket, which `encode_block` cannot align for us."""
    spill.decode_block(spill.encode_block(batch).to_pybytes(), batch.schema)


def moved_ipc_round_trip(batch: pa.RecordBatch) -> None:
    pa.ipc.open_stream(ipc_stream(batch).to_pybytes()).read_next_batch().validate(full=True)


def row_speed(batches: dict[str, pa.RecordBatch]) -> None:
    print_header(["8 MB of", "Random `take`", "`encode_rows`", "`decode_rows`"])
    for name, batch in batches.items():
        order, rows = (
            pa.array(np.random.default_rng(0).permutation(len(batch))),
            spill.encode_rows(batch),
        )
        take, *ours = seconds(
            functools.partial(batch.take, order),
            functools.partial(spill.encode_rows, batch),
            functools.partial(spill.decode_rows, rows, batch.schema),
        )
        print_row(
            name,
            f"{take * 1e3:.1f} ms",
            *(f"{t * 1e3:.1f} ms, {take / t:.2f}× as fast" for t in ours),
        )


def row_size(batches: dict[str, pa.RecordBatch]) -> None:
    print_header(
        [
            "Share of Arrow's size: plain / LZ4 / zstd",
            "Lazy rows",
            "Avro",
            "Arrow IPC",
            "UnsafeRow",
            "CompactRow",
        ]
    )
    for name, batch in batches.items():
        encoded = spill.encode_rows(batch).buffers()[2], avro_bytes(batch), ipc_stream(batch)
        sizes = [
            [len(data), *(pa.compress(data, codec).size for codec in ("lz4", "zstd"))]
            for data in encoded
        ]
        sizes += [
            [size_of(batch.to_struct_array())] for size_of in (unsafe_row_bytes, compact_row_bytes)
        ]
        print_row(
            name, *(" / ".join(f"{size / batch.nbytes:.3f}" for size in each) for each in sizes)
        )


def blocks(batches: dict[str, pa.RecordBatch]) -> None:
    print_header(
        [
            "Block / IPC stream",
            "Codec",
            "Bytes at 100 rows",
            "Round trip at 100 rows",
            "Round trip at 8 MB",
        ]
    )
    for name, batch in batches.items():
        for codec in ("none", "lz4", "zstd"):
            small, trips = batch[:100], (block_round_trip, ipc_round_trip)
            cells = [
                _beside(*(functools.partial(f, rows, codec) for f in trips))
                for rows in (small, batch)
            ]
            encoded = spill.encode_block(small, codec=codec), ipc_stream(small, codec)
            sizes = " / ".join(f"{each.size:,}" for each in encoded)
            print_row(name, codec, sizes, *cells)
        moved = moved_block_round_trip, moved_ipc_round_trip
        print_row(
            name,
            "none, copied between",
            "",
            "",
            _beside(*(functools.partial(f, batch) for f in moved)),
        )


def _beside(block: Callable[[], None], ipc: Callable[[], None]) -> str:
    ours, theirs = seconds(block, ipc)
    return f"{ours * 1e3:.2f} / {theirs * 1e3:.2f} ms = {ours / theirs:.2f}"


def varints() -> None:
    def on(path: jit.VarintPath, task: Callable[..., object], *args: object) -> None:
        with jit.varint_path(path):
            task(*args)

    print_header(["ns per varint: encode / decode", "pdep", "portable"])
    rng, count, totals = np.random.default_rng(0), 500_000, np.zeros(2)
    for label, bits in {"1 byte": 6, "1 to 3 bytes": 20, "1 to 8 bytes": 54}.items():
        values = (2 ** (bits * rng.random(count))).astype(np.int64)
        batch = pa.record_batch({"values": pa.FixedSizeListArray.from_arrays(values, 100)})
        tasks = (
            (spill.encode_rows, batch),
            (spill.decode_rows, spill.encode_rows(batch), batch.schema),
        )
        timed = seconds(
            *(functools.partial(on, path, *task) for path in ("pdep", "portable") for task in tasks)
        )
        times = np.reshape(timed, (2, 2)) / count * 1e9
        totals += times.sum(axis=1)
        print_row(label, *(f"{encode:.1f} / {decode:.1f}" for encode, decode in times))
    faster = "pdep" if totals[0] < totals[1] else "portable"
    print(f"\nThe faster path is {faster}, and the default here is {jit.default_varint_path()}.")


def main() -> None:
    pa.set_cpu_count(1)
    print_setting(["lazyspill", "pyarrow", "fastavro"])
    batches = {name: next(workloads.batches(name, 0)) for name in workloads.WORKLOADS}
    for table in (row_speed, row_size, blocks):
        table(batches)
        print()
    varints()


if __name__ == "__main__":
    main()
