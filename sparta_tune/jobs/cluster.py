"""Spreading a job's problems over a Dask cluster.

A problem travels with its mask, and comes back as a winner, its binary and its trials, so no disk is shared.
The scheduler keeps each request, and hands a lost worker's to another. Its clock is the one that
deadlines are read from, as the machines' own need not agree.
"""

import concurrent.futures
import contextlib
import logging
import math
import os
import pickle
import pkgutil
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

import sparta_tune
from sparta_tune.backends import Unavailable, open_device
from sparta_tune.families import families
from sparta_tune.jobs.results import Item, Result, one_line, result_of
from sparta_tune.jobs.threads import use_threads
from sparta_tune.store import Cache, Winner, winner_key
from sparta_tune.tuning import Outcome, Settings, Tuner
from sparta_tune.tuning.tuner import OUT_OF_TIME, is_final

_CONNECT_SECONDS = 5
_LEAST_IN_FLIGHT = 8
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class _Request:
    item: Item
    settings: Settings
    threads: int
    deadline: float
    """By `_scheduler_time`: a request may wait long in the queue."""
    known: list[Winner]
    """The submitter's winners for this problem. Only the worker knows whether one is for its hardware."""


@dataclass(frozen=True)
class _Reply:
    outcome: Outcome
    trials: int = 0
    log: str = ""
    notes: tuple[str, ...] = ()


def solve_remotely(address: str, tuner: Tuner, items: Iterable[Item | Result]) -> Iterator[Result]:
    """Puts the cluster's winners into `tuner`'s cache, and their trials into its log."""
    logger = logging.getLogger("distributed.client")
    client, level = _connect(address), logger.level
    logger.setLevel(logging.CRITICAL)  # it logs a traceback for each try at a scheduler that is gone
    try:
        yield from _spread(client, address, tuner, items)
    except concurrent.futures.CancelledError:
        raise ConnectionError(f"lost the scheduler at {address}; run the job again to resume it") from None
    finally:
        client.close()
        logger.setLevel(level)


def _spread(client: Any, address: str, tuner: Tuner, items: Iterable[Item | Result]) -> Iterator[Result]:
    flying: dict[concurrent.futures.Future[_Reply], Item] = {}
    executor = client.get_executor(pure=False)
    if not _workers(client):
        print(f"waiting for a worker to join {address}", file=sys.stderr)
    _require_this_release(client)
    deadline = math.inf if tuner.deadline is None else _scheduler_time(client) + tuner.seconds_left
    for item in items:
        if isinstance(item, Result):
            yield item
            continue
        if tuner.seconds_left <= 0 and not _known(tuner, item):
            yield result_of(item, Outcome(reason=OUT_OF_TIME), 0)
            continue
        workers = _workers(client)
        slots = max(1, _devices(workers, item.device.type))
        # A short queue keeps the workers busy, and only a few masks in memory.
        yield from _collect(client, tuner, flying, leave=max(_LEAST_IN_FLIGHT, 2 * len(workers)) - 1)
        request = _Request(
            replace(item, share=min(1.0, item.share * slots)),
            tuner.settings,
            torch.get_num_threads(),
            deadline,
            _known(tuner, item),
        )
        with warnings.catch_warnings():
            # Dask suggests scattering a large mask, but scattered data is lost with its worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            flying[executor.submit(serve_request, pickle.dumps(request), sparta_tune.__version__)] = item
    yield from _collect(client, tuner, flying, leave=0)


def serve_request(pickled: bytes, release: str) -> _Reply:
    """Runs on a Dask worker. Its own cache holds its binaries and the searches that it reuses.

    Every release keeps this signature, so that it can refuse another's request unread.
    """
    if release != sparta_tune.__version__:
        raise ValueError(f"a worker has sparta_tune {sparta_tune.__version__}, and the job has {release}")
    request: _Request = pickle.loads(pickled)
    seconds = math.inf if math.isinf(request.deadline) else request.deadline - _scheduler_time()
    deadline = time.monotonic() + seconds
    item = request.item
    with use_threads(request.threads):
        try:
            device = open_device(item.device)
            family_of = families(item.problem.op, item.device.type).get
            for winner in request.known:
                family = family_of(winner.family)
                same = winner.key == winner_key(item.problem, device) and not winner.obstacle(device)
                usable = same and family and winner.is_current(family, item.problem, device)
                if usable and (seconds <= 0 or is_final(winner, item.problem, device, item.cold)):
                    return _Reply(Outcome(winner, cached=True))
            # A cache's own lock would not keep apart the workers of one machine that each have a cache.
            machine = Cache(Path(tempfile.gettempdir(), f"sparta_tune-{os.getuid()}"))
            with machine.measuring(device, None if math.isinf(seconds) else seconds):
                return _search(request, max(0.0, deadline - time.monotonic()))
        except Unavailable as error:
            return _Reply(Outcome(reason=f"on the worker {socket.gethostname()}: {error}", unavailable=True))
        except TimeoutError:
            return _Reply(Outcome(reason=OUT_OF_TIME))


