"""The manual's examples are run, and its bytes checked."""

import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from spill_stress.scenario import load_scenario

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
SNIPPETS = [
    pytest.param(
        code,
        id=name + "".join(f"-{extra}" for extra in ("spark", "torch") if extra in code),
        marks=[pytest.mark.slow] * ("spark" in code),
    )
    for name, text in sorted(PAGES.items())
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)
]
ROW_EXAMPLES = re.findall(
    r"^\| `(.*)` \| `(.*)` \| `([0-9A-F ]*)` \|$", PAGES["formats.md"], re.MULTILINE
)


@pytest.fixture
def sample_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = np.arange(100)
    docs = {
        "id": ids,
        "url": ids // 2,
        "fetched": ids % 7,
        "lang": ["en", "de"] * 50,
        "score": ids / 100,
    }
    pq.write_table(pa.table(docs), "docs.parquet")
    pq.write_table(
        pa.table({"id": ids, "user": ids % 9, "embedding": [[0.5, 1.5]] * 100}), "vectors.parquet"
    )


@pytest.mark.usefixtures("sample_files")
@pytest.mark.parametrize("code", SNIPPETS)
@pytest.mark.heavy
def test_python_examples_run(code, monkeypatch):
    for module in filter(code.__contains__, ("pyspark", "torch")):
        pytest.importorskip(module)
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    if "__main__" in code or "spark" in code:  # It starts processes.
        Path("example.py").write_text(code)
        subprocess.run([sys.executable, "example.py"], check=True)
    else:
        exec(code, {})


def test_the_example_scenario_loads(tmp_path):
    text = re.search(r"```toml\n(.*?)```", PAGES["stress.md"], re.DOTALL)[1]
    (path := tmp_path / "example.toml").write_text(text)
    assert load_scenario(str(path)).jobs[0].hot_share == 0.2


@pytest.mark.usefixtures("sample_files")
@pytest.mark.parametrize(
    "command", re.findall(r"^spill \w+ \S+ -o .*", PAGES["README.md"], re.MULTILINE)
)
@pytest.mark.heavy
def test_shell_examples_run(command):
    subprocess.run([sys.executable, "-m", *shlex.split(command)], check=True)


@pytest.mark.parametrize(("data_type", "value", "expected"), ROW_EXAMPLES)
def test_row_examples(data_type, value, expected):
    batch = pa.record_batch({"x": pa.array([eval(value)], eval(data_type, vars(pa).copy()))})
    assert spill.encode_rows(batch).to_pylist() == [bytes.fromhex(expected)]


def test_the_block_example():
    example = re.search(r"holding `\[7, None\]`:\n\n(.*?)\n\n", PAGES["formats.md"], re.DOTALL)[1]
    batch = pa.record_batch({"x": pa.array([7, None], pa.int16())})
    assert bytes(spill.encode_block(batch)) == bytes.fromhex(textwrap.dedent(example))
    assert len(ROW_EXAMPLES) > 10


def test_the_reference_names_every_export():
    assert [name for name in spill.__all__ if f"`{name}" not in PAGES["reference.md"]] == []
