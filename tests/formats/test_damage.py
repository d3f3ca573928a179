"""Damaged inputs, and inputs that change. `fuzz/files.py` has the same at random."""

import os
import struct
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import spill
from spill.formats.parquet.thrift import I64, write_value
from support.files import each_format, write_file
from support.plans import collect
from support.public_files import shared_file

PLAIN = {"compression": "none", "use_dictionary": False, "write_statistics": False}


def run_command(*arguments):
    """In a process of its own, which some of these would kill."""
    command = [sys.executable, "-m", "spill", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def replace_once(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))


def assert_refused(path, reason=""):
    with pytest.raises(spill.InputError, match=f"{path.name}.*{reason}"):
        spill.scan(path).to_reader().read_all()


@pytest.mark.parametrize("name", ["batch-header.arrows", "list-level.parquet", "footer.parquet"])
def test_a_read_and_a_verification_both_name_the_file(name, tmp_path):
    path, output = shared_file(f"damaged/{name}"), tmp_path / "out.arrow"
    for result in run_command("copy", path, "-o", output), run_command("inspect", path, "--verify"):
        assert (result.returncode, name in result.stderr) == (1, True)
        assert "Traceback" not in result.stderr
    assert not output.exists()


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".arrows"])
@pytest.mark.parametrize("values", [["abc", "hello"], [["abc"], ["hello"]]])
def test_text_that_is_not_utf8(suffix, values, tmp_path):
    table, path = pa.table({"x": values}), tmp_path / f"t{suffix}"
    pq.write_table(table, path, **PLAIN) if suffix == ".parquet" else write_file(path, table)
    replace_once(path, b"hello", b"he\xfflo")
    assert_refused(path, "UTF8")


def test_a_name_that_is_not_utf8(tmp_path):
    path = write_file(tmp_path / "t.arrows", pa.table({"x": [{"inner": 1}]}))
    replace_once(path, b"inner", b"in\xffer")
    assert_refused(path)


def test_a_null_count_that_the_bits_do_not_bear_out(tmp_path):
    path = write_file(tmp_path / "t.arrows", pa.table({"x": [1, None, None] + [7] * 34}))
    replace_once(path, struct.pack("<qq", 37, 2), struct.pack("<qq", 37, 1))
    assert_refused(path, "nulls")


@pytest.mark.parametrize("value", ["x" * 17, [True] * 17])
@pytest.mark.parametrize("offset", [-9, 99])
def test_offsets_that_cover_nothing_but_lie_outside(value, offset, tmp_path):
    path = write_file(tmp_path / "t.arrows", pa.table({"x": [value]}))
    start, _, end = path.read_bytes().rpartition(struct.pack("<ii", 0, 17))
    path.write_bytes(start + struct.pack("<ii", offset, offset) + end)
    assert_refused(path, "outside its items")


def test_a_stream_that_has_lost_as_many_bytes_as_a_mark_has(tmp_path):
    path = write_file(tmp_path / "t.arrows", pa.table({"x": np.arange(70, 76)}), 3)
    replace_once(path, struct.pack("<qq", 70, 71), struct.pack("<qi", 70, 71))
    assert_refused(path, "does not start where")


def test_a_file_whose_last_batch_has_gained_bytes(tmp_path):
    path = write_file(tmp_path / "t.arrow", pa.table({"x": [70, 71]}))
    replace_once(path, struct.pack("<qq", 70, 71), struct.pack("<qiq", 70, 1, 71))
    assert_refused(path, "does not end where")


def test_a_stream_that_goes_on_after_its_end(tmp_path):
    path = write_file(tmp_path / "t.arrows", pa.table({"x": [1, 2]}))
    path.write_bytes(2 * path.read_bytes())
    assert_refused(path, "after the end")


def test_a_footer_that_leaves_out_a_batch(tmp_path):
    data = (path := write_file(tmp_path / "t.arrow", pa.table({"x": range(9)}), 3)).read_bytes()
    first = struct.pack("<q", data.index(b"\xff\xff\xff\xff", 12))
    replace_once(path, b"\3\0\0\0" + first, b"\2\0\0\0" + first)
    assert len(pa.ipc.open_file(path).read_all()) == 6
    assert_refused(path, "leaves out a batch")


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("item", [pa.int32(), pa.int16()], ids=["ours", "pyarrow's"])
def test_a_level_that_starts_a_row_too_many_gives_no_row_at_all(version, item, tmp_path):
    table = pa.table({"x": pa.array([[1, 2]] * 4, pa.list_(item))})
    pq.write_table(table, path := tmp_path / "t.parquet", data_page_version=version, **PLAIN)
    replace_once(path, bytes([3, 0b10101010]), bytes([3, 0b10101000]))
    with pytest.raises(spill.InputError, match="does not have the rows"):
        spill.scan(path).limit(1).to_reader().read_all()


