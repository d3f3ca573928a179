"""The way to a cluster."""

import contextlib
from collections.abc import Iterator
from typing import Any

from spill.errors import ClusterError

try:
    import distributed
except ModuleNotFoundError as error:
    error.add_note("a cluster needs Dask: install spill with the extra 'dask'")
    raise

_WAIT_FOR_WORKERS_SECONDS = 60


@contextlib.contextmanager
def connected(client: Any) -> Iterator[Any]:
    """To a client's cluster, or to a scheduler's address, or to a cluster object."""
    with contextlib.ExitStack() as cleanup:
        if not isinstance(client, distributed.Client):
            if not isinstance(client, str) and not hasattr(client, "scheduler_address"):
                raise TypeError(f"client is a distributed.Client or an address, not {client!r}")
            try:
                client = cleanup.enter_context(distributed.Client(client, set_as_default=False))
            except (OSError, ValueError) as error:
                raise ClusterError(f"cannot reach the scheduler {client!r}: {error}") from None
        with client.as_current():  # Some of Dask's functions take no client, and look for one.
            yield client


def worker_count(client: Any) -> int:
    try:
        client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS_SECONDS)
    except (TimeoutError, distributed.exceptions.WorkerStartTimeoutError):
        raise ClusterError("the cluster has no workers") from None
    return len(client.nthreads())
