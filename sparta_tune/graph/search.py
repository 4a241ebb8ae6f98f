"""Finding a model's regions on its sample, and racing each one's winner against its unfused form."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from sparta_tune.backends import open_device
from sparta_tune.backends.cpu import replay
from sparta_tune.families import DENSE
from sparta_tune.graph import rewrite
from sparta_tune.graph.capture import Capture, Tuning
from sparta_tune.graph.rewrite import Fused
from sparta_tune.graph.trace import Scope
from sparta_tune.ops import Problem, all_ops
from sparta_tune.store import Winner
from sparta_tune.tuning.timing import race

UNFUSED = "unfused"
"""Among the rivals that a winner has met, once its times for dense are those of its region's own nodes."""
_PAYS = 1.02
_RACE_MS, _PROBE_MS = 150, 10


@dataclass(frozen=True, eq=False)
class Call:
    """A region's first call in one bucket of rows. Of like calls, only one keeps its inputs."""

    fused: Fused
    problem: Problem
    device: torch.device
    inputs: Sequence[Any]
    others: Sequence[Any]

    @property
    def kind(self) -> Hashable:
        layers = [
            (round(layer.weight.mask.sparsity, 1), layer.slot.active) for layer in self.fused.region.layers
        ]
        return replace(self.problem, mask=None, rows=self.problem.bucket), *layers  # type: ignore[arg-type]


@contextlib.contextmanager
def recording() -> Iterator[list[Call]]:
    calls: list[Call] = []
    seen: set[Hashable] = set()

    def observer(fused: Fused, arguments: Sequence[Any]) -> None:
        slot, first = fused.region.slot, arguments[0]
        if found := fused.region.sizes(*arguments[: fused.inputs]):
            problem = Problem(slot.op, slot.mask, first.dtype, found[1], found[0], precision=slot.precision)
            call = Call(fused, problem, first.device, arguments[: fused.inputs], arguments[fused.inputs :])
            if (place := (slot, problem.params, problem.bucket)) not in seen:
                calls.append(replace(call, inputs=()) if call.kind in seen else call)
                seen.update([place, call.kind])

    rewrite.observers.append(observer)
    try:
        yield calls
    finally:
        rewrite.observers.remove(observer)


class Roots:
    """Attaches a capture to each outermost module that a run calls, or to its parts if its trace fails."""

    def __init__(
        self,
        model: nn.Module,
        tuned: Collection[nn.Module],
        earlier: Sequence[Capture],
        is_for_inference: bool,
        scope: Scope,
    ) -> None:
        self.tuning: Tuning | None = None
        self._is_for_inference, self._scope = is_for_inference, scope
        self.captures: list[Capture] = []
        self.failures: dict[str, str] = {}
        """By module name."""
        self._earlier = {capture.module: capture for capture in earlier}
        self._names = {
            module: name
            for name, module in model.named_modules()
            if any(part in tuned for part in module.modules() if part is not module)
        }

    def called_by(self, run: Callable[[], object]) -> list[nn.Module]:
        found: dict[nn.Module, None] = {}
        inside: list[nn.Module] = []

        def before(module: nn.Module, args: Any) -> None:
            found.update({} if inside else {module: None})
            inside.append(module)

        def after(*_: Any) -> None:
            inside.pop()

        with contextlib.ExitStack() as stack:
            for module in self._names:
                stack.enter_context(module.register_forward_pre_hook(before, prepend=True))
                stack.enter_context(module.register_forward_hook(after, always_call=True))
            run()
        return list(found)

    def attach(self, module: nn.Module, is_outermost: bool = True) -> None:
        """What an inner module returns is read by code that no graph shows, so its padding is computed."""
        if module not in self._names or any(capture.module is module for capture in self.captures):
            return
        if type(module).forward is nn.Module.forward:  # a container
            for child in module.children():
                self.attach(child, is_outermost)
            return
        scope = self._scope if is_outermost else self._scope._replace(skip_padding=False)
        capture = Capture(module, self._names[module], self._is_for_inference, scope)
        if module in self._earlier:
            capture.regions = dict(self._earlier[module].regions)
            for region in capture.regions.values():
                region.forget()  # its layers may be smoothed otherwise now
        capture.tuning = self.tuning
        capture.attach()
        self.captures.append(capture)

    def descend(self, capture: Capture, why: str) -> None:
        self.failures.setdefault(capture.name, why)
        for child in capture.module.children():
            self.attach(child, is_outermost=False)


def profile(call: Call, inputs: Sequence[Any], winner: Winner) -> list[list[float]]:
    """`[rows, fused ms, unfused ms]` at the call's rows and at the primitive's probes. `winner` is bound."""
    fused, region, points = call.fused, call.fused.region, []
    kernel = next(binding.kernel for binding in region.slot.bindings if binding.winner is winner)
    for rows in sorted({*all_ops()[call.problem.op].probe_rows, call.problem.rows}):
        resized = region.resized(rows, *inputs) or (inputs if rows == call.problem.rows else None)
        if resized and region.sizes(*resized):
            given = *resized, *call.others
            own: Any = functools.partial(fused.run, kernel, given)
            is_planned = kernel.records and region.slot.least_lead < 1
            runs = replay(own) if is_planned else own, functools.partial(fused.unfused, *given)
            laps = [functools.partial(open_device(call.device).lap, run) for run in runs]
            budget = _RACE_MS if rows == call.problem.rows else _PROBE_MS
            points.append([rows, *race(laps, budget, 3, warms_up=True)])
    return points


def raced(winner: Winner, rows: int, points: list[list[float]], least_lead: float) -> Winner:
    """`winner` with the race's times in place of those against plain torch, or dense if it lost."""
    _, fused_ms, unfused_ms = min(points, key=lambda point: abs(point[0] - rows))
    winner = replace(winner, dense_ms=unfused_ms, met=sorted({*winner.rivals, UNFUSED}))
    if fused_ms * min(_PAYS, least_lead) < unfused_ms:
        return replace(winner, tuned_ms=fused_ms, profile=points)
    why = (
        f"the best fused kernel ({winner.family}, {fused_ms:.3g} ms) is no faster than its layers one by one"
    )
    lost = replace(winner, family=DENSE, config={}, tuned_ms=unfused_ms, profile=[], reason=why)
    return replace(lost, source=None, binary=None, features=[])
