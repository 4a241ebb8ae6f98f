"""The end of a search: its finalists against dense, and the winner's profile."""

from dataclasses import replace
from typing import NamedTuple

from sparta_tune.families import DENSE
from sparta_tune.ops import Problem, all_ops
from sparta_tune.store import Winner
from sparta_tune.tuning.candidate import Built
from sparta_tune.tuning.session import Session

_NOISE = 1.04
_CALL_OVERHEAD_MS = 0.008
"""The Python that a module spends on a sparse call beyond the timed plan, and not on a dense one."""
_CLOSE_CALL = 2.0
"""Dense's own time can flip by this much, with where its operands happen to lie in memory."""
_SECOND_LOOK = 0.4
"""Its effort, where a playoff's is 1."""
_DENSE = Built(DENSE, {})


class Look(NamedTuple):
    tuned_ms: float
    dense_ms: float

    def pays(self, problem: Problem) -> bool:
        overhead = 0 if all_ops()[problem.op].is_region else _CALL_OVERHEAD_MS
        return self.tuned_ms * _NOISE + overhead < self.dense_ms

    @property
    def lead(self) -> float:
        return self.dense_ms / self.tuned_ms


def playoff(session: Session, finalists: list[Built], effort: float) -> tuple[int, Look]:
    """Which finalist is fastest, and its time beside dense's. A close call takes two looks that agree."""
    *times, dense_ms = session.time("playoff", [*finalists, _DENSE], effort)
    best = times.index(min(times))
    looks = [Look(times[best], dense_ms)]
    if 1 / _CLOSE_CALL < looks[0].lead < _CLOSE_CALL and effort > _SECOND_LOOK:
        while len(looks) == 1 or (
            len(looks) == 2 and len({look.pays(session.problem) for look in looks}) > 1
        ):
            looks.append(Look(*session.time("rematch", [finalists[best], _DENSE], _SECOND_LOOK)))
    return best, sorted(looks, key=lambda look: look.lead)[(len(looks) - 1) // 2]


def why_dense(family: str, look: Look) -> str:
    verdict = f"{1 / look.lead:.1f}x slower than dense" if look.lead < 0.9 else "not clearly faster"
    return f"the best sparse kernel ({family}, {look.tuned_ms:.3g} ms) is {verdict}"


def profiled(session: Session, winner: Winner, built: Built) -> Winner:
    """`winner`, checked and timed at other row counts too."""
    probes = [*session.time("profile", built, _DENSE), [winner.rows, winner.tuned_ms, winner.dense_ms]]
    points = {int(rows): (own, dense) for rows, own, dense in probes}
    profile = [[rows, own + _CALL_OVERHEAD_MS, dense] for rows, (own, dense) in sorted(points.items())]
    return replace(session.with_kernel(winner), profile=profile)