def _search(request: _Request, seconds: float) -> _Reply:
    item = request.item
    with Tuner(Cache(), replace(request.settings, time_budget=seconds)) as tuner:
        outcome = tuner.solve(item.problem, item.device, item.name, share=item.share, cold=item.cold)
    log = tuner.log.path.read_text("utf-8") if tuner.log.path.exists() else ""
    return _Reply(outcome, tuner.trials, log, tuple(tuner.notes))


def _scheduler_time(client: Any = None) -> float:
    """Seconds on the scheduler's steady clock. On a worker, `client` is not needed."""
    import distributed

    return float((client or distributed.get_client()).run_on_scheduler(time.monotonic))


def _require_this_release(client: Any) -> None:
    """Another release's kernels may read their arguments in another way."""
    # A function of the standard library, since a worker may have any sparta_tune, or none.
    answers = client.run(pkgutil.resolve_name, "sparta_tune:__version__", on_error="return")
    for worker, answer in sorted(answers.items()):
        if answer != sparta_tune.__version__ and not isinstance(answer, OSError):  # as from a lost worker
            found = f"sparta_tune {answer}" if isinstance(answer, str) else f"no sparta_tune ({answer})"
            raise ValueError(
                f"the worker {worker} has {found}, and this machine has {sparta_tune.__version__}: "
                "install the same release on both, restart the worker, and run the job again"
            )


def _devices(workers: Collection[str], kind: str) -> int:
    """How many searches can run at once: one for each GPU's worker, or for each machine's CPU."""
    return len(workers if kind == "cuda" else {urlsplit(worker).hostname for worker in workers})


def _connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise OSError("--scheduler needs Dask: pip install 'sparta_tune[cluster]'") from None
    try:
        return distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise ConnectionError(f"cannot reach a Dask scheduler at {address}: {one_line(error)}") from None


def _workers(client: Any) -> list[str]:
    with contextlib.suppress(OSError):
        if client.status == "running":
            return list(client.nthreads())
    raise concurrent.futures.CancelledError  # as the requests that are out do


def _known(tuner: Tuner, item: Item) -> list[Winner]:
    return [
        winner
        for winner in ([] if tuner.settings.force else tuner.cache.winners_of(item.problem))
        if (winner.complete or tuner.deadline is not None)
        and (winner.binary is None or tuner.cache.binary(winner.binary))
    ]


def _collect(
    client: Any, tuner: Tuner, flying: dict[concurrent.futures.Future[_Reply], Item], leave: int
) -> Iterator[Result]:
    """Stores every reply that has come, and waits until at most `leave` requests are out."""
    while True:
        patience = max(0.0, tuner.seconds_left + _GRACE_SECONDS) if len(flying) > leave else 0
        timeout = None if math.isinf(patience) else patience
        done, _ = concurrent.futures.wait(flying, timeout, concurrent.futures.FIRST_COMPLETED)
        if not done and len(flying) > leave:  # out of time, as when no worker ever joined
            yield from (result_of(item, Outcome(reason=OUT_OF_TIME), 0) for item in flying.values())
            flying.clear()
        for future in sorted(done, key=lambda f: f.cancelled() or bool(f.exception())):  # answers go first
            try:
                reply = future.result()
            except concurrent.futures.CancelledError:
                raise
            except Exception as error:
                _require_this_release(client)  # the worker may have joined since the job began
                reply = _Reply(Outcome(reason=f"the cluster gave no answer: {one_line(error)}"))
            _store(tuner, reply)
            yield result_of(flying.pop(future), reply.outcome, reply.trials)
        if len(flying) <= leave:
            return


def _store(tuner: Tuner, reply: _Reply) -> None:
    winner, binary = reply.outcome.winner, reply.outcome.binary
    earlier = winner and tuner.cache.winner(winner.key)
    worse = winner and earlier and earlier.is_sound and winner.disturbed and not tuner.settings.force
    if winner and reply.outcome.kept and not worse:
        if winner.binary and binary:
            tuner.cache.put_binary(winner.binary, binary)
        tuner.cache.put_winner(winner)
    if reply.log:
        tuner.log.append(reply.log)
    tuner.notes += [note for note in reply.notes if note not in tuner.notes]
