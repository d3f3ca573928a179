"""Every Arrow type as a plain one, and back.

Kernels know only the plain types: null, bool, fixed-width values, strings and binaries with
offsets, lists, fixed-size lists, structs and maps. The others are encodings of these, undone on the
way in and restored from the schema on the way out.
"""

from spill_rowformat.plain.converter import Converter
from spill_rowformat.plain.schema import MAX_DEPTH, PlainSchema, converter_of, plain_schema

__all__ = ["MAX_DEPTH", "Converter", "PlainSchema", "converter_of", "plain_schema"]
