"""A record of a manager over time: who held what, who spilled, and who waited."""

import collections
import json
import os
import threading
import time
from typing import Any, Self, TextIO

from spill_memory import system
from spill_memory.budget import Budget, Event
from spill_memory.space import SpillSpace

VERSION = 1
_FIRST_INTERVAL_SECONDS = 0.01
# However long the job, the record stays small: samples are thinned, and later events only counted.
_MAX_SAMPLES, _MAX_EVENTS = 1000, 5000


class Timeline:
    """Samples on a thread of its own while it is entered. `docs/stress.md` has the JSON."""

    def __init__(self, budget: Budget, space: SpillSpace, outside_bytes: int) -> None:
        """`outside_bytes` is what is resident, but not for the budget to cover."""
        self._budget, self._space, self._outside_bytes = budget, space, outside_bytes
        self._samples: list[dict[str, Any]] = []
        self._events: list[dict[str, Any]] = []
        self._event_counts: collections.Counter[str] = collections.Counter()
        self._interval_seconds = _FIRST_INTERVAL_SECONDS
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="spill-timeline", daemon=True)

    def __enter__(self) -> Self:
        self._started, self._written_before = time.monotonic(), self._space.written_bytes
        self._sample()
        self._budget.listeners.append(self._hear)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        self._thread.join()
        self._budget.listeners.remove(self._hear)
        self._sample()

    def save(self, file: TextIO) -> None:
        record = {
            "version": VERSION,
            "outside_bytes": self._outside_bytes,
            "samples": self._samples,
            "events": self._events,
            "event_counts": self._event_counts,
        }
        json.dump(record, file)

    def _watch(self) -> None:
        while not self._stopping.wait(self._interval_seconds):
            self._sample()
            if len(self._samples) > _MAX_SAMPLES:
                first, *rest = self._samples
                pairs = zip(rest[::2], rest[1::2], strict=True)
                self._samples = [first, *(max(pair, key=_resident_bytes) for pair in pairs)]
                self._interval_seconds *= 2

    def _sample(self) -> None:
        limit_bytes, consumers = self._budget.snapshot()
        self._samples.append(
            {
                "seconds": round(time.monotonic() - self._started, 4),
                "limit_bytes": limit_bytes,
                "resident_bytes": system.resident_bytes(),
                "written_bytes": self._space.written_bytes - self._written_before,
                "disk_bytes": self._space.used_bytes,
                "consumers": consumers,
            }
        )

    def _hear(self, event: Event) -> None:
        self._event_counts[event.kind] += 1
        if len(self._events) < _MAX_EVENTS:
            self._events.append(
                {
                    "kind": event.kind,
                    "consumer": event.consumer,
                    "seconds": round(event.started - self._started, 4),
                    "duration_seconds": round(time.monotonic() - event.started, 4),
                    "bytes": event.nbytes,
                }
            )


def check_json_output(path: str | os.PathLike[str], what: str) -> None:
    """Fail now rather than after the work, and replace nothing but other JSON."""
    path = os.fspath(path)
    if not os.access(os.path.dirname(path) or ".", os.W_OK) or os.path.isdir(path):
        raise OSError(f"cannot write the {what} to {path!r}")
    if os.path.isfile(path):
        with open(path, "rb") as existing:
            if existing.read(1) not in b"{":
                raise OSError(f"not replacing {path!r} with the {what}: it is not JSON")


def _resident_bytes(sample: dict[str, Any]) -> int:
    return int(sample["resident_bytes"])
