"""Timing several ways to do one thing, as a user would feel them."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def medians(
    calls: Mapping[str, Callable[[], object]],
    *,
    seconds: float = 1.5,
    least: int = 7,
    pause: float = 0,
    synchronize: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Median milliseconds of each whole call.

    They run in turn, so that a noisy machine treats them alike, and in a new order each round, so that none
    always finds the caches as one other left them. A `pause` of so many seconds goes before each call.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in [*calls.values()] * 2:
        call()
    synchronize()
    end, rounds, chance = time.monotonic() + seconds, 0, random.Random(0)
    while rounds < least or time.monotonic() < end:
        rounds += 1
        for name, call in chance.sample(list(calls.items()), len(calls)):
            if pause:
                time.sleep(pause)
            start = time.perf_counter()
            call()
            synchronize()
            times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(own) for name, own in times.items()}


def machine() -> str:
    name = torch.cpu.get_capabilities()["cpu_name"]
    level = torch.backends.cpu.get_cpu_capability()
    return f"{name}, {level}, {torch.get_num_threads()} threads, torch {torch.__version__}"
