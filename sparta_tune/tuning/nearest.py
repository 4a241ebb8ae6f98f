"""What the cache has for a problem that it has no winner for: one to borrow, or the cause of the miss."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from sparta_tune.backends import Device
from sparta_tune.families import DENSE
from sparta_tune.ops import Problem, all_ops
from sparta_tune.store import Cache, Key, Winner, differences
from sparta_tune.store.winner import ANY, SPEED_FIELDS

_LEAD_AT_OTHER_ROWS = 1.15
"""How much faster than dense a winner must look, at rows that it was not tuned for, to be borrowed."""


def lenders(problem: Problem, key: Key, device: Device, winners: Iterable[Winner]) -> list[Winner]:
    """Of the winners for the problem's mask, those that should serve it well, best first.

    Those for the widest instructions that run here lead, and those of a CPU that cannot run come last.
    """
    by_reach: dict[tuple[int, int], list[Winner]] = defaultdict(list)
    for winner in winners:
        target, had = winner.key["target"], set(winner.key.get("features", "").split())
        is_kin = target == key["target"] or (device.instructions and "threads" in winner.key)
        if is_kin and winner.key != key and _essence(winner.key | {"target": key["target"]}) == _essence(key):
            runs = target in device.targets and not winner.obstacle(device)
            place = device.targets.index(target) if runs else len(device.targets)
            by_reach[place, -len(had & device.features)].append(winner)
    return [winner for reach in sorted(by_reach) for winner in _in_order(problem, key, by_reach[reach])]


def _in_order(problem: Problem, key: Key, near: list[Winner]) -> list[Winner]:
    near.sort(key=lambda w: (abs(math.log(w.key["rows"] / key["rows"])), _distance(key, w.key)))
    if not all_ops()[problem.op].probe_rows:  # its lead over dense does not depend on the rows
        return near
    least = {True: 0.0, False: _LEAD_AT_OTHER_ROWS}
    faster = [w for w in near if _lead(w, problem) > least[w.key["rows"] == key["rows"]]]
    faster.sort(key=lambda w: (w.key["rows"] != key["rows"], w.key["device"] == ANY, -_lead(w, problem)))
    return faster + [w for w in near if w.family == DENSE and w.key["rows"] == key["rows"]]


def loan(key: Key, winner: Winner) -> str:
    """What differs, for a report."""
    there = winner.key
    instructions = "+".join([there["target"], *there.get("features", "").split()])
    if there["device"] == ANY:
        return f"chosen by the cost model for {there['target']}"
    parts = [f"{winner.rows} row{'s' * (winner.rows != 1)}"] if there["rows"] != key["rows"] else []
    for name in ("threads", "multiprocessors"):
        if there.get(name) != key.get(name):
            parts.append(f"{there.get(name)} {name.removesuffix('s') if there.get(name) == 1 else name}")
    if there["device"] != key["device"]:
        parts.append(there["device"])
    if there["target"] != key["target"]:
        parts.append(instructions)
    elif there["device"] == key["device"] and there.get("features") != key.get("features"):
        parts.append("a device with other features")
    return f"tuned for {' and '.join(parts)}"


def why_missed(cache: Cache, key: Key, everything: Callable[[], list[Key]], borrowing: bool) -> str:
    """`everything` gives the keys of all the cache's winners. With `borrowing`, `lenders` found none."""
    if fault := cache.fault(cache.winner_path(key)):
        return f"the winner's file {fault}"
    if others := [winner.key for winner in cache.winners(like=key)]:
        nearest = min(others, key=lambda other: _distance(key, other))
        slow = borrowing and _essence(nearest) == _essence(key)
        why = ", and by its own timings it would not beat dense here" if slow else ""
        return f"the cache's nearest winner differs: {', '.join(differences(key, nearest))}{why}"
    for path in sorted(cache.winner_path(key).parent.glob("*.json")):
        if fault := cache.fault(path):
            return f"the file of a winner for this mask {fault}"
    if not cache.folder.is_dir():
        return "the cache's folder does not exist"
    if not everything():
        return "the cache is empty, or holds no winner that this release can read"
    masks = {other["mask"] for other in everything() if all(other[n] == key[n] for n in ("op", "shape"))}
    shape = "x".join(map(str, key["shape"]))
    if not masks:
        return f"the cache has no winner for this mask, or for any {key['op']} of shape {shape}"
    return (
        f"the cache has no winner for this mask, only for {len(masks)} other{'s' * (len(masks) > 1)} "
        f"of shape {shape}: these weights have their zeros elsewhere"
    )


def _essence(key: Key) -> dict[str, Any]:
    return {name: value for name, value in key.items() if name not in SPEED_FIELDS}


def _distance(key: Key, other: Key) -> tuple[int, ...]:
    """Orders keys by their most important difference from `key`."""
    essential = len(differences(_essence(key), _essence(other)))
    return essential, *(key.get(name) != other.get(name) for name in SPEED_FIELDS if name != "features")


def _lead(winner: Winner, problem: Problem) -> float:
    """Dense time over the winner's at the problem's rows, by its own measurements."""
    return 0.0 if winner.family == DENSE else winner.lead(problem.rows)
