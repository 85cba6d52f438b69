"""The command lines of `sb3-lmc sweep` and `sb3-lmc report`."""

import argparse
import shlex
import sys
from collections.abc import Sequence

from sb3_lmc import experiments
from sb3_lmc.zoo.flags import whole_number


def sweep(argv: Sequence[str]) -> int:
    """Run a sweep. The exit status is 1 if any run crashed."""
    parser = argparse.ArgumentParser(
        "sb3-lmc sweep", description="Run envs x agents x settings x seeds. Running it again does only what is missing."
    )
    parser.add_argument("file", help="the sweep file, in YAML")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the results")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--jobs", type=whole_number, metavar="N", help="runs at a time (default 1; -1 for one per core)")
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers")
    args = parser.parse_args(argv)
    try:
        status = experiments.sweep(args.file, args.out, jobs=args.jobs, scheduler=args.scheduler)
    except KeyboardInterrupt:
        print("Stopped. Finished runs are kept, and the same command continues the sweep.", file=sys.stderr)
        raise
    print(f"{status.ran} runs done, {status.reused} reused, {len(status.failed)} failed.")
    if status.failed:
        print(f"Tracebacks are in {status.failed[0].parent}. The same command tries those runs again.", file=sys.stderr)
    print(f"Next: sb3-lmc report {shlex.quote(args.out)}")
    return 1 if status.failed else 0


def report(argv: Sequence[str]) -> int:
    """Write and print a sweep's report."""
    parser = argparse.ArgumentParser("sb3-lmc report", description="Tables and plots from a sweep, finished or not.")
    parser.add_argument("folder", metavar="DIR", help="the folder that `sweep --out` wrote")
    parser.add_argument(
        "--tuning-seeds",
        type=whole_number,
        metavar="N",
        help="pick a grid's best setting on the first N seeds (default: half)",
    )
    parser.add_argument(
        "--format", default="png", choices=["png", "pdf", "svg"], help="the plots' file format (default: png)"
    )
    parser.add_argument("--size", nargs=2, metavar=("WIDTH", "HEIGHT"), help="the size of each figure, in inches")
    parser.add_argument("--smooth", default=1, metavar="N", help="average each run's curve over N evaluations")
    args = parser.parse_args(argv)
    experiments.report(
        args.folder, tuning_seeds=args.tuning_seeds, plot_format=args.format, size=args.size, smooth=args.smooth
    )
    return 0
