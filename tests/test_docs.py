"""The manual's examples are run, its bytes and links checked, and its reference kept whole."""

import inspect
import json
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
from pyarrow import csv

import spill
from spill.cli import commands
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
SCRIPTS = [
    script
    for text in PAGES.values()
    for script in re.findall(r"```sh\n(spill .*?)```", text, re.DOTALL)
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
    Path("crawl.jsonl").write_text("\n".join(map(json.dumps, pa.table(docs).to_pylist())))
    events = {"user": ids % 9, "item": ids, "ts": ids % 11, "day": ids % 3}
    csv.write_csv(pa.table(events), "events.csv")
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
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.split()[1])
@pytest.mark.heavy
def test_shell_examples_run(script):
    for command in script.splitlines():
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


def parameters_of(value):
    """Those that a caller may have to name."""
    if not callable(value):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [p.name for p in parameters if p.kind == p.KEYWORD_ONLY or p.default is not p.empty]


@pytest.mark.parametrize("name", spill.__all__)
def test_the_reference_names_every_export_and_its_members_and_options(name):
    value, names = getattr(spill, name), [name]
    if not isinstance(value, type):
        names += parameters_of(value)
    elif not issubclass(value, Exception):
        members = {key: each for key, each in vars(value).items() if not key.startswith("_")}
        names += [*members, *inspect.get_annotations(value), *parameters_of(value)]
        names += [each for member in members.values() for each in parameters_of(member)]
    code = " ".join(re.findall(r"`(.*?)`", PAGES["reference.md"]))
    assert {each for each in names if each[0] != "_"} <= set(re.findall(r"\w+", code))


@pytest.mark.parametrize("name", commands.spill.commands)
def test_the_reference_names_every_command_and_flag(name):
    parameters = commands.spill.commands[name].params
    flags = {flag for p in parameters for flag in p.opts + p.secondary_opts if flag[0] == "-"}
    assert f"    spill {name} " in PAGES["reference.md"]
    assert flags <= set(re.findall(r"-[\w-]+", PAGES["reference.md"]))


def test_the_reference_names_every_variable_of_the_environment():
    sources = (
        path.read_text() for top in ("spill", "kernels") for path in (ROOT / top).rglob("*.py")
    )
    used = {name for source in sources for name in re.findall(r'get\("(SPILL_\w+)"', source)}
    assert used == set(re.findall(r"SPILL_\w+", PAGES["reference.md"]))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    for target, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[page]):
        path = folder / (target or page)
        assert path.exists()
        if heading:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
