"""Feeds mutated rows and blocks to the decoders, against a guard page.

Each input must give a typed error or a fully valid batch. Every buffer that a kernel fills has a
canary behind its padding, to show writes out of bounds.
"""

import ctypes
import functools
import random
import struct

import pyarrow as pa

import spill
import spill_kernels as jit
from fuzz.mutation import mutate
from spill_kernels import raw
from spill_rowformat import decoder
from support.guard_page import guarded, guarded_rows
from support.random_data import random_batch, random_schema

_INPUTS_PER_SCHEMA = 100
_MAX_BYTES = 1 << 22
_CANARY = b"nothing may write here"


def damaged_rows(rng, rows, schema):
    rows = list(rows)
    index = rng.choice([-1, rng.randrange(len(rows))])
    rows[index] = mutate(rng, rows[index])
    columns = None if rng.random() < 0.7 else rng.sample(schema.names, rng.randrange(len(schema)))
    return spill.decode_rows(guarded_rows(rows), schema, columns=columns, max_bytes=_MAX_BYTES)


def damaged_block(rng, block, schema):
    block = mutate(rng, block)
    if rng.random() < 0.9:  # Mend the outer length, or few would get past it.
        block = struct.pack("<Q", max(len(block) - 8, 0)) + block[8:]
    return spill.decode_block(guarded(block), schema, max_bytes=_MAX_BYTES)


class Canaries:
    def __init__(self):
        self._buffers = []
        decoder.allocate = self._allocate

    def _allocate(self, size):
        self._buffers.append(buffer := pa.allocate_buffer(size + raw.PADDING + len(_CANARY)))
        ctypes.memmove(buffer.address + size + raw.PADDING, _CANARY, len(_CANARY))
        return buffer.slice(0, size)

    def check(self):
        assert all(buffer[-len(_CANARY) :] == _CANARY for buffer in self._buffers)
        self._buffers.clear()


def outcomes(seed):
    rng, canaries = random.Random(seed), Canaries()
    batch = random_batch(rng, random_schema(rng, rng.randint(1, 3)), rng.randint(1, 6))
    other_schema = random_schema(rng, len(batch.schema))
    codec = rng.choice(["none"] * 5 + ["lz4", "zstd", "snappy"])
    attempts = {
        "rows": functools.partial(damaged_rows, rng, spill.encode_rows(batch).to_pylist()),
        "block": functools.partial(
            damaged_block, rng, bytes(spill.encode_block(batch, codec=codec))
        ),
    }
    with jit.varint_path(rng.choice(["pdep", "portable"])):
        for kind in rng.choices(list(attempts), k=_INPUTS_PER_SCHEMA):
            try:
                result = attempts[kind](other_schema if rng.random() < 0.05 else batch.schema)
            except (spill.CorruptDataError, spill.SizeLimitError) as error:
                yield kind, type(error).__name__
            else:
                result.validate(full=True)
                yield kind, "valid"
            canaries.check()
