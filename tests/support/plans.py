"""Running plans in tests."""

import itertools

import pyarrow as pa

from benchmarks import workloads


def collect(plan, memory="256MB", **options):
    table = plan.to_reader(memory=memory, **options).read_all()
    table.validate(full=True)
    return table


def workload(name, megabytes):
    """Some megabytes of a benchmark's table."""
    table = pa.Table.from_batches(itertools.islice(workloads.batches(name, 100), -(-megabytes // 8)))
    return table[: len(table) * megabytes * 10**6 // table.nbytes]
