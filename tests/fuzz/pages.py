"""The kernels that parse the insides of Parquet, against a guard page and a plain reference."""

import contextlib
import random

import numpy as np
import pyarrow as pa

from fuzz.mutation import mutate
from spill.formats.parquet import snappy, sums, thrift
from spill.formats.parquet.contents import PageStream
from spill.formats.parquet.delta import decode_deltas, encode_deltas
from spill.formats.parquet.encodings import encode_levels
from spill.formats.parquet.hybrid import decode_indices, decode_levels
from spill.formats.parquet.thrift_fields import MISSING, Fields
from spill.formats.varints import read_number
from support.guard_page import guarded

_INPUTS_PER_SEED = 200
_FIELDS = Fields(outer=(1, thrift.I64), inner=(3, 2, thrift.I32))


def outcomes(seed):
    rng = random.Random(seed)
    for attempt in rng.choices([_thrift, _snappy, _levels, _deltas, _strings], k=_INPUTS_PER_SEED):
        try:
            attempt(rng, rng.choice([1, 9, 70, 300]))
        except ValueError:
            yield attempt.__name__[1:], "refused"
        else:
            yield attempt.__name__[1:], "read"


def _stream(rng, data):
    step = rng.choice([1, 7, len(data) + 1])
    return PageStream(guarded(data[at : at + step]) for at in range(0, len(data), step))


def _thrift(rng, count):
    inner = thrift.Struct.of((1, thrift.BINARY, b"x" * count), (2, thrift.I32, -count))
    lists = (2, thrift.LIST, (thrift.STRUCT, [inner] * (count % 20))), (40, thrift.TRUE, True)
    whole = thrift.Struct.of((1, thrift.I64, count << 30), *lists, (3, thrift.STRUCT, inner))
    data = mutate(rng, whole.to_bytes())
    (row,) = _FIELDS.of(guarded(data), np.zeros(1, np.int64))
    try:
        parsed, _ = thrift.read_struct(data)
    except IndexError:  # A size of over 64 bits, whose high ones the kernel drops as Thrift does.
        return
    if parsed.wire_types.get(1) == thrift.I64 and abs(parsed[1]) < 2**62:
        assert row["outer"] == parsed[1]
    assert 3 in parsed or row["inner"] == MISSING


def _snappy(rng, count):
    words = [rng.randbytes(rng.randint(1, 9)) for _ in range(6)]
    data = mutate(rng, pa.compress(b"".join(rng.choices(words, k=count)), "snappy", asbytes=True))
    ours = b"".join(
        snappy.decode_in_pieces(lambda at, n: guarded(data[at : at + n]).to_pybytes(), len(data))
    )
    with contextlib.suppress(OSError, IndexError):
        if (size := read_number(data, 0)[0]) < 1 << 20:
            assert ours == pa.decompress(data, size, "snappy", asbytes=True)


def _levels(rng, count):
    levels = bytes(rng.choices(range(4), rng.choice([[1, 1, 1, 1], [1, 0, 0, 60]]), k=count))
    sound = encode_levels(pa.py_buffer(levels + bytes(128)), count, 3).to_pybytes()
    data = mutate(rng, sound)
    with contextlib.suppress(ValueError):
        decode_indices(guarded(bytes([rng.randrange(35)]) + data), count)
    marks = np.arange(count + 1)
    threes = sums.level_totals(_stream(rng, data), marks, 3, 3)
    totals = sums.index_totals(_stream(rng, b"\2" + data), marks, np.arange(4))
    decoded = np.array([0, *decode_levels(guarded(data), count, 3).to_pybytes()])
    assert np.array_equal(threes, np.cumsum(decoded == 3))
    assert np.array_equal(totals, np.cumsum(decoded))


def _deltas(rng, count):
    values = np.array([rng.getrandbits(rng.randint(1, 20)) for _ in range(count)], np.int32)
    data = mutate(rng, encode_deltas(pa.py_buffer(values), 4).to_pybytes())
    totals = None
    with contextlib.suppress(ValueError):
        totals = sums.delta_totals(_stream(rng, data), np.arange(1, count + 1))
    decoded = np.frombuffer(decode_deltas(guarded(data), count, 4)[0], np.uint32)
    assert totals is None or np.array_equal(totals, decoded.cumsum())


def _strings(rng, count):
    sizes = [rng.randrange(9) for _ in range(count)]
    data = mutate(rng, b"".join(size.to_bytes(4, "little") + bytes(size) for size in sizes))
    total, at = sums.plain_totals(_stream(rng, data), np.array([count]))[0], 0
    for _ in range(count):
        at += 4 + int.from_bytes(data[at : at + 4], "little")
    assert total == at - 4 * count
