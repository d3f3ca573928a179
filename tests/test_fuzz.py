import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fuzz import files


@pytest.mark.parametrize(("fuzzer", "inputs"), [("rows", 5000), ("pages", 1000), ("files", 200)])
def test_a_seeded_sample(fuzzer, inputs):
    result = subprocess.run(
        [sys.executable, "-m", "fuzz", fuzzer, "--inputs", str(inputs), "--seed", "0"],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert f"{inputs:,} inputs, 0 failures" in result.stdout


@pytest.mark.parametrize("seed", [800361, 800854, 801489, 802258, 802667, 11001854])
@pytest.mark.sampled(3)
def test_seeds_whose_damage_once_went_unnoticed(seed):
    assert "refused" in {outcome for _, outcome in files.outcomes(seed)}


def test_only_leaves_that_disagree_excuse_a_selection(tmp_path):
    def written(lists):
        structs = [[{"a": each, "b": each} for each in items] for items in lists]
        pq.write_table(pa.table({"c": structs}), path, compression="none")
        return path.read_bytes(), pq.read_metadata(path).row_group(0).column(1)

    path = tmp_path / "t.parquet"
    other, _ = written([[1], [2, 3]])
    sound, second = written([[1, 2], [3]])
    assert files.leaves_agree(path)
    path.write_bytes(sound[: second.data_page_offset] + other[second.data_page_offset :])
    assert not files.leaves_agree(path)
