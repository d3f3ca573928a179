"""Files written by the Arrow and Parquet projects, where a checkout has them beside it."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

FOLDER = Path(__file__).parents[3] / "shared" / "public-files"
_PATHS = sorted([*FOLDER.glob("arrow/*"), *FOLDER.glob("parquet/*")])
PYARROW = int(pa.__version__.partition(".")[0])
if PYARROW < 27:  # It has no arrays of months, or of days and milliseconds.
    _PATHS = [path for path in _PATHS if path.name != "generated_interval.arrow"]

# pytest skips a test whose list of parameters is empty.
each_public_file = pytest.mark.parametrize("path", _PATHS, ids=lambda path: path.name)


def shared_file(name):
    if not (path := FOLDER.parent / name).exists():
        pytest.skip(f"{name} is not beside the checkout")
    return path


def read_public(path):
    return pq.read_table(path) if path.suffix == ".parquet" else pa.ipc.open_file(path).read_all()
