"""Folders that a log governs. Their files, read without it, include rows that were deleted."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

from spill.errors import InputError
from spill.io.volume import Volume

_LOGS = {"_delta_log": "a Delta Lake table", ".hoodie": "a Hudi table"}
_ICEBERG_FOLDER = "metadata"
_ICEBERG_FILE = re.compile(r"v?\d+.*\.metadata\.json(\.gz)?")


class TableGuard:
    """Refuses every path into such a table. It looks at each folder once."""

    def __init__(self) -> None:
        self._plain: list[tuple[Volume, set[Path]]] = []  # A file system may have no hash.

    def check_above(self, volume: Volume, path: Path) -> None:
        plain = self._plain_folders(volume)
        for folder in {*path.parents, *volume.real(path).parents} - plain:
            if folder != Path():
                self.check(volume, folder, [*_LOGS, _ICEBERG_FOLDER], is_listed=False)

    def check(
        self, volume: Volume, folder: Path, names: Collection[str], is_listed: bool = True
    ) -> None:
        """`names` are those of the folders in it or, if it has not been listed, that may be."""
        table = None
        with contextlib.suppress(OSError):  # One may well have no right to look above one's data.
            for name in _LOGS.keys() & names:
                table = _LOGS[name] if is_listed or volume.has_folder(folder / name) else table
            inside = volume.entries_at(folder / _ICEBERG_FOLDER) if _ICEBERG_FOLDER in names else []
            if any(_ICEBERG_FILE.fullmatch(entry.path.name) for entry in inside):
                table = "an Iceberg table"
        if table is not None:
            raise InputError(
                f"{str(folder)!r} is {table}, whose files may hold deleted rows: "
                "scan a stream or a pyarrow dataset from its own reader"
            )
        self._plain_folders(volume).add(folder)

    def _plain_folders(self, volume: Volume) -> set[Path]:
        if all(known != volume for known, _ in self._plain):
            self._plain.append((volume, set()))
        return next(folders for known, folders in self._plain if known == volume)
