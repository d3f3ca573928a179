"""From the arguments of `write` to a destination."""

import io
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from spill.errors import OutputError, check_count
from spill.execution.output.destination import Destination
from spill.formats.format import BinaryFormat
from spill.formats.registry import compression_for_output, format_for_output, format_named
from spill.formats.writing import FileOptions
from spill.io.locate import locate
from spill.io.volume import LOCAL
from spill.logical.names import column_indices
from spill.logical.node import Node
from spill.logical.spreading import Partition, PartitionByValue
from spill_memory import Size, parse_size


def partitioned(node: Node, by: str | Sequence[str] | None, partitions: int | None) -> Node:
    keys = column_indices(node.schema, by or [])
    if partitions is not None:
        return Partition.of(node, keys, partitions)
    return node if by is None else PartitionByValue.of(node, keys)


def destination_of(
    node: Node,
    target: Any,
    filesystem: Any,
    format: str | None,
    options: FileOptions,
    *,
    max_file_size: Size | None,
    overwrite: bool,
    sync: bool,
) -> Destination:
    """`node` has been `partitioned`."""
    check_count("row_group_size", options.group_rows)
    max_file_bytes = None if max_file_size is None else max(parse_size(max_file_size), 1)
    is_split = max_file_bytes is not None or isinstance(node, Partition | PartitionByValue)
    if hasattr(target, "write") and not isinstance(target, os.PathLike):
        return _to_pipe(target, format, options, is_split)
    volume, given, _ = locate(target, filesystem)
    name = os.fspath(target).partition("?")[0] if volume.is_remote else os.fspath(target)
    is_folder = is_split or name.endswith("/")
    output = format_named(format) if format else format_for_output(given, is_folder)
    if not isinstance(output, BinaryFormat) and (named := compression_for_output(given)):
        if options.compression not in (None, named):
            raise OutputError(f"the name {given.name!r} is of {named}, not {options.compression}")
        options = replace(options, compression=named)
    keys = node.keys if isinstance(node, PartitionByValue) else ()
    return Destination(
        volume,
        volume.real(given),
        is_folder,
        overwrite,
        max_file_bytes,
        node.partitions if isinstance(node, Partition) else None,
        sync,
        output,
        options,
        folder_keys=[node.input.schema.names[key] for key in keys],
    )


def _to_pipe(file: Any, format: str | None, options: FileOptions, is_split: bool) -> Destination:
    if isinstance(file, io.TextIOBase):
        raise TypeError("write takes a file that was opened as binary, such as sys.stdout.buffer")
    name = given if isinstance(given := getattr(file, "name", None), str) else "<stream>"
    if is_split:
        raise OutputError(f"{name!r} is one stream, so the output cannot be split into files")
    if format is None:
        raise OutputError(f"{name!r} needs --format (format=), such as jsonl or csv")
    output = format_named(format)
    is_binary = isinstance(output, BinaryFormat) or options.compression not in (None, "none")
    if is_binary and file.isatty():
        raise OutputError("a terminal cannot show this output: send it to a file or a pipe")
    return Destination(
        LOCAL, Path(name), False, False, None, None, False, output, options, pipe=file
    )
