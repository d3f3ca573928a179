"""Running plans in tests."""

import itertools

import pyarrow as pa

from benchmarks import workloads


def collect(plan, memory="256MB", **options):
    table = plan.to_reader(memory=memory, **options).read_all()
    table.validate(full=True)
    return table


def force_spills(memory):
    """Have every consumer spill what it can, however little that is."""
    for reservation in memory._budget.reservations():
        reservation._try_reclaim(1, reservation._admission)


def spilling_after_each_batch(table, rows, memory):
    def batches():
        for batch in table.to_batches(rows):
            yield batch
            force_spills(memory)

    return pa.RecordBatchReader.from_batches(table.schema, batches())


def workload(name, megabytes):
    """Some megabytes of a benchmark's table."""
    table = pa.Table.from_batches(
        itertools.islice(workloads.batches(name, 100), -(-megabytes // 8))
    )
    return table[: len(table) * megabytes * 10**6 // table.nbytes]
