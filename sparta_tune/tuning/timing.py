"""Timing calls against each other on a machine whose speed drifts."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import median

_MOST_ROUNDS = 100


def race(
    laps: Sequence[Callable[[], float]],
    budget: float,
    least: int,
    *,
    warms_up: bool = False,
    deadline: float = math.inf,
    prepare: Callable[[list[int]], float] = lambda running: 0,
) -> list[float]:
    """The time of each of `laps`, which time themselves in the unit of `budget`, from `least` rounds or more.

    They are compared within a round, where the machine's speed is the same for all. One that has trailed by
    far in every round drops out, and the race ends early once a single one is left, or at the
    `time.monotonic` deadline. If it `warms_up`, the first round counts only where there is no other.
    `prepare` comes before each round, takes the positions of those in it, and returns the time that it spent.
    """
    if warms_up and (first := [lap() for lap in laps]) and time.monotonic() > deadline:
        return first
    times: list[list[float]] = [[] for _ in laps]
    closest = [math.inf] * len(laps)
    running, spent = list(range(len(laps))), 0.0
    for rounds in range(1, _MOST_ROUNDS + 1):
        spent += prepare(running)
        found = {index: max(1e-9, laps[index]()) for index in running}
        spent += sum(found.values())
        for index, taken in found.items():
            times[index].append(taken)
            closest[index] = min(closest[index], taken / min(found.values()))
        # One slow call may be an interruption, and a short call's first rounds are on cold caches.
        if rounds > 1 and spent > budget / 5:
            running = [index for index in running if closest[index] < 1 + 0.7 / rounds]
        if (
            len(running) == 1 < len(laps)
            or (rounds >= least and spent >= budget)
            or time.monotonic() > deadline
        ):
            break
    leader = min((times[index] for index in running), key=median)
    return [median(leader) * median(a / b for a, b in zip(own, leader, strict=False)) for own in times]
