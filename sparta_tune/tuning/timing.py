"""Timing calls against each other on a machine whose speed drifts."""

from collections.abc import Callable, Sequence
from statistics import median

from sparta_tune.backends import Device

_MOST_ROUNDS = 100


def race(
    device: Device,
    calls: Sequence[Callable[[], object]],
    budget_ms: float,
    least: int,
    prepare: Callable[[list[int]], float] = lambda running: 0,
) -> list[float]:
    """Milliseconds for each call, all of which have run before, from at least `least` rounds in turn.

    Calls are compared within a round, where the machine's speed is the same for all. One that has trailed
    by far in every round drops out, and the race ends early once a single call is left. `prepare` comes
    before each round, takes the positions of the calls in it, and returns the milliseconds that it spent.
    """
    times: list[list[float]] = [[] for _ in calls]
    closest = [float("inf")] * len(calls)
    running, spent = list(range(len(calls))), 0.0
    for rounds in range(1, _MOST_ROUNDS + 1):
        spent += prepare(running)
        lap = {index: max(1e-6, device.time(calls[index], 1)[0]) for index in running}
        spent += sum(lap.values())
        for index, ms in lap.items():
            times[index].append(ms)
            closest[index] = min(closest[index], ms / min(lap.values()))
        # One slow call may be an interruption, and a short call's first rounds are on cold caches.
        if rounds > 1 and spent > budget_ms / 5:
            running = [index for index in running if closest[index] < 1 + 0.7 / rounds]
        if len(running) == 1 < len(calls) or (rounds >= least and spent >= budget_ms):
            break
    leader = min((times[index] for index in running), key=median)
    return [median(leader) * median(a / b for a, b in zip(own, leader, strict=False)) for own in times]
