"""Check and time fastformer on this machine's GPU. Run it from the repository's root.

The exit code is 0 if every stage passed, 1 if one failed, and 124 if time ran out first.
"""

import argparse
import math
import os
import shlex
import signal
import sys
from pathlib import Path

from . import stages
from .deadline import Outcome
from .running import Check, Folders, Stage, worst

WHOLE_CHECK, WHOLE_MINUTES = "gpu-check", 30
EXIT_CODES = {Outcome.PASSED: 0, Outcome.FAILED: 1, Outcome.STOPPED: 124}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("stage", help=f"such as gpu-headline, or {WHOLE_CHECK} for one after another")
    add("--minutes", type=float, help="the limit, in place of the usual one")
    add("--archives", type=Path, help="the folder for each stage's archive (default: --logs)")
    add("--logs", type=Path, default=Path("build/gpu-check"))
    add("--results", type=Path, default=Path("benchmarks/results"))
    add("--tables", type=Path, default=Path("fastformer/kernels/tables"))
    add("--tuning", type=shlex.split, default="--seconds 400", help="the arguments of `tune`")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 12), help="processes that run tests")
    add("--rehearse", action="store_true", help="tiny sizes, for the simulator")
    return parser


def _chosen(args: argparse.Namespace, known: list[Stage]) -> tuple[list[Stage], float]:
    """The stages to run, and the minutes that they have together."""
    if args.stage != WHOLE_CHECK:
        named = [stage for stage in known if stage.name == args.stage]
        named = [stage._replace(minutes=args.minutes or stage.minutes) for stage in named]
        return named, sum(stage.minutes for stage in named)
    whole = [stage for stage in known if stage.steps]
    if not args.rehearse:
        whole = [stage for stage in whole if stage.name != stages.SWEEP]
    return whole, args.minutes or WHOLE_MINUTES


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.minutes is not None and not 0 < args.minutes < math.inf:
        parser.error(f"--minutes must be above 0 and finite, got {args.minutes}")
    folders = Folders(args.results, args.tables, args.logs, args.archives or args.logs)
    settings = stages.Settings(folders, args.jobs, args.tuning, args.rehearse)
    known = stages.stages(settings)
    if args.rehearse:  # the limits are meant for a GPU machine, and a simulator is far slower
        known = [stage._replace(minutes=WHOLE_MINUTES) for stage in known]
    chosen, minutes = _chosen(args, known)
    if not chosen:
        names = ", ".join(stage.name for stage in known)
        parser.error(f"there is no stage {args.stage!r}. These exist: {WHOLE_CHECK}, {names}")
    # A scheduler's SIGTERM then acts as Ctrl-C does: the stage stops, and leaves its archive.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        outcomes = Check(stages.build(settings), folders).run(chosen, minutes)
    except OSError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130
    for name, outcome in outcomes.items():
        print(f"{name:20}{outcome.value}")
    return EXIT_CODES[worst([*outcomes.values()])]


if __name__ == "__main__":
    sys.exit(main())
