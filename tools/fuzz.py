"""Runs random operations, each with random operands, sinks, layouts, array library and candidate kernel.

    python tools/fuzz.py DEVICE FIRST_SEED COUNT

Nearly every seed compiles a kernel, so this is too slow for `make test`. It is at its best on a GPU, which faults on a
misaligned access where a CPU does not. Inputs are small integers and scales are powers of two, so results are exact.
"""

import argparse
import os
import sys

from fuzzing.operations import try_seed
from fuzzing.workers import failing_seeds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", help='such as cuda:0. With "cpu", each seed draws one of the CPU back ends')
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--processes", type=int, default=min(16, len(os.sched_getaffinity(0))))
    parser.add_argument("--patience", type=float, default=180, help="the seconds after which a seed counts as hung")
    parser.add_argument("--verbose", action="store_true", help="also print the case of each seed that passes")
    given = parser.parse_args()
    if given.count < 1 or given.processes < 1 or given.first_seed < 0:
        parser.error("count and --processes must be positive, and first_seed must not be negative")

    seeds = range(given.first_seed, given.first_seed + given.count)
    failed = failing_seeds(try_seed, given.device, seeds, given.processes, given.patience, given.verbose)
    listed = f"; these failed: {' '.join(map(str, failed))}" if failed else ""
    print(f"{len(seeds) - len(failed)} of {len(seeds)} seeds passed, from {seeds[0]} to {seeds[-1]}{listed}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
