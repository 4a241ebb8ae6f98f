"""A command line for benchmarks that are a list of named workloads."""

import argparse
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import sparta_tune
from benchmarks.timing import machine, medians


@dataclass(frozen=True)
class Bench:
    tune: Callable[..., sparta_tune.Report]
    medians: Callable[..., dict[str, float]]


def run(description: str | None, workloads: Sequence[Callable[[Bench], None]], seconds: float) -> None:
    known = {workload.__name__: workload for workload in workloads}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(known)} (default: all)")
    parser.add_argument("--cache-dir", help="by default, the user's cache")
    parser.add_argument("--time-budget", type=float, help="seconds for each call of tune")
    parser.add_argument("--max-trials", type=int, help="candidates for each problem")
    parser.add_argument("--fuse", action="store_true")
    parser.add_argument("--seconds", type=float, default=seconds, help="how long to time each comparison")
    parser.add_argument("--rounds", type=int, default=7, help="the fewest timings in each comparison")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(known):
        parser.error(f"unknown workloads {sorted(unknown)}, expected any of {list(known)}")
    options = {name: getattr(arguments, name) for name in ("cache_dir", "time_budget", "max_trials", "fuse")}
    bench = Bench(
        functools.partial(sparta_tune.tune, **options),
        functools.partial(medians, seconds=arguments.seconds, least=arguments.rounds),
    )
    print(machine())
    for name in arguments.workloads or known:
        torch.manual_seed(0)
        known[name](bench)


def checked_error(found: Sequence[Tensor], expected: Sequence[Tensor], most: float) -> float:
    """The largest error by relative norm. A wrong result ends the benchmark."""
    pairs = zip(found, expected, strict=True)
    error = float(torch.stack([(a.double() - b).norm() / b.double().norm() for a, b in pairs]).max())
    if not error <= most:
        raise SystemExit(f"the tuned result is off by {error:.1e}, and at most {most:.0e} is rounding")
    return error


def show(title: str, times: dict[str, float], error: float) -> None:
    dense, tuned = times["dense"], times["tuned"]
    print(f"{title}: dense {dense:.2f} ms, tuned {tuned:.2f} ms, {dense / tuned:.2f}x, error {error:.0e}")