@pytest.mark.parametrize("values", [[0x1234567], [[0x1234567]]])
def test_page_checksums(values, tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"x": values}), path, write_page_checksum=True, **PLAIN)
    replace_once(path, struct.pack("<q", 0x1234567), struct.pack("<q", 0x1234566))
    assert_refused(path, "checksum")


def test_a_page_of_impossible_size_is_no_call_for_more_memory(tmp_path):
    values = np.zeros(1 << 24, np.int64)
    options = {"data_page_size": 1 << 30, "max_rows_per_page": 1 << 30, "compression": "zstd"}
    pq.write_table(
        pa.table({"x": values}), path := tmp_path / "t.parquet", 1 << 24, **PLAIN | options
    )
    data = bytearray(path.read_bytes())
    assert (data[6], data[11]) == (0x15, 1)  # The header's second field, and its fifth byte.
    data[11] = 15
    path.write_bytes(data)
    assert_refused(path, "impossible size")


def test_a_row_too_many_in_one_of_many_tiny_groups(tmp_path):
    path, plain = tmp_path / "in.parquet", {"compression": "none", "use_dictionary": False}
    lists = [[1]] * 80 + [[1, 2, 3, 4], [5, 6, 7, 8]]
    pq.write_table(pa.table({"x": lists}), path, 2, data_page_version="1.0", **plain)
    replace_once(path, bytes([2, 0, 0, 0, 3, 0b11101110]), bytes([2, 0, 0, 0, 3, 0b11101010]))
    assert_refused(path, "does not have the rows")


def test_split_values_whose_levels_say_that_there_are_none(tmp_path):
    table, path = pa.table({"x": [[1.5], [2.5]]}), tmp_path / "in.parquet"
    pq.write_table(table, path, use_byte_stream_split=True, data_page_version="1.0", **PLAIN)
    replace_once(path, bytes([2, 0, 0, 0, 4, 3]), bytes([2, 0, 0, 0, 4, 0]))
    assert_refused(path)


def test_a_schema_whose_item_has_become_a_list(tmp_path):
    pq.write_table(pa.table({"x": [[[1, None]]]}), path := tmp_path / "in.parquet", **PLAIN)
    optional_int64, repeated_int64 = bytes([0x15, 4, 0x25, 2]), bytes([0x15, 4, 0x25, 4])
    replace_once(path, optional_int64, repeated_int64)
    assert_refused(path, "does not match the schema")


def two_columns_of_two_pages(path):
    table = pa.table({"a": [[1], [2]], "b": [[3], [4]]})
    pq.write_table(table, path, max_rows_per_page=1, write_batch_size=1, **PLAIN)
    return table, pq.read_metadata(path).row_group(0).column(0).total_compressed_size


def footer_number(field_step, number):
    write_value(data := bytearray([field_step << 4 | I64]), number, I64)
    return bytes(data)


