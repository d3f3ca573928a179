"""What a task does with its stage's rows: count them, sample them, send them, or write them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from spill.batches.sizing import compact
from spill.execution.exchange.blocks import BlockWriter, MapOutput, Routed
from spill.execution.exchange.routing import Sender
from spill.execution.exchange.stages import Sample, Send, Sent, Stage
from spill.execution.operator import Assignment
from spill.execution.output.destination import Destination
from spill.execution.program import Program, new_job, prepare
from spill.planner.planning import Blueprint
from spill.runtime.job import Job
from spill.runtime.options import RunOptions
from spill.runtime.stats import Stats


class Host(NamedTuple):
    """What a task has of its worker."""

    address: str
    options: RunOptions
    new_output: Callable[[Send], tuple[str, MapOutput]]


class Finished(NamedTuple):
    value: Any
    stats: Stats


class Work(NamedTuple):
    """A whole job. It goes to each worker once."""

    blueprint: Blueprint
    destination: Destination
    staging: Path

    def run(self, stage_number: int, task: Assignment, host: Host) -> Finished:
        """The stage after the program's own is the one that writes."""
        program = self.blueprint.program()
        stage = (
            last_stage(program)
            if stage_number == len(program.stages)
            else program.stages[stage_number]
        )
        stage.root.bind(task)
        with new_job(stage.root, host.options) as job:
            if stage_number == len(program.stages):
                files = program.stage(job, self.destination, self.staging, task.number)
                return Finished(files, job.stats())
            prepare(stage.root, job)
            match stage:
                case Send():
                    return Finished(_send(stage, task, host, job), job.stats())
                case Sample():
                    job.reserve("sample", 4 * job.batch_bytes)
                    job.admit()
                    sample = stage.routing.sample(
                        job.run(stage.root.tasks()), stage.root.schema, task.number
                    )
                    return Finished(sample, job.stats())
            job.admit()
            return Finished(sum(map(len, job.run(stage.root.tasks()))), job.stats())


def last_stage(program: Program) -> Stage:
    return Stage(len(program.stages), program.last, program.tasks)


def _send(stage: Send, task: Assignment, host: Host, job: Job) -> Sent:
    samples = task.results[stage.sample.number] if stage.sample else ()
    route = stage.routing.router(
        stage.root.schema, stage.keys, Sender(task.number, stage.receivers, samples)
    )
    name, output = host.new_output(stage)
    writer = BlockWriter(job, stage.root.schema, stage.streams, host.options.spill_codec, output)
    job.admit()
    tasks = (
        each.then(lambda batch: [Routed(compact(batch), route(batch))])
        for each in stage.root.tasks()
    )
    for routed in job.run(tasks, feeds_tasks=True):
        writer.add(routed)
        del routed
    writer.finish()
    job.count("exchanged_bytes", output.file.size)
    sizes = output.rows, output.body_bytes, output.largest_chunk_bytes
    return Sent(host.address, name, *sizes, [each.order for each in stage.ordered_dictionaries])
