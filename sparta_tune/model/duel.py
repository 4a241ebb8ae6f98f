"""Timing two ways of running a model against each other."""

import math
import time
from collections.abc import Callable
from statistics import median

_CLEAR = 1.25
"""A lead of this much in every round needs no second look."""
_LEAST_ROUNDS, _MOST_ROUNDS = 6, 200


def duel(
    first: Callable[[], float], second: Callable[[], float], seconds: float, limit: float = math.inf
) -> tuple[float, float]:
    """The seconds that each reports, from rounds in turn for about `seconds`, and never much past `limit`.

    The two are compared within a round, where the machine's speed is the same for both. The first round warms
    up, and a close call gets more rounds.
    """
    start = time.monotonic()
    rounds: list[tuple[float, float]] = []
    while True:
        if len(rounds) % 2:
            theirs = second()
            rounds.append((first(), theirs))
        else:
            rounds.append((first(), second()))
        ratios, spent = [a / max(b, 1e-9) for a, b in rounds[1:] or rounds], time.monotonic() - start
        is_clear = min(ratios) > _CLEAR or max(ratios) < 1 / _CLEAR
        enough = len(rounds) >= (2 if is_clear else _LEAST_ROUNDS) and spent > seconds
        if enough or spent > limit or len(rounds) >= _MOST_ROUNDS:
            typical = median(b for _, b in rounds[1:] or rounds)
            return typical * median(ratios), typical
