"""Row groups lifted out of one Parquet file and put into another. Numbers are parquet.thrift's."""

import struct

from spill.parquet import thrift

MAGIC = b"PAR1"
TRAILER = struct.Struct("<I4s")

_FILE_ROWS, _FILE_ROW_GROUPS = 3, 4
_GROUP_COLUMNS, _GROUP_OFFSET, _GROUP_ORDINAL = 1, 5, 7
_CHUNK_OFFSET, _CHUNK_METADATA = 2, 3
_METADATA_OFFSETS = 9, 10, 11  # Of the first data page, the index page and the dictionary page.
_METADATA_PAGE_COUNTS = 13
_COUNT_PAGE_TYPE, _COUNT_ENCODING = 1, 2
_DICTIONARY_PAGE, _PLAIN = 2, 0


def read_footer(file: memoryview) -> tuple[thrift.Struct, int]:
    """The footer of a file that we have just written, and where it starts."""
    length, _ = TRAILER.unpack(file[-TRAILER.size :])
    start = len(file) - TRAILER.size - length
    return thrift.read_struct(bytes(file[start:]))[0], start


def row_groups(footer: thrift.Struct) -> list[thrift.Struct]:
    groups: list[thrift.Struct] = footer[_FILE_ROW_GROUPS][1]
    return groups


def has_plain_pages(group: thrift.Struct) -> list[bool]:
    """For each leaf column, whether it has values outside a dictionary."""
    counts = (
        chunk[_CHUNK_METADATA][_METADATA_PAGE_COUNTS][1] for chunk in group[_GROUP_COLUMNS][1]
    )
    return [
        any(
            c[_COUNT_PAGE_TYPE] != _DICTIONARY_PAGE and c[_COUNT_ENCODING] == _PLAIN for c in column
        )
        for column in counts
    ]


def moved(group: thrift.Struct, shift: int) -> bytes:
    """A row group's metadata, changed in place for pages `shift` bytes further on, and written."""
    group.pop(_GROUP_ORDINAL, None)
    places = [(group, _GROUP_OFFSET)]
    for chunk in group[_GROUP_COLUMNS][1]:
        places += [
            (chunk, _CHUNK_OFFSET),
            *((chunk[_CHUNK_METADATA], n) for n in _METADATA_OFFSETS),
        ]
    for holder, number in places:
        if holder.get(number):
            holder[number] += shift
    thrift.write_struct(written := bytearray(), group)
    return bytes(written)


def write_footer(template: thrift.Struct, groups: list[bytes], rows: int) -> bytearray:
    """The end of a file: the footer of an empty one with these row groups in it, and the trailer."""
    footer = thrift.Struct()
    footer.wire_types = template.wire_types
    footer.update({**template, _FILE_ROWS: rows, _FILE_ROW_GROUPS: (thrift.STRUCT, groups)})
    thrift.write_struct(written := bytearray(), footer)
    written += TRAILER.pack(len(written), MAGIC)
    return written
