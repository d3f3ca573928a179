import json
import threading
import time

import numpy as np
import pyarrow as pa

import spill
from spill_memory import timeline
from support.plans import collect, workload


def test_lowering_it_spills_what_can_and_reports_the_rest(manager):
    memory = manager(1000)
    with (
        memory.reserve("stubborn", minimum=300) as stubborn,
        memory.reserve("willing", reclaim=lambda _: willing.shrink(willing.held_bytes)) as willing,
    ):
        willing.grow(600)
        assert (memory.set_limit(950), willing.held_bytes) == (0, 600)
        assert (memory.set_limit(200), willing.held_bytes, memory.limit_bytes) == (100, 0, 200)
        stubborn.grow(300)
        assert not willing.try_grow(1)
        assert memory.set_limit(2000) == 0
        willing.grow(1700)


def test_lowering_it_waits_for_a_guard_on_another_thread_but_not_on_its_own(manager):
    memory, is_inside = manager(1000), threading.Event()
    with memory.reserve("busy", reclaim=lambda _: busy.shrink(busy.held_bytes)) as busy:
        busy.grow(900)
        with busy.guard():
            assert memory.set_limit(800) == 100

        def work():
            with busy.guard():
                is_inside.set()
                threading.Event().wait(0.1)

        (thread := threading.Thread(target=work)).start()
        is_inside.wait()
        assert memory.set_limit(500) == 0
        thread.join()


def test_a_running_plan_comes_down_to_it_and_goes_up_again(manager, tmp_path):
    table, memory, seen = workload("embeddings", 160), manager("60MB"), []

    def progress(state):
        if state.phase == "read":
            memory.set_limit("30MB" if 0.2 < state.rows / len(table) < 0.6 else "60MB")
            seen.append((memory.limit_bytes, memory.report().reserved_bytes))

    result = collect(spill.scan(table).sort("key"), memory, progress=progress)
    assert result.equals(table.sort_by("key"))
    low = [reserved for limit, reserved in seen if limit == 30e6]
    assert max(low[len(low) // 2 :]) <= 30e6 < max(reserved for _, reserved in seen[-30:])


def test_a_large_row_late_in_a_stream_gets_the_memory_that_buffers_had(manager, tmp_path):
    text = ["x" * 1000] * 60_000 + ["y" * 8_000_000] + ["z"] * 1000
    with pa.ipc.new_file(path := tmp_path / "in.arrow", pa.schema({"text": pa.string()})) as file:
        file.write_table(table := pa.table({"text": text}), 1000)
    spill.scan(path).write(tmp_path / "out.parquet", memory=manager("100MB"), threads=4)
    assert collect(spill.scan(tmp_path / "out.parquet")).equals(table)


def test_a_long_timeline_stays_small_and_keeps_its_peak(manager, tmp_path, monkeypatch):
    sizes, has_enough = iter(np.r_[[5] * 9, 77, [5] * 30].tolist()), threading.Event()
    monkeypatch.setattr(timeline, "_MAX_SAMPLES", 10)
    monkeypatch.setattr(timeline, "_FIRST_INTERVAL_SECONDS", 1e-4)
    monkeypatch.setattr(
        timeline.system, "resident_bytes", lambda: next(sizes, 0) or has_enough.set() or 5
    )
    with manager(1000).record(tmp_path / "timeline.json"):
        has_enough.wait()
    samples = json.loads((tmp_path / "timeline.json").read_text())["samples"]
    assert (len(samples) <= 12, max(s["resident_bytes"] for s in samples)) == (True, 77)


def test_a_consumer_that_is_being_spilled_waits_for_its_own_minimum(manager):
    memory, is_spilling = manager(1000), threading.Event()

    def reclaim(wanted_bytes):
        is_spilling.set()
        time.sleep(0.2)
        spiller.shrink(spiller.held_bytes)

    with (
        memory.reserve("holder", minimum=800),
        memory.reserve("spiller", minimum=100, reclaim=reclaim) as spiller,
    ):
        spiller.grow(150)
        (lowering := threading.Thread(target=memory.set_limit, args=[500])).start()
        is_spilling.wait()
        spiller.grow(10)
        lowering.join()
        assert spiller.held_bytes == 10