def test_a_chunk_that_starts_among_the_pages_of_another(tmp_path):
    _, size = two_columns_of_two_pages(path := tmp_path / "in.parquet")
    replace_once(path, footer_number(2, 4), footer_number(2, 4 + size // 2))
    assert_refused(path, "values")


def test_a_chunk_whose_size_is_overstated_is_still_read(tmp_path):
    table, size = two_columns_of_two_pages(path := tmp_path / "in.parquet")
    start = footer_number(2, 4)
    replace_once(path, footer_number(1, size) + start, footer_number(1, size + 9) + start)
    assert collect(spill.scan(path)).to_pydict() == table.to_pydict()


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    ("item", "encoding"),
    [
        (pa.string(), "DELTA_LENGTH_BYTE_ARRAY"),
        (pa.string(), "DELTA_BYTE_ARRAY"),
        (pa.binary(3), "DELTA_BYTE_ARRAY"),
        (pa.int64(), "DELTA_BINARY_PACKED"),
        (pa.float32(), "BYTE_STREAM_SPLIT"),
        (pa.bool_(), "RLE"),
        (pa.string(), None),
    ],
)
def test_a_page_without_values_is_read_only_if_it_is_sound(item, encoding, version, tmp_path):
    table, path = pa.table({"x": pa.array([[], [None]], pa.list_(item))}), tmp_path / "in.parquet"
    options = PLAIN | {"column_encoding": {"x.list.element": encoding}} if encoding else {}
    pq.write_table(table, path, data_page_version=version, **options)
    assert collect(spill.scan(path)).to_pydict() == table.to_pydict()
    with spill.open_reader(path) as reader:
        reader.set_read_schema(selection=np.array([1]))
        assert [batch.to_pydict() for batch in reader] == [{"x": [[None]]}]
    if "DELTA" in str(encoding):
        values_in_a_block = b"\x80\2\4" if item == pa.int64() else b"\x80\1\4"
        replace_once(path, values_in_a_block, bytes(3))
        assert_refused(path)


def test_a_union_without_fields(tmp_path):
    schema = pa.schema({"x": pa.dictionary(pa.int8(), pa.sparse_union([])), "y": pa.int8()})
    pa.ipc.new_stream(path := tmp_path / "in.arrows", schema).close()
    result = run_command("copy", path, "-o", tmp_path / "out.arrow")
    assert (result.returncode, "'x': a union has no fields" in result.stderr) == (1, True)


def test_a_number_of_more_than_64_bits(tmp_path):
    path, deltas = tmp_path / "in.parquet", {"x.list.element": "DELTA_BINARY_PACKED"}
    options = {"compression": "none", "use_dictionary": False, "column_encoding": deltas}
    pq.write_table(pa.table({"x": [[-(2**63)]]}), path, **options)
    replace_once(path, b"\xff" * 9 + b"\x01", b"\xff" * 9 + b"\x22")
    assert_refused(path)


def numbers(first):
    return pa.table({"x": np.arange(first, first + 400_000), "y": np.zeros(400_000)})


def when_reading_has_begun(change):
    def progress(state):
        if state.rows and not done:
            done.append(change())

    done = []
    return progress


@each_format
def test_an_input_rewritten_in_place_during_a_job(suffix, tmp_path, manager):
    path, other = tmp_path / f"in{suffix}", tmp_path / f"other{suffix}"
    for each, first in (path, 0), (other, 10**6):
        if suffix == ".parquet":
            pq.write_table(numbers(first), each, **PLAIN)
        else:
            write_file(each, numbers(first))

    def rewrite():
        with path.open("r+b") as file:
            file.write(other.read_bytes())

    with pytest.raises(spill.InputError, match=f"in{suffix}' has changed"):
        spill.scan(path).sort("y").write(
            tmp_path / "out.parquet",
            memory=manager("30MB"),
            threads=1,
            progress=when_reading_has_begun(rewrite),
        )
    assert not (tmp_path / "out.parquet").exists()


def test_an_input_replaced_after_it_was_read(tmp_path):
    paths = [write_file(tmp_path / f"{n}.arrow", numbers(n)) for n in (0, 1)]
    with spill.scan(paths).sort("y").to_reader(threads=1, memory="200MB") as reader:
        reader.read_next_batch()
        os.replace(write_file(tmp_path / "new.arrow", numbers(5)), paths[0])
        with pytest.raises(spill.InputError, match=r"0.arrow' has changed"):
            reader.read_all()


def test_an_arrow_file_cut_short_while_it_is_read(tmp_path):
    program = """if True:
        import os, sys, spill
        reader = spill.scan(sys.argv[1]).to_reader(memory=spill.MemoryManager("8MB"), threads=1)
        reader.read_next_batch()
        os.truncate(sys.argv[1], 5000)
        reader.read_all()
    """
    path = write_file(tmp_path / "t.arrow", numbers(0))
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert (result.returncode, "t.arrow' has changed" in result.stderr) == (1, True)


def test_deprecated_bounds_of_bytes_are_not_believed():
    plan = spill.scan(shared_file("public-files/parquet/fixed_length_decimal.parquet"))
    assert collect(plan.filter(pc.field("value") < Decimal(2))).num_rows == 1
