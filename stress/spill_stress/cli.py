"""The `spill-stress` command."""

import collections
import functools
import itertools
import secrets
import shlex
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from spill.cli import configure_process, stop_quietly_at_ctrl_c
from spill.cli.failures import ReportingGroup
from spill.cli.options import SIZE
from spill.text import printable
from spill.version import __version__
from spill_stress.supervisor import Task, supervise

_folder = click.option(
    "--dir",
    "folder",
    type=click.Path(exists=True, file_okay=False),
    help="Where inputs, outputs and spill files go.  [default: the temporary folder]",
)
_workers = click.option(
    "--workers",
    type=click.IntRange(min=1),
    help="How many cases run at once.  [default: one for each core]",
)


@click.group(cls=ReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="spill-stress")
def stress() -> None:
    """Put spill, or an operator built on it, under faults and memory pressure."""


@stress.command()
@click.option("--seed", type=click.IntRange(min=0), help="The first.  [default: a fresh one]")
@click.option("--seconds", type=float, help="Start no case after this.  [default: 60]")
@click.option("--cases", type=click.IntRange(min=1), help="Stop after this many.")
@click.option("--operator", metavar="FILE.py:NAME", help="A spill_stress.Operator of your own.")
@_workers
@_folder
def run(
    seed: int | None,
    seconds: float | None,
    cases: int | None,
    operator: str | None,
    workers: int | None,
    folder: str | None,
) -> None:
    """Run seeded cases against an oracle, cleanly and with faults.

    \b
    Example:
      spill-stress run --seconds 600
    """
    from spill_stress.operator import load_operator
    from spill_stress.seeded import run_seed, seconds_allowed

    if operator:
        load_operator(operator)
    first = secrets.randbelow(10**12) if seed is None else seed
    click.echo(f"Seeds from {first}")
    own = f" --operator {shlex.quote(operator)}" if operator else ""

    def tasks() -> Iterator[Task]:
        deadline = time.monotonic() + (seconds or (float("inf") if cases else 60))
        for each in itertools.islice(itertools.count(first), cases):
            work = functools.partial(run_seed, each, operator, folder)
            replay = f"spill-stress run --seed {each} --cases 1{own}"
            yield Task(replay, work, seconds_allowed(each, operator))
            if time.monotonic() > deadline:
                return

    _summarise(tasks(), workers)


@stress.command()
@click.option("--job", "jobs", multiple=True, help="Only this one, such as sort.")
@click.option("--fault", "faults", multiple=True, help="Only this kind, such as no-space.")
@click.option("--at", type=click.IntRange(min=0), help="Only this call.")
@click.option("--every", type=click.IntRange(min=1), default=1, metavar="N", help="Only each Nth.")
@_workers
@_folder
def sweep(
    jobs: tuple[str, ...],
    faults: tuple[str, ...],
    at: int | None,
    every: int,
    workers: int | None,
    folder: str | None,
) -> None:
    """Fail each I/O call of a job in turn.

    \b
    Example:
      spill-stress sweep --job sort --fault no-space
    """
    from spill_stress import sweep as sweeps

    points = slice(None, None, every) if at is None else slice(at, at + 1)
    _summarise(
        (
            Task(
                f"spill-stress sweep --job {job} --fault {kind} --every {every}",
                functools.partial(sweeps.sweep, job, kind, points, folder),
                3600,
            )
            for job in _chosen(jobs, sweeps.JOBS, "--job")
            for kind in _chosen(faults, sweeps.KINDS, "--fault")
        ),
        workers,
    )


@stress.command()
@click.argument("name", type=click.Choice(["hard-cases"]))
@click.option("--case", "cases", multiple=True, help="Only this one.")
@click.option("--list", "list_cases", is_flag=True, help="Show the cases, and run none.")
@_folder
def suite(name: str, cases: tuple[str, ...], list_cases: bool, folder: str | None) -> None:
    """Run a named suite at full size. It needs some 12 GB of memory and 15 GB of disk.

    \b
    Example:
      spill-stress suite hard-cases --case hot-key-join
    """
    from spill_stress.suites import HARD_CASES, run_hard_case

    chosen = _chosen(cases, HARD_CASES, "--case")
    if list_cases:
        click.echo("\n".join(f"{case:<24} {HARD_CASES[case].__doc__}" for case in chosen))
        return
    command = f"spill-stress suite {name} --case"
    work = functools.partial(functools.partial, run_hard_case)
    _summarise((Task(f"{command} {case}", work(case, folder), 3600) for case in chosen), 1)


