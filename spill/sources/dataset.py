"""Files as one table, whose rows are numbered from the first file's to the last's."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from spill import metadata
from spill.errors import InputError
from spill.formats.reading import Context, DataFile
from spill.formats.registry import open_file
from spill.io.files import InputFile, reading
from spill.runtime.tasks import Task
from spill.sources.late import GroupRead
from spill.sources.partitions import partition_columns
from spill.sources.paths import Listing
from spill.sources.request import Read, Request, Source
from spill.sources.shard import Shard
from spill.sources.unify import UNION_ADVICE, Unifier
from spill_rowformat.plain.converter import running_totals


class Dataset(Source):
    """Footers are read again when they are needed, since thousands would fill the memory."""

    can_filter = True
    listing: Listing

    def __init__(
        self,
        listing: Listing,
        constants: Mapping[str, pa.Array] | None = None,
        *,
        union_by_name: bool = False,
    ) -> None:
        """`constants` have a value for each file, and take the place of its folders' keys."""
        self.listing = listing
        self._files: list[InputFile] = []
        self._latest: DataFile | None = None
        self._heaviest = -1, 0, 0  # Its size, its file and its group.
        unifier, counts, kept = None, [], []
        for index, file in enumerate(listing.files):
            # Writers often give a file without rows no true types, so it has no say in them.
            if (opened := self._open(file)).row_count:
                if unifier is None:
                    unifier = Unifier(opened, union_by_name)
                else:
                    unifier.add(opened)
                self._add(opened)
                counts.append(opened.row_count)
                kept.append(index)
        if unifier is None:
            unifier, kept = Unifier(self._open(listing.files[0]), union_by_name), [0]
        self.schema, self.lazy_columns = unifier.schema, unifier.lazy_columns
        self.conflicts = unifier.conflicts

        self._constants = self._partition_columns(kept, unifier.incomplete, union_by_name)
        self._constants |= {name: values.take(kept) for name, values in (constants or {}).items()}
        fields = [*self.schema, *(pa.field(name, c.type) for name, c in self._constants.items())]
        self.schema = metadata.described(fields, metadata.Origin.whole(self.schema))
        self._file_starts = running_totals(np.array(counts, np.int64))
        self.row_count = int(self._file_starts[-1])
        self.stored_bytes = sum(file.size for file in self._files)
        more = f" and {len(listing.files) - 1} more" if len(listing.files) > 1 else ""
        self.description = repr(listing.files[0].path.name) + more

    def _partition_columns(
        self, kept: list[int], incomplete: set[str], union_by_name: bool
    ) -> dict[str, pa.Array]:
        """A file's own column beats a folder's key of the same name."""
        partitions, stored = [self.listing.partitions[i] for i in kept], self.schema.names
        columns = partition_columns(partitions)
        for key in columns.keys() & incomplete:
            message = f"{key!r} is a column in only some files, and is also a folder's key"
            self.conflicts[stored.index(key)] = message
        columns = {key: values for key, values in columns.items() if key not in stored}
        for column, key in enumerate(() if union_by_name else columns, len(stored)):
            if lacking := [i for i, each in zip(kept, partitions, strict=True) if key not in each]:
                self.conflicts[column] = (
                    f"{str(self.listing.files[lacking[0]])!r} lacks the partition column {key!r}, "
                    f"which other files have from a folder named {key}=…: {UNION_ADVICE}"
                )
        return columns

    @property
    def decoded_bytes(self) -> int | None:
        """Going by one file."""
        if not self._files:
            return 0
        with reading(file := self._files[self._heaviest[1]]):
            own_bytes = self._open(file).decoded_bytes
        return own_bytes and own_bytes * (self.stored_bytes or 0) // file.size

    def check_readable(self, columns: Sequence[int]) -> None:
        for column in sorted(self.conflicts.keys() & set(columns)):
            raise InputError(self.conflicts[column])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def group_start_near(self, row: int) -> int:
        index = int(self._file_starts.searchsorted(row, "right")) - 1
        if index == len(self._files):
            return int(self._file_starts[-1])
        starts = self._file_starts[index] + self._open(self._files[index]).group_starts
        return int(starts[np.abs(starts - row).argmin()])

    def _add(self, file: DataFile) -> None:
        size, group = file.heaviest_group
        if size > self._heaviest[0] and file.group_rows(group):
            self._heaviest = size, len(self._files), group
        self._files.append(file.file)
        self.dictionary_bytes = max(self.dictionary_bytes, file.dictionary_bytes)

    def hardest_read(self, request: Request, context: Context) -> Read | None:
        size, index, group = self._heaviest
        if size <= context.batch_bytes or not request.is_whole:
            return None
        read = GroupRead(self._shard(index), group, request, context)
        return Task((), read.working_bytes, purpose=read.purpose)

    def reads(self, request: Request, context: Context) -> Iterator[Read]:
        for index in range(len(self._files)):
            file_start, file_stop = self._file_starts[index : index + 2].tolist()
            if next(request.rows.within(file_start, file_stop), None) is None:
                continue
            context.job.depend_on(self._files[index].check_unchanged)
            shard = self._shard(index)
            starts = (file_start + shard.group_starts).tolist()
            for group, is_hopeful in enumerate(_hopeful_groups(shard, request)):
                stretches = list(request.rows.within(starts[group], starts[group + 1]))
                if (rows := sum(map(len, stretches))) and is_hopeful:
                    read = GroupRead(shard, group, request, context)
                    batches = read.batches(stretches, starts[group])
                    yield Task(
                        batches,
                        read.working_bytes,
                        read.decoded_bytes,
                        rows,
                        read.purpose,
                        read.room_bytes,
                    )
                else:
                    request.meter.add("skipped_rows", rows)
                    context.count_input(rows)

    def _shard(self, index: int) -> Shard:
        constants = [values[index] for values in self._constants.values()]
        return Shard(self._open(self._files[index]), self.schema, constants)

    def _open(self, file: InputFile) -> DataFile:
        if (latest := self._latest) is None or latest.file != file:
            self._latest = latest = open_file(file)
        return latest


def _hopeful_groups(shard: Shard, request: Request) -> Iterator[bool]:
    """Whether each may have a wanted row, going by all that is known when its turn comes."""
    count, bounds_at = len(shard.group_starts) - 1, functools.cache(shard.bounds)
    is_hopeful, ranges_heeded = np.ones(count, np.bool_), 0
    with reading(shard.file):
        for predicate in request.conditions:
            is_hopeful &= predicate.may_match(bounds_at, count)
        for group in range(count):
            for wanted in request.useful_ranges[ranges_heeded:]:
                if bounds := bounds_at(wanted.column):
                    is_hopeful &= bounds.may_overlap(wanted.least, wanted.greatest)
                ranges_heeded += 1
            yield is_hopeful[group]
