"""A checksum for each range of a block, so that a read checks no more than it touches."""

import struct
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import xxhash


def range_checksums(pieces: Sequence[memoryview], range_bytes: int) -> bytes:
    """Of the pieces end to end. The last range may be short."""
    digests, hasher, room = bytearray(), xxhash.xxh3_64(), range_bytes
    for piece in pieces:
        if len(piece) >= room:
            hasher.update(piece[:room])
            digests += struct.pack("<Q", hasher.intdigest())
            count = (len(piece) - room) // range_bytes
            ranges = np.frombuffer(piece, np.uint8, count * range_bytes, room)
            whole = map(xxhash.xxh3_64_intdigest, cast(Any, ranges).reshape(count, range_bytes))
            digests += np.fromiter(whole, "<u8", count).data
            hasher.reset()
            piece, room = piece[room + len(ranges) :], range_bytes
        hasher.update(piece)
        room -= len(piece)
    if room < range_bytes:
        digests += struct.pack("<Q", hasher.intdigest())
    return bytes(digests)
