"""Small sound files, with every layout that the readers know."""

import functools

import pyarrow as pa
import pyarrow.parquet as pq

import spill
from support.files import write_file
from support.plans import collect
from support.random_data import random_batch, random_schema
from support.random_lists import random_field, random_value

_ENCODINGS = {
    "INT32": ["DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"],
    "INT64": ["DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"],
    "FLOAT": ["BYTE_STREAM_SPLIT"],
    "DOUBLE": ["BYTE_STREAM_SPLIT"],
    "BYTE_ARRAY": ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"],
    "BOOLEAN": ["RLE"],
}


def write_sample(rng, path, is_indexed):
    parquet = functools.partial(_write_parquet, is_indexed=is_indexed)
    write = {".parquet": parquet, ".spill": _write_spill}.get(path.suffix, _write_ipc)
    write(rng, path, rng.choice([3, 12, 40, 150]))


def _any_types(rng, rows, batches=1):
    schema = random_schema(rng, rng.randint(1, 3), depth=2)
    return pa.Table.from_batches(random_batch(rng, schema, rows // batches) for _ in range(batches))


def _lists(rng, rows):
    fields = [random_field(rng, "a", rng.randint(1, 2), ("list", "large", "fixed", "map"))]
    fields += [random_field(rng, name, 1) for name in "bc"[: rng.randrange(3)]]
    nulls = rng.choice([0, 0.2])
    columns = [[random_value(rng, field, nulls) for _ in range(rows)] for field in fields]
    return pa.table(columns, schema=pa.schema(fields))


def _write_parquet(rng, path, rows, is_indexed):
    table = rng.choice([_any_types, _lists, _lists])(rng, rows)
    codec = rng.choice(["none"] * 6 + ["snappy"] * 3 + ["zstd", "gzip", "lz4", "brotli"])
    if rng.random() < 0.15:
        spill.scan(table).write(path, compression=codec, overwrite=True, sync=False)
        return
    # pyarrow's writer aborts on some slices, and on the types that ours refuses.
    spill.scan(table[:0]).write(path, overwrite=True, sync=False)
    table = collect(spill.scan(table))
    options = {
        "compression": codec,
        "data_page_version": rng.choice(["1.0", "2.0"]),
        "max_rows_per_page": rng.choice([7, 1000]),
        "dictionary_pagesize_limit": rng.choice([40, None]),
        "row_group_size": rng.choice([rows, rows, rows // 2 + 1, rows // 2 + 1, rows // 20 + 1]),
        "write_page_checksum": rng.random() < 0.15,
        "write_page_index": is_indexed,
        "write_statistics": rng.random() < 0.5,
        "store_schema": rng.random() < 0.25,
        "use_deprecated_int96_timestamps": rng.random() < 0.5,
    }
    pq.write_table(table, path, **options)
    if rng.random() < 0.5:
        encodings = {
            leaf.path: rng.choice(["PLAIN", *_ENCODINGS.get(leaf.physical_type, ())])
            for leaf in pq.read_metadata(path).schema
        }
        pq.write_table(table, path, use_dictionary=False, column_encoding=encodings, **options)


def _write_ipc(rng, path, rows):
    table = _any_types(rng, rows, rng.choice([1, 3]))
    write_file(
        path,
        table,
        rng.choice([None, None, 8, 8, 2]),
        rng.choice([None, None, None, "lz4", "zstd"]),
    )


def _write_spill(rng, path, rows):
    write_file(path, _any_types(rng, rows), rng.choice([None, 8]), rng.choice(["none", "lz4"]))
