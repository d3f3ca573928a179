"""A damaged file gives its rows, or those that pyarrow gives and validates, or names itself."""

import contextlib
import itertools
import os
import random
import resource
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import spill
from fuzz.mutation import mutate, mutate_in_place
from fuzz.samples import write_sample
from spill.cli.inspect import inspect
from support.values import rows_of

_INPUTS_PER_FILE, _CHILD_BYTES = 50, 4 << 30
_SUFFIXES = [".parquet"] * 6 + [".arrow", ".arrows"] * 2 + [".spill"]


def outcomes(seed):
    rng = random.Random(seed)
    with (
        tempfile.TemporaryDirectory() as folder,
        spill.MemoryManager("64MB", spill_dir=folder) as memory,
    ):
        path = Path(folder, f"sample{rng.choice(_SUFFIXES)}")
        sound, expected = _sample(rng, path, memory, is_indexed=seed % 4 == 0)
        for _ in range(_INPUTS_PER_FILE):
            path.write_bytes(rng.choice([mutate, *[mutate_in_place] * 7])(rng, sound))
            try:
                yield path.suffix, _outcome(rng, path, memory, sound, expected)
            except Exception as error:
                for name, data in {"sound": sound, "damaged": path.read_bytes()}.items():
                    kept = Path(tempfile.gettempdir(), f"{name}-{seed}{path.suffix}")
                    kept.write_bytes(data)
                    error.add_note(f"the {name} file is {kept}")
                raise


def _sample(rng, path, memory, is_indexed):
    while True:
        try:
            write_sample(rng, path, is_indexed)
            expected = None if path.suffix == ".spill" else _strictly_read(path)
        except (pa.ArrowException, OSError, spill.UnsupportedTypeError):
            continue  # Not every type can be stored.
        found = rows_of(_read(spill.scan(path), memory))
        assert expected in (None, found)
        return path.read_bytes(), found


def _read(plan, memory):
    table = plan.to_reader(memory=memory, threads=1).read_all()
    table.validate(full=True)
    return table


def _outcome(rng, path, memory, sound, expected):
    try:
        table, refusal = _read(plan := spill.scan(path), memory), None
    except (spill.InputError, spill.CorruptDataError) as error:
        table, refusal = None, str(error)
    except spill.UnsupportedTypeError:  # A damaged schema may be a sound one, of another type.
        return "an unsupported type"
    if rng.random() < 0.1:
        _check_inspection(path, is_readable=refusal is None)
    if path.suffix == ".parquet":
        _check_selection(path, memory, table)
    if refusal is not None:
        assert path.name in refusal
        return "refused"
    if (
        (names := plan.schema.names)
        and names[0]
        and names.count(names[0]) == 1
        and rng.random() < 0.2
    ):
        with contextlib.suppress(spill.InputError):  # The statistics are parsed only for this.
            _read(plan.filter('"{}" IS NULL'.format(names[0].replace('"', '""'))), memory)
    if (found := rows_of(table)) == expected:
        return "its rows"
    assert path.suffix != ".spill"
    if _is_read_by_pyarrow_as(found, path):
        return "the rows of pyarrow"
    # Of several faults, one may have changed a value while another is in a part that we never use.
    lesser = path.with_stem("lesser")
    for data in _with_fewer_faults(sound, path.read_bytes()):
        lesser.write_bytes(data)
        if _is_read_by_pyarrow_as(found, lesser):
            return "a harmless fault too"
    raise AssertionError("other rows than its own or pyarrow's")


def _check_selection(path, memory, whole):
    """It need not notice damage to pages that it skips, and may notice more in an index."""
    rng = random.Random(path.read_bytes())
    try:
        with spill.open_reader(path, memory=memory, threads=1) as reader:
            rows = np.unique(rng.choices(range(max(reader.num_rows, 1)), k=rng.choice([1, 5, 60])))
            reader.set_read_schema(selection=rows[: reader.num_rows])
            table = pa.Table.from_batches(reader, reader.schema)
    except (spill.InputError, spill.CorruptDataError) as error:
        refusal = str(error)
    else:
        table.validate(full=True)
        if whole is not None and rows_of(table) != [*map(rows_of(whole).__getitem__, rows)]:
            assert not _in_a_child(lambda: leaves_agree(path))
        return
    assert path.name in refusal


def leaves_agree(path):
    """On the lengths of lists. A whole read heeds only the first leaf's, but rows go by each's."""
    file = pq.ParquetFile(path, pre_buffer=False)

    def lengths(leaves):
        table = file.reader.read_all(leaves, use_threads=False)
        return [each for column in table.columns for each in _list_lengths(column.combine_chunks())]

    leaves = range(file.metadata.num_columns)
    return lengths(leaves) == [each for leaf in leaves for each in lengths([leaf])]


def _list_lengths(array, above=()):
    """For each leaf, those of the lists around it."""
    if isinstance(array, pa.ExtensionArray):
        yield from _list_lengths(array.storage, above)
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _list_lengths(child, above)
    elif array.type.num_fields:
        own = np.diff(array.offsets).tolist() if hasattr(array, "offsets") else None
        yield from _list_lengths(array.values, (*above, own))
    else:
        yield above


def _with_fewer_faults(sound, damaged):
    if len(sound) == len(damaged):
        places = np.flatnonzero(np.frombuffer(sound, np.uint8) != np.frombuffer(damaged, np.uint8))
        faults = np.split(places, np.flatnonzero(np.diff(places) > 2) + 1)
        for count in range(1, len(faults)):
            for kept in map(np.concatenate, itertools.combinations(faults, count)):
                data = np.frombuffer(sound, np.uint8).copy()
                data[kept] = np.frombuffer(damaged, np.uint8)[kept]
                yield data.tobytes()


def _check_inspection(path, is_readable):
    try:
        list(inspect(spill.scan(path), str(path), list_blocks=True, verify=True))
    except (spill.InputError, spill.CorruptDataError):
        # A .spill file has checksums even on the bytes that a read does not need.
        assert not is_readable or path.suffix == ".spill"
    else:
        assert is_readable


def _strictly_read(path, by_group=False):
    if path.suffix == ".parquet":
        file = pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False)
        if by_group:  # Read as a whole, damage to one group's levels can shift the next group too.
            groups = range(file.num_row_groups)
            table = pa.concat_tables(file.read_row_group(n, use_threads=False) for n in groups)
        else:
            table = file.read(use_threads=False)
    else:
        open_reader = pa.ipc.open_stream if path.suffix == ".arrows" else pa.ipc.open_file
        options = pa.ipc.IpcReadOptions(use_threads=False)
        table = open_reader(pa.BufferReader(path.read_bytes()), options=options).read_all()
    table.validate(full=True)
    return rows_of(table)


def _is_read_by_pyarrow_as(rows, path):
    return _in_a_child(lambda: any(_strictly_read(path, each) == rows for each in (False, True)))


def _in_a_child(holds):
    """On some damage pyarrow aborts, or takes all the memory that there is."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if child := os.fork():
            return os.waitpid(child, 0)[1] == 0
    try:
        mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + _CHILD_BYTES,) * 2)
        os._exit(not holds())
    finally:
        os._exit(1)
