"""Compresses one stream of similar blocks, with the codec that has been paying for itself."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spill_compression.codecs import CODECS, NONE, Codec, codec_named

_CANDIDATES = CODECS["lz4"], CODECS["zstd"]
_SAMPLE_BYTES = 1 << 16
_BYTES_BETWEEN_TRIALS = 32 << 20
# Smaller gains are not worth losing reads without a copy.
_USEFUL_RATIO = 0.9
# The same, for a codec that was asked for by name.
_SHRUNK_RATIO = 0.99
# Until writes have been timed, assume the page cache takes them.
_ASSUMED_SECONDS_PER_BYTE = 1e-9
# The write speed is an average over about this many of the latest bytes.
_WRITE_MEMORY_BYTES = 256 << 20


@dataclass(frozen=True)
class _Trial:
    codec: Codec
    ratio: float
    seconds_per_byte: float


class Compressor:
    """`name` is a codec, or "auto" to choose whichever gets bytes to storage and back soonest.

    A block that does not shrink is stored as it is, unless it is small and its codec was named.
    """

    def __init__(self, name: str, clock: Callable[[], float] = time.thread_time) -> None:
        self._fixed = None if name == "auto" else codec_named(name)
        self._clock = clock
        self._trials: list[_Trial] = []
        self._bytes_until_trial = 0
        self._write_seconds_per_byte = _ASSUMED_SECONDS_PER_BYTE

    def compress(self, pieces: Sequence[memoryview]) -> tuple[Codec, list[memoryview]]:
        size = sum(map(len, pieces))
        codec = self.choose(pieces)
        frame = codec.compress(pieces)
        if self._fixed and size < _SAMPLE_BYTES:
            return codec, frame
        if sum(map(len, frame)) < size * (_SHRUNK_RATIO if self._fixed else _USEFUL_RATIO):
            return codec, frame
        if codec is not NONE:
            self._bytes_until_trial = min(self._bytes_until_trial, _BYTES_BETWEEN_TRIALS // 8)
        return NONE, list(pieces)

    def choose(self, pieces: Sequence[memoryview]) -> Codec:
        """For a caller that will compress these bytes in parts of its own."""
        return self._fixed or self._choose(pieces, sum(map(len, pieces)))

    def record_write(self, nbytes: int, seconds: float) -> None:
        """Report how long storage took to accept some bytes."""
        if nbytes >= _SAMPLE_BYTES:
            weight = min(nbytes / _WRITE_MEMORY_BYTES, 1)
            self._write_seconds_per_byte += weight * (
                seconds / nbytes - self._write_seconds_per_byte
            )

    def _choose(self, pieces: Sequence[memoryview], size: int) -> Codec:
        if self._bytes_until_trial <= 0 and size:
            sample = _sample(pieces, size)
            self._trials = [self._try(codec, sample) for codec in _CANDIDATES]
            self._bytes_until_trial = _BYTES_BETWEEN_TRIALS
        self._bytes_until_trial -= size

        def cost(trial: _Trial) -> float:
            # Each stored byte is written once and read once.
            return trial.seconds_per_byte + 2 * trial.ratio * self._write_seconds_per_byte

        useful = [trial for trial in self._trials if trial.ratio < _USEFUL_RATIO]
        return min([_Trial(NONE, 1, 0), *useful], key=cost).codec

    def _try(self, codec: Codec, sample: memoryview) -> _Trial:
        started = self._clock()
        frame = b"".join(codec.compress([sample]))
        codec.decompress(memoryview(frame))
        return _Trial(codec, len(frame) / len(sample), (self._clock() - started) / len(sample))


def _sample(pieces: Sequence[memoryview], size: int) -> memoryview:
    """The middle of every piece, in proportion to its length."""
    share = min(_SAMPLE_BYTES / size, 1)
    margins = ((piece, int(len(piece) * (1 - share) / 2)) for piece in pieces)
    return memoryview(b"".join(piece[margin : len(piece) - margin] for piece, margin in margins))