@stress.command()
@click.argument("scenario", required=False)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="[default: NAME.html]"
)
@click.option(
    "--sweep", "limits", metavar="SIZES", help="Run at each of these limits, and compare."
)
@_folder
def simulate(
    scenario: str | None, output: Path | None, limits: str | None, folder: str | None
) -> None:
    """Play a named scenario, or a TOML file, against a real manager. With none, list the names.

    It writes an HTML report, and the same as JSON beside it.

    \b
    Example:
      spill-stress simulate shrinking-limit -o report.html
      spill-stress simulate competing-jobs --sweep 100MB,200MB,400MB,800MB
    """
    from spill_memory import system
    from spill_stress import report, simulation
    from spill_stress.scenario import load_scenario, scenario_names

    system.keep_free_heap()
    if scenario is None:
        for name in scenario_names():
            click.echo(f"{name:<16} {load_scenario(name).description}")
        return
    loaded = load_scenario(scenario)
    report.check_paths(output := output or Path(f"{loaded.name}.html"), with_json=True)
    if limits is None:
        record = simulation.play(loaded, folder)
    else:
        sizes = [SIZE.convert(size, None, None) for size in limits.split(",")]
        record = simulation.sweep_limits(loaded, sizes, folder)
    report.write(record, output, with_json=True)
    for job in record.get("jobs", []):
        click.echo(printable(f"{job['name']}: {job['result']} after {job['seconds']:.1f} s"))
    click.echo(printable(f"Wrote {output} and {output.with_suffix('.json')}"))
    sys.exit(int(record["has_wrong_rows"]))


@stress.command()
@click.argument("timeline", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="[default: beside it]"
)
def draw(timeline: Path, output: Path | None) -> None:
    """Draw the timeline that a real job recorded, as .html, .svg or .png.

    \b
    Example:
      spill sort docs/ -o sorted.parquet --by id --timeline sort.json
      spill-stress draw sort.json -o sort.html
    """
    from spill_stress import report

    report.check_paths(output := output or timeline.with_suffix(".html"), with_json=False)
    report.write(report.read_record(timeline), output, with_json=False)
    click.echo(printable(f"Wrote {output}"))


def _chosen(given: tuple[str, ...], known: Iterable[str], option: str) -> list[str]:
    if unknown := set(given) - set(known):
        message = f"{min(unknown)!r} is not one of {', '.join(known)}"
        raise click.BadParameter(message, param_hint=option)
    return list(given or known)


def _summarise(tasks: Iterable[Task], workers: int | None) -> None:
    from spill.cli.display import notices
    from spill.runtime.compiling import load_all_kernels
    from spill_memory import format_size, system

    with notices(quiet=False):
        load_all_kernels()
    counts: collections.Counter[str] = collections.Counter(failures=0)
    for task, verdict in supervise(tasks, workers or system.usable_cores()):
        counts.update(verdict.counts)
        for line in verdict.notes:
            click.echo(printable(line))
        if verdict.problems:
            counts["failures"] += 1
            click.secho("FAILED", fg="red", bold=True)
            for line in "\n".join(verdict.problems).splitlines():
                click.echo(f"  {printable(line)}")
            click.echo(f"  Replay it with: {task.replay}")
    for name in sorted(counts, key=lambda name: (name == "failures", ":" in name, name)):
        shown = format_size(counts[name]) if name.endswith("bytes") else f"{counts[name]:,}"
        click.echo(f"{name:<28}{shown:>10}")
    sys.exit(int(counts["failures"] > 0))


def main() -> None:
    stop_quietly_at_ctrl_c()
    configure_process(without_pandas=False)
    stress(prog_name="spill-stress")
