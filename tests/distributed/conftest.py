import logging

import dask
import distributed
import pytest

from spill.planner import distribution


@pytest.fixture(scope="module")
def client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.CRITICAL,
    }
    # By default, a worker that is away 15 seconds after any of its restarts is closed for good.
    timeouts = {"comm.timeouts.connect": "2s", "deploy.lost-worker-timeout": "1h"}
    with (
        dask.config.set({f"distributed.{name}": value for name, value in timeouts.items()}),
        distributed.LocalCluster(2, threads_per_worker=1, memory_limit=0, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(autouse=True)
def _many_tasks(monkeypatch):
    monkeypatch.setattr(distribution, "LEAST_TASK_BYTES", 1)
    monkeypatch.setattr(distribution, "TASKS_PER_WORKER", 2)
    monkeypatch.setattr(distribution, "MAX_BROADCAST_BYTES", 0)


@pytest.fixture
def broadcasting(monkeypatch):
    monkeypatch.setattr(distribution, "MAX_BROADCAST_BYTES", 10**6)
