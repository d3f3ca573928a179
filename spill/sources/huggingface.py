"""The folders that Hugging Face's `save_to_disk` makes."""

import json
from pathlib import Path

from spill.errors import InputError, InputNotFoundError
from spill.io.files import InputFile
from spill.io.volume import Entry, Volume

SPLITS_FILE, _STATE_FILE = "dataset_dict.json", "state.json"


def saved_files(volume: Volume, folder: Path, children: dict[str, Entry]) -> list[Entry] | None:
    """If the folder is one of these, its data. Caches of other rows may lie beside that."""
    if SPLITS_FILE in children:
        _check_has_one_split(volume, folder, children)
    if (state := children.get(_STATE_FILE)) is None:
        return None
    with InputFile(state, volume).open() as file:
        text = file.read(0, state.size)
    try:
        names = [entry["filename"] for entry in json.loads(text)["_data_files"]]
    except (ValueError, LookupError, TypeError):
        return None
    if missing := [name for name in names if name not in children]:
        raise InputNotFoundError(f"{str(state.path)!r} lists {missing[0]!r}, which is not there")
    return [children[name] for name in names]


def _check_has_one_split(volume: Volume, folder: Path, children: dict[str, Entry]) -> None:
    splits = sorted(name for name in children if volume.entry(folder / name / _STATE_FILE))
    if len(splits) > 1:
        raise InputError(
            f"{str(folder)!r} has the splits {', '.join(splits)}: "
            f"name the ones to read, such as {str(folder / splits[0])!r}"
        )
