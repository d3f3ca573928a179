"""A program written against any release still works."""

import json
from pathlib import Path

import pytest

from support import interface

RELEASES = sorted((Path(__file__).parents[1] / "golden").glob("release-*.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_the_first_release_is_pinned():
    assert RELEASES[0].name == "release-1.json"


def test_every_call_is_still_accepted(released):
    current = interface.names()
    assert released["names"].keys() <= current.keys()
    for name, old in released["names"].items():
        if old is None:
            continue
        new = current[name]
        by_position = [each for each in old if "POSITIONAL" in each[1]]
        assert new[: len(by_position)] == by_position, name
        assert all(each in new for each in old), name
        added = [each for each in new if each not in old]
        assert all(default or kind.startswith("VAR") for _, kind, default in added), name


def test_every_command_line_is_still_accepted(released):
    current = interface.flags()
    assert released["flags"].keys() <= current.keys()
    commands = {name.rpartition(" ")[0] for name in released["flags"]}
    for name, new in current.items():
        if old := released["flags"].get(name):
            assert new["is_switch"] == old["is_switch"], name
            assert new["is_required"] <= old["is_required"], name
            assert set(new["choices"]) >= set(old["choices"]), name
        elif name.rpartition(" ")[0] in commands:
            assert not new["is_required"], name


def test_a_seed_gives_the_same_shuffle(released):
    assert interface.shuffles() == released["shuffles"]


def test_a_key_goes_to_the_same_partition(released):
    assert interface.partitions() == released["partitions"]
