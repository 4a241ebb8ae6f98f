"""The kernels that each region of an export runs, by instruction set and by rows."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from sparta_tune.backends import Unavailable, open_device
from sparta_tune.families import DENSE, families
from sparta_tune.graph.capture import captures
from sparta_tune.graph.region import Region
from sparta_tune.graph.search import Call
from sparta_tune.model.binding import winners
from sparta_tune.model.binding.survey import Task
from sparta_tune.model.fleet import Fleet, Need
from sparta_tune.ops import Problem, all_ops
from sparta_tune.runtime.dispatch import Binding, Kernel
from sparta_tune.store import Cache, Winner
from sparta_tune.store.winner import fittest
from sparta_tune.tuning import Outcome, Settings, Tuner

_CPU = torch.device("cpu")
_ATTENTION = "dense_attention"
_BUCKETS = [1 << power for power in range(16)]


@dataclass(frozen=True, eq=False)
class Choice:
    problem: Problem
    winner: Winner
    binary: bytes

    @property
    def instructions(self) -> str:
        """What it needs, as a target."""
        device = self.winner.view(open_device(_CPU))
        return "+".join([device.instructions.partition("+")[0], *self.winner.features])

    def kernel(self) -> Kernel:
        """To record its launches, and never to run."""
        family, device = (
            families(self.problem.op, "cpu")[self.winner.family],
            self.winner.view(open_device(_CPU)),
        )
        make_plan = functools.partial(family.plan, self.problem, self.winner.config, device, None)
        return Kernel(family.name, make_plan, self.problem.dtype, False)


Ladder = list[tuple[Choice, int]]
"""One instruction set's choices, each with the most rows that it serves. The last serves any number."""


def choose(
    model: nn.Module, calls: Sequence[Call], fleet: Fleet, cache: Cache, progress: bool | None
) -> dict[Region, list[Ladder]]:
    """The widest set comes first. A region that has no kernel, or is faster without, is left out.

    A region takes the winners that the model has for it on these instructions, and is tuned for the rest.
    """
    bound = [b for capture in captures(model) for r in capture.regions.values() for b in r.slot.bindings]
    own: dict[Call, dict[Problem, Outcome]] = {}
    tasks, here = dict[Task, Call](), open_device(_CPU)
    for call in calls:
        region, alike = call.fused.region, _alike(call, bound)
        usable = [b for b in alike if b.winner.key["target"] == here.target and not b.winner.obstacle(here)]
        own[call] = {b.problem: Outcome(b.winner, b.binary) for b in usable}
        for problem in [b.problem for b in alike] or _problems(call):
            if problem not in own[call]:
                tasks[Task(region.name, region.slot, problem, _CPU, 1)] = call
    with Tuner(cache, Settings()) as tuner:
        for task, outcome in winners.solve(tuner, list(tasks), 0, progress).items():
            if tuner.deadline == winners.AT_ONCE:
                raise KeyboardInterrupt
            if not outcome.winner:
                raise Unavailable(f"{task.name} has no kernel to export: {outcome.reason}")
            own[tasks[task]][task.problem] = outcome
        kept = {call.fused.region: _worthwhile(tuner, call, own[call]) for call in calls}
    needs = {one.problem: Need(region.name, one.winner) for region, ones in kept.items() for one in ones}
    others = fleet.winners(needs, progress, kernels_only=True).values()
    return {
        region: [
            _ladder(choices)
            for choices in (
                ones,
                *(_choices({c.problem: found.get(c.problem) for c in ones}) for found in others),
            )
            if choices
        ]
        for region, ones in kept.items()
        if ones
    }


def _alike(call: Call, bindings: Iterable[Binding]) -> list[Binding]:
    """Attention's kernels serve any lengths and masks."""
    free = all_ops()[_ATTENTION].elastic if call.problem.op == _ATTENTION else ()

    def essence(problem: Problem) -> Problem:
        return replace(problem, rows=1, params=tuple(pair for pair in problem.params if pair[0] not in free))

    wanted = essence(call.problem)
    return [b for b in bindings if b.problem.op == wanted.op and essence(b.problem) == wanted]


def _problems(call: Call) -> list[Problem]:
    """A chain is also tuned at the fewer rows that its layers were."""
    layers = call.fused.region.layers if call.problem.op == "chain" else ()
    counts = {min(b.problem.rows, call.problem.rows) for layer in layers for b in layer.slot.bindings}
    found = [replace(call.problem, rows=rows) for rows in [*sorted(counts), call.problem.rows]]
    return list({problem.bucket: problem for problem in found}.values())


def _choices(outcomes: dict[Problem, Outcome | None]) -> list[Choice]:
    return [Choice(p, o.winner, o.binary) for p, o in outcomes.items() if o and o.winner and o.binary]


def _worthwhile(tuner: Tuner, call: Call, outcomes: dict[Problem, Outcome]) -> list[Choice]:
    """Attention keeps a kernel where torch's own was as fast, since ONNX Runtime's operators are not."""
    problem = min(outcomes, key=lambda one: abs(math.log(one.rows / call.problem.rows)))
    nearest, found = outcomes[problem].winner, _choices(dict(outcomes))
    assert nearest
    if call.problem.op == _ATTENTION:
        return found or _choices({problem: tuner.estimated(nearest, problem, _CPU)})
    return [] if nearest.family == DENSE else found


def _ladder(choices: Sequence[Choice]) -> Ladder:
    def fastest(rows: int) -> Choice:
        near = [one for one in choices if one.problem.bucket == rows] or choices
        best = fittest([one.winner for one in near], rows)
        return next(one for one in near if one.winner is best)

    runs = itertools.groupby(_BUCKETS, lambda rows: (fastest(rows).binary, fastest(rows).winner.config))
    return [(fastest(most), most) for most in (max(rows) for _, rows in runs)]
