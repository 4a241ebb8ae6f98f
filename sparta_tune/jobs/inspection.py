"""Looking at winners and at this machine: what `show`, `doctor` and `cache import` have to say."""

import importlib.metadata
import importlib.util
import os
import platform
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator

import torch

import sparta_tune
from sparta_tune.backends import KINDS, Device, Unavailable, open_device
from sparta_tune.backends.cpu import Cpu
from sparta_tune.families import families
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.store import Cache, Winner, differences, digest, hardware_key, hardware_of
from sparta_tune.tuning.candidate import candidates
from sparta_tune.tuning.session import Session
from sparta_tune.tuning.worker import CandidateError, borrow


def find_winner(cache: Cache, prefix: str) -> Winner:
    found = [winner for winner in cache.winners() if digest(winner.key).startswith(prefix)]
    if len(found) != 1:
        raise ValueError(
            f"{len(found)} winners in {cache.folder} have an id that starts with {prefix!r}, expected one: "
            "`sparta-tune cache list` prints the ids"
        )
    return found[0]


def source_of(winner: Winner) -> str:
    """The winner's CUDA source or scheduled TensorIR, as this release renders it, under a comment."""
    key, kind = winner.key, _kind(winner)
    comment = "#" if kind == "cpu" else "//"
    heading = f"{comment} {key['op']} {key['shape']}, {winner.rows} rows: {winner.family} {winner.config}\n"
    if winner.source is None:
        return f"{heading}{comment} This winner is plain torch, and has no kernel source.\n"
    family = families(key["op"], kind).get(winner.family)
    if family is None:
        raise ValueError(f"the winner's family, {winner.family}, no longer exists")
    # The mask is run-time data, so any of the same shape gives the same source.
    mask, params = Mask.from_coo([], [], key["shape"]), tuple(key["params"].items())
    problem = Problem(key["op"], mask, getattr(torch, key["dtype"]), winner.rows, params, key["tf32"])
    try:
        device = open_device(kind)
        device.compiler()
        source = family.source(problem, winner.config, device)
    except (Unavailable, KeyError) as error:
        raise ValueError(f"the winner's source cannot be rendered here: {error}") from None
    if source is None or source.digest != winner.source:
        heading += (
            f"{comment} The winner was checked with other source: another release, or another target.\n"
        )
    return heading + (device.show(source) if source else "")


def foreign(winners: Iterable[Winner]) -> Counter[str]:
    """How many winners are not this machine's own, by what that means and what differs."""
    found: Counter[str] = Counter()
    for winner in winners:
        try:
            device = open_device(_kind(winner))
            differing = differences(hardware_key(device), hardware_of(winner.key))
            obstacle = winner.obstacle(device)
            runs = not obstacle and winner.key["target"] in device.targets
            differing += [obstacle] if obstacle and winner.key["target"] == device.target else []
        except Unavailable as error:
            runs, differing = False, [f"they are for {winner.key['device']}, and {error}"]
        verdict = "can only be borrowed, which strict=True refuses," if runs else "will not run"
        if differing:
            found[f"{verdict} on this machine as it is set up: {', '.join(differing)}"] += 1
    return found


def findings(cache: Cache) -> Iterator[tuple[str, bool, str]]:
    """A subject, whether it works, and the details."""
    versions = f"sparta_tune {sparta_tune.__version__}, torch {torch.__version__}"
    yield "versions", True, f"{versions}, Python {platform.python_version()}"
    for kind in KINDS:
        try:
            device = open_device(kind)
        except Unavailable as error:
            yield kind, False, str(error)
            continue
        about = ", ".join(f"{name} {value}" for name, value in hardware_key(device).items())
        if isinstance(device, Cpu):
            about += f", features {' '.join(sorted(device.features)) or 'none'}"
        try:
            yield kind, True, f"{about}; {device.compiler()} {_try_a_kernel(device)}"
        except Unavailable as error:
            yield kind, False, f"{about}; cached and imported winners run, but tuning cannot: {error}"
        except CandidateError as error:
            yield kind, False, f"{about}; a small kernel did not work ({error.status}): {error}"
        if isinstance(device, Cpu):
            reached = "kernels run on torch's OpenMP threads"
            serial = "kernels cannot reach torch's OpenMP runtime, so each runs on the calling thread alone"
            yield "openmp", device.openmp, reached if device.openmp else serial
    for subject, package, without in [
        ("cost model", "xgboost", "candidates are tried in the analytic order"),
        ("cluster", "distributed", "--scheduler needs the cluster extra"),
    ]:
        found = importlib.util.find_spec(package) is not None
        yield subject, found, f"{package} is installed" if found else f"{package} is not installed: {without}"
    nearest = next(folder for folder in (cache.folder, *cache.folder.parents) if os.path.exists(folder))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    state = f"{sum(1 for _ in cache.winners())} winners" + ("" if writable else ", cannot be written")
    yield "cache", writable, f"{cache.folder}: {state}"


def _try_a_kernel(device: Device) -> str:
    problem = Problem("spmm", Mask.sliding_window(64, 3), torch.float32, 1)
    with tempfile.TemporaryDirectory() as folder, borrow() as worker:
        session = Session(worker, Cache(folder), problem, device)
        for trial in sorted(candidates(problem, device), key=lambda trial: trial.estimate_ms):
            if session.source(trial.family, trial.config):
                session.ask("trial", session.build(trial.family, trial.config), None)
                return f"compiled a small kernel ({trial.family}), and its result is right"
    raise Unavailable("no kernel family serves a small matrix")


def _kind(winner: Winner) -> str:
    return "cpu" if "threads" in winner.key else "cuda"
