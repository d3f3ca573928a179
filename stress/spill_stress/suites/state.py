"""State that other engines cannot spill, and counts of runs, files and partitions."""

import json
import os
import re
import shlex

import numpy as np
import pyarrow as pa

from spill_stress.suites.bench import LIMIT_BYTES, Bench, by_key, check, hard_case
from spill_stress.tables import read_output


@hard_case
def wide_distinct(bench: Bench) -> None:
    """Distinct over 400,000 embeddings with 200,000 keys."""
    keys = bench.rng.permutation(400_000) // 2
    table = bench.table(400_000, key=keys, emb=bench.embeddings(400_000))
    output = bench.spill(f"distinct {bench.save(table)} --on key")
    bench.expect(output, table.take(np.sort(np.unique(keys, return_index=True)[1])))


@hard_case
def hot_key_join(bench: Bench) -> None:
    """300,000 embeddings of one key joined to three rows of it, both ways round."""
    rows = 300_000
    wide = bench.table(rows, key=np.full(rows, 7), emb=bench.embeddings(rows))
    few = pa.table({"key": [7, 7, 7], "copy": [0, 1, 2]})
    many, three = bench.save(wide, "wide.parquet"), bench.save(few, "few.parquet")
    numbers, vectors = np.arange(3 * rows), wide["emb"].chunk(0)
    for sides, ids, copies in (
        (f"{many} {three}", numbers // 3, numbers % 3),
        (f"{three} {many}", numbers % rows, numbers // rows),
    ):
        output = bench.spill(f"join {sides} --on key --columns id,copy,emb")
        parts = [vectors.take(part) for part in np.array_split(ids, 3)]
        bench.expect(output, pa.table({"id": ids, "copy": copies, "emb": pa.chunked_array(parts)}))


@hard_case
def hot_user_lists(bench: Bench) -> None:
    """Lists for each user, where one has half the rows: of ids, which fit, and of embeddings."""
    rows = 400_000
    users = np.where(np.arange(rows) % 2, np.arange(rows) // 20 * 2, 4_242_421)
    source = bench.save(bench.table(rows, key=users, emb=bench.embeddings(rows)))
    output = bench.spill(f"group {source} --by key --agg ids=list:id --columns ids")
    lists = [list(range(0, rows, 2)), *(list(range(i + 1, i + 20, 2)) for i in range(0, rows, 20))]
    bench.expect(output, pa.table({"ids": lists}))
    run = bench.watch(bench.command(f"group {source} --by key --agg all=list:emb", "lists.arrow"))
    check(run.exit_code == 1 and "4242421" in run.output, f"the key is named in: {run.output}")
    check(os.listdir(bench.outputs) == [output.name], "a refusal leaves no output")


@hard_case
def sizes_around_the_limit(bench: Bench) -> None:
    """Sorts of 0.5 to 4 times the limit, in steps of 0.1."""
    tenth = LIMIT_BYTES // 10 // 3092
    table = bench.table(40 * tenth, emb=bench.embeddings(40 * tenth))
    paths = [bench.save(table[i * tenth :][:tenth], f"{i}.arrows") for i in range(40)]
    for tenths in range(5, 41):
        # By default the embeddings would stay in their files, and nothing would be spilled.
        bench.sorts(table[: tenths * tenth], " ".join([*paths[:tenths], "--lazy always"]))


_MANY_RUNS = """
import sys, spill
with spill.MemoryManager("1500KB", spill_dir=sys.argv[3]) as memory:
    plan = spill.scan(sys.argv[1]).sort("key")
    print(plan.write(sys.argv[2], memory=memory, threads=1, lazy="always").runs)
"""


@hard_case
def a_thousand_runs(bench: Bench) -> None:
    """A sort with so little memory that it writes a thousand runs."""
    table = bench.table(260_000, emb=bench.embeddings(260_000))
    source = shlex.split(bench.save(table, "in.arrows", max_chunksize=8))[0]
    runs = bench.script(_MANY_RUNS, source, output := bench.outputs / "out.arrows", bench.spill_dir)
    check(int(runs) >= 1000, f"{runs} runs are a thousand")
    bench.expect(output, by_key(table))


@hard_case
def few_descriptors(bench: Bench) -> None:
    """3,000 input files into 3,000 partitions, with 128 descriptors."""
    table = bench.table(240_000, emb=bench.embeddings(240_000))
    for number in range(3000):
        bench.save(table[80 * number :][:80], f"in/{number}.parquet", use_dictionary=False)
    command = bench.command(f"partition {bench.folder}/in --by key --partitions 3000", "out.arrows")
    run = bench.watch(
        ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *command, "--format", "arrow-stream"]
    )
    check(run.exit_code == 0, f"it succeeds, but: {run.output}")
    check(len(os.listdir(bench.outputs / "out.arrows")) == 3000, "each partition has a file")
    found = pa.Table.from_batches(read_output(bench.outputs / "out.arrows"))
    check(found.sort_by("id").equals(table), "every row is there")


@hard_case
def any_number_of_spills(bench: Bench) -> None:
    """Every key three times, far apart: in memory, spilled, and in 127 to 257 partitions."""
    keys = np.tile(bench.rng.permutation(4_000_000), 3)
    source, spilled = bench.save(bench.table(len(keys), key=keys)), []
    firsts = pa.table({"id": np.arange(len(keys) // 3), "key": keys[: len(keys) // 3]})
    totals = pa.table({"key": firsts["key"], "total": 3 * np.arange(len(firsts)) + len(keys)})
    for limit_bytes in (8 * 10**9, LIMIT_BYTES, 200 * 10**6):
        bench.expect(bench.spill(f"distinct {source} --on key", limit_bytes=limit_bytes), firsts)
        words = f"group {source} --by key --agg total=sum:id"
        bench.expect(bench.spill(words, limit_bytes=limit_bytes), totals)
        spilled.append(bench.stats["runs"])
    check(spilled[0] == 0 < spilled[1] <= spilled[2], f"{spilled} runs grow from none")
    for count in (127, 128, 129, 255, 256, 257):
        output = bench.spill(f"partition {source} --by key --partitions {count}", "parts.parquet")
        parts = [pa.Table.from_batches(read_output(file)) for file in output.iterdir()]
        ids = np.sort(np.concatenate([part["id"] for part in parts]))
        check(np.array_equal(ids, np.arange(len(keys))), "every row is there once")
        distinct = sum(len(part["key"].unique()) for part in parts)
        check((len(parts), distinct) == (count, len(firsts)), "no key is in two partitions")


_MOCKED_CGROUP = """
import pathlib, sys
from spill_memory import system
system.PROC, system.CGROUPS = (pathlib.Path(sys.argv.pop(1)) for _ in range(2))
from spill.cli import main
main()
"""


@hard_case
def default_limit(bench: Bench) -> None:
    """No limit given, inside a mocked cgroup of 1 GB: version 1, version 2, and a parent's."""
    table = bench.table(300_000, emb=bench.embeddings(300_000))
    command = bench.command(f"sort {bench.save(table)} --by key", "out.arrows", limit_bytes=None)
    for name, membership, limit_file in (
        ("v1", "4:memory:/job", "memory/job/memory.limit_in_bytes"),
        ("v2", "0::/job", "job/memory.max"),
        ("parent", "0::/team/job", "team/memory.max"),
    ):
        proc, groups = bench.folder / name / "proc", bench.folder / name / "groups"
        for path, text in ((proc / "self/cgroup", membership), (groups / limit_file, "1000000000")):
            path.parent.mkdir(parents=True)
            path.write_text(text)
        shown = bench.script(_MOCKED_CGROUP, proc, groups, *command[3:])
        limit_bytes = json.loads((bench.folder / "stats.json").read_text())["memory_limit_bytes"]
        check(limit_bytes < 10**9, "the default is below the cgroup's limit")
        check(re.search(r"Peak memory .* of 500MB", shown), f"the limit is reported in: {shown}")
        bench.expect(bench.outputs / "out.arrows", by_key(table))
