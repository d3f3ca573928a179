"""Damage of the kinds that disks, networks and buggy writers do."""

import struct

from support.reference_codec import varint

_NUMBERS = [0, 1, 2, 127, 128, 255, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**56, 2**63, 2**64, 2**69]


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, size, number = rng.randint(0, len(data)), rng.randint(1, 12), rng.choice(_NUMBERS)
        replaced, replacement = rng.choice(
            [
                (1, bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])),
                (1, bytes([rng.choice([0, 1, 2, 0x7F, 0x80, 0xFF])])),
                (1, varint(number)),
                (4, struct.pack("<I", number % 2**32)),
                (size, rng.randbytes(size)),
                (size, b""),
                (0, data[rng.randint(0, len(data)) :][:size]),
                (len(data), b""),
            ]
        )
        data[at : at + replaced] = replacement
    return bytes(data)


def mutate_in_place(rng, data):
    """Nothing moves, so a file's offsets still lead to the damage."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 1, 2, 4])):
        at, number = rng.randrange(len(data)), rng.choice(_NUMBERS)
        replacement = rng.choice(
            [
                bytes([data[at] ^ 1 << rng.randrange(8)]),
                bytes([(data[at] + rng.choice([-2, -1, 1, 2])) % 256]),
                bytes([rng.choice([0, 1, 2, 0x7F, 0x80, 0xFF])]),
                rng.randbytes(rng.choice([1, 1, 3, 9])),
                rng.choice([varint(number), struct.pack("<I", number % 2**32)]),
            ]
        )[: len(data) - at]
        data[at : at + len(replacement)] = replacement
    return bytes(data)
