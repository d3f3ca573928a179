"""The public face of a plan."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from spill.plan import execution
from spill.plan.explain import explanation
from spill.plan.node import Node
from spill.plan.scan import ScanNode
from spill.plan.sort import OrderSpec, SortNode, sort_key
from spill.readers.sources import open_source
from spill.runtime.options import RunOptions
from spill.runtime.stats import Progress, Stats
from spill.writers.destination import Destination
from spill.writers.formats import format_name
from spill_memory import MemoryManager, Size, parse_size

Lazy = Literal["auto", "always", "never"]


def scan(source: Any) -> "Plan":
    """Start a plan from a path, a glob, a list of them, or any Arrow table or stream.

    Files are recognised by their content. Only their metadata is read until the plan runs.
    """
    return Plan(ScanNode(open_source(source)))


class Plan:
    """Steps to run on some data. Make one with `scan`; each method returns a new plan."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def schema(self) -> pa.Schema:
        return self._node.schema

    def sort(self, *keys: OrderSpec) -> "Plan":
        """Each key is a name, or a name and "ascending" or "descending". Stable; nulls last."""
        return Plan(SortNode(self._node, [sort_key(self.schema, key) for key in keys]))

    def explain(self, *, lazy: Lazy = "auto", ordered: bool = True) -> str:
        """The steps, which columns stay lazy, and why the others do not."""
        return explanation(self._node, execution.lower(self._node, lazy, ordered).lowering)

    def write(
        self,
        path: str | os.PathLike[str],
        *,
        memory: Size | MemoryManager | None = None,
        format: str | None = None,
        compression: str | None = None,
        max_file_size: Size | None = None,
        overwrite: bool = False,
        spill_dir: str | os.PathLike[str] | None = None,
        max_disk: Size | None = None,
        spill_codec: str = "auto",
        lazy: Lazy = "auto",
        ordered: bool = True,
        threads: int | None = None,
        progress: Callable[[Progress], object] | None = None,
    ) -> Stats:
        """Run the plan into a file or a folder, which appears whole or not at all.

        Args:
            path: A file; or a folder, if it ends with "/" or the output is split.
            memory: The most that the job may add to this process, or a manager to share. By
                default, half of the free memory.
            format: "parquet", "arrow" or "arrow-stream". By default, what the extension says.
            compression: Of the output. By default Snappy for Parquet, and none for Arrow.
            max_file_size: Split the output into files whose name order is row order.
            spill_dir: Where spill files go. By default, the temporary folder.
            max_disk: The most that spill files may take at once.
            spill_codec: "none", "lz4", "zstd" or "snappy", or "auto" for whichever is fastest.
            lazy: Whether carried columns are packed into lazy rows; "auto" does where it pays.
            ordered: False gives up the order of rows, but for that of sort keys, to save time.
            threads: By default, one for each core.
            progress: Called on this thread as rows are read and written.
        """
        max_file_bytes = None if max_file_size is None else max(parse_size(max_file_size), 1)
        is_folder = os.fspath(path).endswith(os.sep) or max_file_bytes is not None
        target = Path(os.path.realpath(os.path.expanduser(path)))
        destination = Destination(target, is_folder, overwrite, max_file_bytes, None)
        options = RunOptions(
            memory=memory,
            spill_dir=spill_dir,
            max_disk=max_disk,
            spill_codec=spill_codec,
            threads=threads,
            progress=progress,
        )
        program = execution.lower(self._node, lazy, ordered)
        name = format_name(Path(path), is_folder, format)
        return execution.write(program, destination, name, compression, options)

    def to_reader(
        self,
        *,
        memory: Size | MemoryManager | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        max_disk: Size | None = None,
        spill_codec: str = "auto",
        lazy: Lazy = "auto",
        ordered: bool = True,
        threads: int | None = None,
        progress: Callable[[Progress], object] | None = None,
    ) -> pa.RecordBatchReader:
        """Run the plan as its batches are read, with the options of `write`.

        The batches are yours: they stay valid, and no longer count against the limit.
        """
        options = RunOptions(
            memory=memory,
            spill_dir=spill_dir,
            max_disk=max_disk,
            spill_codec=spill_codec,
            threads=threads,
            progress=progress,
        )
        batches = execution.stream(execution.lower(self._node, lazy, ordered), options)
        return pa.RecordBatchReader.from_batches(self.schema, batches)

    def __repr__(self) -> str:
        return f"<Plan: {self._node.describe()}>"
