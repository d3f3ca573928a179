"""Time and peak memory against the limit, in spill and in its peers."""

from pathlib import Path

import spill
from benchmarks import chart
from benchmarks.catalog import JOBS
from benchmarks.engines import PEERS
from benchmarks.jobs import compare_under, parser_of
from benchmarks.report import print_header, print_row, print_setting
from spill.runtime.compiling import load_all_kernels
from spill_memory import format_size, parse_size

_LIMITS = [256_000_000, 512_000_000, 2_000_000_000, 8_000_000_000]


def main() -> None:
    parser = parser_of(__doc__, ["sort-nested", "sort-flat"])
    parser.add_argument("--limits", nargs="+", type=parse_size, default=_LIMITS)
    parser.add_argument("--chart", type=Path, help="draw the README's picture here")
    parser.set_defaults(race=False)
    options = parser.parse_args()

    assert spill.scan  # This declares every kernel, so that no run has to compile.
    load_all_kernels()
    print_setting(["lazyspill", "pyarrow", *(each for each in options.engines if each in PEERS)])
    print_header(["Job", "Limit", *options.engines])
    results = {name: {} for name in options.jobs}
    for name in options.jobs:
        runs = compare_under(options.limits, JOBS[name], options)
        for limit, entries in zip(options.limits, runs, strict=True):
            results[name][limit] = entries
            print_row(name, format_size(limit), *(each.cell(limit) for each in entries.values()))
    if options.chart:
        chart.draw(results, options.chart)


if __name__ == "__main__":
    main()
