"""Time every candidate on generated masks, for the cost model: `python -m benchmarks.record OP COUNT`.

A problem's candidates are checked against float64 and then raced in turn, for far longer than in a search.
With `--low-precision`, the problems are those that the int8 and bfloat16 families serve, in their own file.
"""

import argparse
import gzip
import json
import math
import random
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.generated import GENERATORS, lowered
from sparta_tune.backends import open_device
from sparta_tune.families import DENSE, families
from sparta_tune.store import Cache, Trial
from sparta_tune.store.log import FORMAT
from sparta_tune.tuning import strategies
from sparta_tune.tuning.candidate import candidates
from sparta_tune.tuning.session import Session
from sparta_tune.tuning.worker import borrow

_EFFORT = 4
_YARDSTICKS = 2
"""Candidates of each full-precision family that run beside the low-precision ones, which must beat them."""


def exhaust(session: Session, name: str, low_precision: bool) -> list[Trial]:
    """Nothing where the machine was busy."""
    trials = [trial for trial in candidates(session.problem, session.device, name) if trial.family != DENSE]
    if low_precision:
        trials = [
            trial
            for family in families(session.problem.op, session.device.torch_device.type).values()
            for rank, trial in enumerate(strategies.grid([t for t in trials if t.family == family.name]))
            if family.precision or rank < _YARDSTICKS
        ]
    built = [session.build(trial.family, trial.config) for trial in trials]
    times = session.time("playoff", built, _EFFORT) if len(trials) > 1 else []
    if session.disturbed or not times:
        return []
    return [replace(trial, ms=float(f"{ms:.4g}")) for trial, ms in zip(trials, times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("op", choices=list(GENERATORS))
    parser.add_argument("count", type=int, help="how many problems")
    parser.add_argument("--low-precision", action="store_true")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no problem after so long")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, default=Path("tuning_logs"))
    arguments = parser.parse_args()
    device, lines = open_device(arguments.device), []
    end = time.monotonic() + arguments.seconds
    with tempfile.TemporaryDirectory() as folder, borrow() as worker:
        for index in range(arguments.count):
            name = f"{arguments.op} {device.target} {index}"
            name += " low" * arguments.low_precision
            problem = GENERATORS[arguments.op](chance := random.Random(name))
            problem = lowered(chance, problem) if arguments.low_precision else problem
            trials = exhaust(Session(worker, Cache(folder), problem, device), name, arguments.low_precision)
            lines += [json.dumps({"format": FORMAT, "kind": "trial", **asdict(t)}) + "\n" for t in trials]
            print(f"{name}: {problem.mask}, {problem.rows} rows, {len(trials)} candidates", flush=True)
            if time.monotonic() > end:
                break
    if not lines:
        raise SystemExit("nothing was recorded: the machine is busy, or no problem has two candidates")
    path = arguments.folder / f"{arguments.op}-{device.target}{'-low' * arguments.low_precision}.jsonl.gz"
    path.write_bytes(gzip.compress("".join(lines).encode(), mtime=0))
    print(f"wrote {len(lines)} trials to {path}")


if __name__ == "__main__":
    main()
