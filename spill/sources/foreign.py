"""pyarrow's datasets, which are read as files wherever that gives the same rows."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from spill.errors import InputError
from spill.io.files import InputFile
from spill.io.locate import locate
from spill.sources.dataset import Dataset
from spill.sources.paths import Listing

# pyarrow sizes batches in rows, so with wide rows only few are safe.
_BATCH_ROWS = 1024


def as_files(dataset: Any) -> Dataset | None:
    from pyarrow import dataset as ds

    formats = ds.ParquetFileFormat, ds.IpcFileFormat
    if not (isinstance(dataset, ds.FileSystemDataset) and isinstance(dataset.format, formats)):
        return None
    if getattr(dataset, "_scan_options", True) or not dataset.files:  # It has a filter.
        return None
    volume = locate(dataset.files[0], dataset.filesystem).volume
    fragments = list(dataset.get_fragments())
    if any(map(_is_part_of_a_file, fragments)):
        return None
    keys = [ds.get_partition_keys(fragment.partition_expression) for fragment in fragments]
    paths = (locate(each.path, dataset.filesystem).path for each in fragments)
    listing = Listing([InputFile.at(path, volume) for path in paths], [{}] * len(fragments))
    try:
        constants = {
            field.name: pa.array([each.get(field.name) for each in keys], field.type)
            for field in dataset.schema
            if any(field.name in each for each in keys)
        }
        files = Dataset(listing, constants)
    except (InputError, pa.ArrowException):  # pyarrow can make more kinds of file agree.
        return None
    return files if files.schema == dataset.schema and not files.conflicts else None


def local_files(dataset: Any) -> Listing | None:
    from pyarrow import fs

    if not isinstance(getattr(dataset, "filesystem", None), fs.LocalFileSystem):
        return None
    return Listing([InputFile.at(Path(path)) for path in dataset.files])


def _is_part_of_a_file(fragment: Any) -> bool:
    return (
        hasattr(fragment, "metadata") and fragment.num_row_groups < fragment.metadata.num_row_groups
    )


def as_stream(dataset: Any) -> pa.RecordBatchReader:
    options = {"batch_readahead": 1, "fragment_readahead": 1, "use_threads": False}
    return dataset.scanner(batch_size=_BATCH_ROWS, **options).to_reader()
