"""Files as one table, whose rows are numbered from the first file's to the last's."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from spill import metadata
from spill.batches.row_sets import EVERY_ROW
from spill.errors import InputError
from spill.formats.reading import MANY_PIECES, Context, DataFile, Wanted
from spill.formats.registry import open_file
from spill.io.files import InputFile, reading
from spill.runtime.tasks import Task
from spill.sources.addresses import has_addressable_type
from spill.sources.hopes import Hopes
from spill.sources.late import GroupRead
from spill.sources.member import DatasetFile
from spill.sources.partitions import key_in_some_files, partition_columns
from spill.sources.paths import Listing
from spill.sources.payload import Payload
from spill.sources.request import Read, Request, Source
from spill.sources.unify import UNION_ADVICE, Part, Unifier
from spill_memory import system
from spill_rowformat.plain.converter import running_totals

# A narrower value is spilled and read back in less time than the system takes to fetch it.
_WORTH_A_CALL_BYTES = 1000
# One this wide is worth fetching even from a disk.
_WORTH_A_SEEK_BYTES = 500_000
_DESCRIPTORS_PER_INPUT_FILE, _MAX_LEFT_FILES = 8, 2000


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
        self._largest_footer_bytes = 0
        self._heaviest = -1, 0, 0  # Its size, its file and its group.
        unifier, counts, kept = None, [], []
        for index, file in enumerate(listing.files):
            # Writers often give a file without rows no true types, so it has no say in them.
            if (opened := self._open(file)).row_count:
                if unifier is None:
                    unifier = Unifier(Part.of(opened), union_by_name)
                else:
                    unifier.add(Part.of(opened))
                self._add(opened)
                counts.append(opened.row_count)
                kept.append(index)
        if unifier is None:
            unifier, kept = Unifier(Part.of(self._open(listing.files[0])), union_by_name), [0]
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
            self.conflicts[stored.index(key)] = key_in_some_files(key)
        columns = {key: values for key, values in columns.items() if key not in stored}
        for column, key in enumerate(() if union_by_name else columns, len(stored)):
            if lacking := [i for i, each in zip(kept, partitions, strict=True) if key not in each]:
                self.conflicts[column] = (
                    f"{str(self.listing.files[lacking[0]])!r} lacks the partition column {key!r}, "
                    f"which other files have from a folder named {key}=…: {UNION_ADVICE}"
                )
        return columns

    @property
    def folder_keys(self) -> Collection[str]:
        """The columns that its files lack."""
        return self._constants.keys()

    @property
    def metadata_bytes(self) -> int:
        """Tasks may be at the end of one file and the start of the next. One is open already."""
        return 2 * self._largest_footer_bytes * (len(self._files) > 1)

    @property
    def decoded_bytes(self) -> int | None:
        """Going by one file."""
        if not self._files:
            return 0
        with reading(file := self._files[self._heaviest[1]]):
            own_bytes = self._open(file).decoded_bytes
        return own_bytes and own_bytes * (self.stored_bytes or 0) // file.size

    def addressed_bytes(self, column: Wanted) -> int:
        """Going by one group. The files must stay open, and fit in the system's cache."""
        _, index, group = self._heaviest
        most_files = system.descriptor_share(_DESCRIPTORS_PER_INPUT_FILE, _MAX_LEFT_FILES)
        if (
            not 0 < len(self._files) <= most_files
            or any(file.is_remote for file in self._files)
            or not has_addressable_type(column.plain_field.type)
        ):
            return 0
        with reading(self._files[index]):
            member = self._member(index)
            rows = member.group_rows(group)
            row_bytes = rows and member.addressed_bytes(group, column) // rows
        nbytes = row_bytes * (self.row_count or 0)
        is_cheap = row_bytes > _WORTH_A_SEEK_BYTES or 2 * nbytes < system.available_bytes()
        return nbytes if row_bytes >= _WORTH_A_CALL_BYTES and is_cheap else 0

    def payload(self, column: Wanted) -> Payload:
        return Payload(self._files, column._replace(is_left=False).plain_field)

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
        self._largest_footer_bytes = max(self._largest_footer_bytes, file.held_bytes)
        self.dictionary_bytes = max(self.dictionary_bytes, file.dictionary_bytes)

    def hardest_read(self, request: Request, context: Context) -> Read | None:
        size, index, group = self._heaviest
        if size <= context.batch_bytes or not request.is_whole:
            return None
        read = GroupRead(self._member(index), range(group, group + 1), request, context)
        return Task((), read.working_bytes, purpose=read.purpose)

    def reads(self, request: Request, context: Context) -> Iterator[Read]:
        context = replace(context, has_many_files=len(self._files) >= MANY_PIECES)
        for index in range(len(self._files)):
            file_start, file_stop = self._file_starts[index : index + 2].tolist()
            if next(request.rows.within(file_start, file_stop), None) is None:
                continue
            context.job.depend_on(self._files[index].check_unchanged)
            yield from self._reads_of(self._member(index), file_start, request, context)

    def _reads_of(
        self, member: DatasetFile, first_row: int, request: Request, context: Context
    ) -> Iterator[Read]:
        starts, hopes = first_row + member.group_starts, Hopes(member, request)
        groups = range(0)
        while groups.stop < len(starts) - 1:
            first, is_hopeful = groups.stop, hopes.by_now()
            count = member.joinable_groups(first, context) if request.rows is EVERY_ROW else 1
            alike = is_hopeful[first : first + count]
            groups = range(first, first + int(np.argmin([*(alike == alike[0]), False])))
            start, stop = int(starts[first]), int(starts[groups.stop])
            stretches = list(request.rows.within(start, stop))
            chosen_rows = sum(map(len, stretches))
            stretches = hopes.among(groups, stretches) if chosen_rows and alike[0] else []
            rows = sum(map(len, stretches))
            request.meter.add("skipped_rows", chosen_rows - rows)
            context.count_input(chosen_rows - rows)
            if rows:
                rows = math.ceil(rows * request.ranks.fraction) if request.ranks else rows
                own = replace(context, skips_rows=rows < stop - start)
                read = GroupRead(member, groups, request, own)
                sizes = read.working_bytes, read.decoded_bytes * rows // (stop - start), rows
                yield Task(read.batches(stretches, start), *sizes, read.purpose, read.room_bytes)

    def _member(self, index: int) -> DatasetFile:
        constants = [values[index] for values in self._constants.values()]
        return DatasetFile(self._open(self._files[index]), index, self.schema, constants)

    def _open(self, file: InputFile) -> DataFile:
        if (latest := self._latest) is None or latest.file != file:
            self._latest = latest = open_file(file)
            self.file_types |= {type(latest)}
        return latest
