"""Optional compression for spilled and shuffled data. Bytes in, bytes out."""

from spill_compression.adaptive import Compressor
from spill_compression.codecs import CODECS, NONE, Codec, DecompressionError, codec_named

__all__ = ["CODECS", "NONE", "Codec", "Compressor", "DecompressionError", "codec_named"]
