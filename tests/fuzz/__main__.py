"""Feeds damaged input to every parser that we wrote.

PYTHONPATH=tests python -m fuzz files --inputs 200000
"""

import argparse
import collections
import faulthandler
import itertools
import random
import sys
import traceback

from fuzz import files, pages, rows

_FUZZERS = {"rows": rows, "pages": pages, "files": files}
_HANG_SECONDS, _MAX_FAILURES = 120, 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fuzzer", choices=_FUZZERS)
    parser.add_argument("--inputs", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    options = parser.parse_args()
    faulthandler.enable()

    counts, failed_seeds = collections.Counter(), []
    for seed in itertools.count(options.seed):
        if counts.total() >= options.inputs or len(failed_seeds) >= _MAX_FAILURES:
            break
        print(
            f"\r{counts.total():,} inputs; to replay from here, --seed {seed}", end="", flush=True
        )
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        try:
            counts.update(_FUZZERS[options.fuzzer].outcomes(seed))
        except Exception:  # Faults are rare and runs long, so one run should show them all.
            traceback.print_exc()
            failed_seeds.append(seed)
    print(f"\n{counts.total():,} inputs, {len(failed_seeds)} failures")
    for (kind, outcome), count in sorted(counts.items()):
        print(f"  {kind:<8} {outcome:<22} {count:,}")
    if failed_seeds:
        sys.exit(f"these seeds failed: {failed_seeds}")


main()
