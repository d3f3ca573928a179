import dataclasses
import html.parser
import json
import re

import pytest
from click.testing import CliRunner

import spill
from spill_memory import system
from spill_stress import cli, report, simulation
from spill_stress.scenario import OPERATIONS, JobSpec, load_scenario, scenario_names
from spill_stress.workload import Workload
from support.plans import workload

HOSTILE = "<script>$x^$ & _y"
SCENARIO = f"""
description = "<b>mine</b>"
limit = "30MB"
disk_speed = "150MB"
[[jobs]]
name = "{HOSTILE}"
operation = "sort"
size = "80MB"
[[holders]]
name = "cache"
size = "5MB"
seconds = 60
[[limits]]
at = 0.2
limit = "20MB"
"""

# The oldest matplotlib that we allow calls names that the newest pyparsing deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:.* deprecated.* use '.*':DeprecationWarning")


@pytest.fixture
def stress(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    monkeypatch.setattr(system, "keep_free_heap", lambda: None)

    def run(*arguments, exit_code=0):
        result = CliRunner().invoke(cli.stress, arguments)
        assert result.exit_code == exit_code, result.output
        return result.output

    return run


def tags_and_text(path):
    tags, text, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = text.append
    parser.feed(path.read_text())
    return tags, " ".join(text)


def test_a_scenario_of_ones_own(stress, tmp_path):
    (tmp_path / "mine.toml").write_text(SCENARIO)
    assert f"{HOSTILE}: right rows" in stress("simulate", "mine.toml")
    record = json.loads((tmp_path / "mine.json").read_text())
    samples = record["samples"]
    assert {sample["limit_bytes"] for sample in samples} == {30e6, 20e6}
    assert samples[-1]["seconds"] > samples[-1]["written_bytes"] / 150e6 > 0
    assert {"cache", f"{HOSTILE}: sort"} <= {name for s in samples for name in s["consumers"]}
    assert {"spill", "limit"} <= {event["kind"] for event in record["events"]}
    assert samples[-1]["consumers"] == {}

    tags, text = tags_and_text(tmp_path / "mine.html")
    assert "svg" in tags
    assert not {"script", "b", "link", "img"} & set(tags)
    assert text.count(f"{HOSTILE}: sort") >= 2
    assert not re.search(r'(src|href)="[^#]', (tmp_path / "mine.html").read_text())


def test_a_sweep_of_limits(stress, tmp_path):
    (tmp_path / "mine.toml").write_text(SCENARIO.replace("80MB", "20MB"))
    stress("simulate", "mine.toml", "--sweep", "300MB,20MB,100KB", "-o", "sweep.png")
    refused, small, large = json.loads((tmp_path / "sweep.json").read_text())["sweep"]
    assert (len(refused["failures"]), small["failures"], large["failures"]) == (2, [], [])
    assert small["written_bytes"] > large["written_bytes"] == 0
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", scenario_names())
@pytest.mark.sampled(3)
def test_named_scenarios_at_a_small_size(name):
    scenario = load_scenario(name)
    jobs = [dataclasses.replace(j, size=j.size // 40, start=j.start / 40) for j in scenario.jobs]
    scenario = dataclasses.replace(scenario.at_limit(scenario.limit // 10), jobs=jobs, holders=[])
    record = simulation.play(scenario)
    assert [job["result"] for job in record["jobs"]] == ["right rows"] * len(jobs)
    assert record["samples"][-1]["written_bytes"] > 0


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_workload_notices_wrong_rows(operation):
    checked = Workload(JobSpec(name="", operation=operation, size=200_000, hot_share=0.3))
    (batch,) = checked.plan().to_reader().read_all().combine_chunks().to_batches()
    assert checked.problem_with([batch]) is None
    assert checked.problem_with([batch[1:]]) == "rows are missing or repeated"
    assert checked.problem_with(
        [batch.set_column(batch.schema.get_field_index("id"), "id", batch["key"])]
    )


def test_a_real_job_is_drawn_with_or_without_matplotlib(stress, tmp_path, monkeypatch):
    plan = spill.scan(workload("nested", 40)).sort("key")
    stats = plan.write("out.arrow", memory="36MB", timeline="job.json")
    samples = json.loads((tmp_path / "job.json").read_text())["samples"]
    assert samples[-1]["written_bytes"] == stats.spilled_bytes > 0
    stress("draw", "job.json")
    assert "svg" in tags_and_text(tmp_path / "job.html")[0]
    monkeypatch.setattr(report, "_can_plot", lambda: False)
    stress("draw", "job.json")
    assert re.search(r"need matplotlib.*tasks", tags_and_text(tmp_path / "job.html")[1], re.S)
    assert "need matplotlib" in stress("draw", "job.json", "-o", "job.png", exit_code=1)
    assert "not a timeline" in stress("draw", "out.arrow", exit_code=1)
    with pytest.raises(OSError, match="not replacing"):
        plan.write("other.arrow", timeline="out.arrow")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"sort"', '"spin"', "operation must be one of"),
        ("disk_speed", "speed", "has no setting 'speed'"),
        ('size = "80MB"', "", r"\[\[jobs]] lacks 'size'"),
        ("0.2", '"soon"', "at must be a number"),
        ("[[jobs]]", "[[jobs", "cannot use the scenario 'bad.toml'"),
    ],
)
def test_mistakes_in_a_scenario_are_named(old, new, message, stress, tmp_path):
    (tmp_path / "bad.toml").write_text(SCENARIO.replace(old, new))
    assert re.search(message, stress("simulate", "bad.toml", exit_code=1))
