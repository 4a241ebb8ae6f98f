"""A slot: one primitive at one place in a model, and the table of winners that are bound to it."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparta_tune.backends import Unavailable, open_device
from sparta_tune.backends.cpu import recycling_empty
from sparta_tune.families import DENSE, Plan, dense_family, families
from sparta_tune.masks import Mask
from sparta_tune.ops import Params, Problem, all_ops
from sparta_tune.runtime.saved import require_readable, versioned
from sparta_tune.store import Cache, Winner
from sparta_tune.store.winner import fittest
from sparta_tune.tuning import Settings, Tuner

KEEP_MAPS_AFTER = 3
"""Most weights never change, so the index maps that packing takes are kept only after so many changes."""
_MOST_CHOICES, _MOST_DENSE_PLANS = 512, 8
_CPU = torch.device("cpu")

observers: list[Callable[["Slot", Problem, torch.device], None]] = []
"""Each is told of every choice that a slot makes. While there is one, slots remember no choice."""


def allows_tf32(dtype: torch.dtype, device: torch.device) -> bool:
    return (
        dtype is torch.float32
        and device.type == "cuda"
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )


class Kernel:
    """A family's plan for one mask, ready to run."""

    def __init__(
        self,
        family: str,
        make_plan: Callable[[], Plan],
        dtype: torch.dtype,
        transposed: bool,
        binary: bytes | None = None,
    ) -> None:
        self.family, self.is_dense, self.binary = family, family == DENSE, binary
        self.transposed = transposed
        """Whether its mask is the transpose of the layer's, as for the input's gradient."""
        # A plan made under inference mode must still serve a later training step.
        self._make_plan, self._dtype = torch.inference_mode(False)(make_plan), dtype
        plan = self._make_plan()
        self.run, self.any_rank, self.any_strides = plan.run, plan.any_rank, plan.any_strides
        self.records = plan.records
        self._pack: Callable[..., Any] | None = plan.pack
        self._packs, self._smooths = 0, plan.smooths

    def pack(self, values: Tensor, smoothing: Tensor | None = None, keeps_maps: bool = False) -> Any:
        """With `keeps_maps`, the next call need not make the plan again, which no CUDA graph could do."""
        pack = self._pack or self._make_plan().pack
        self._pack = pack if keeps_maps or self._packs >= KEEP_MAPS_AFTER else None
        self._packs += 1
        with torch.inference_mode(False), torch.no_grad():
            return pack(values.to(self._dtype), *[smoothing] * self._smooths)


@dataclass(frozen=True, eq=False)
class Binding:
    """A winner that serves its problem's bucket of rows."""

    problem: Problem
    device: torch.device
    winner: Winner
    binary: bytes | None
    kernel: Kernel
    precision: str | None = None
    """What the kernel computes in, where that is less than the problem's dtype."""
    plan_key: tuple[Any, ...] = ()
    """Equal for bindings that may share a kernel."""

    @property
    def place(self) -> tuple[Problem, torch.device]:
        return replace(self.problem, rows=self.problem.bucket), self.device


class Slot:
    """Runs a primitive on the best plan that it has: a bound winner, or else plain torch."""

    _choices: dict[tuple[Any, ...], Kernel]
    era: ClassVar[object] = object()
    """A new object whenever any slot may choose otherwise than it did."""
    least_lead = 1.15
    """How much faster than dense a winner must look, at rows that it was not tuned for, to run there."""
    is_observed = False
    is_for_inference = False
    """Whether it was last tuned without `backward`, so that eval mode counts as inference."""
    last: Kernel | None = None
    """What the latest call ran. None is plain torch."""

    def __init__(self, op: str, mask: Mask, direction: str = "forward") -> None:
        self.op, self.mask, self.direction = op, mask, direction
        self.precision: str | None = None
        """The lowest that inference may compute in."""
        self.earlier: list[Winner] = []
        """Winners for the mask that this slot had before: where a new search starts."""
        self.set_bindings(())

    def __call__(self, params: Params, rows: int, *operands: Any, inference: bool = False) -> Any:
        """Run on contiguous, checked operands, with `rows` at least 1. The first gives dtype and device."""
        first = operands[0]
        return self.select(params, rows, first.dtype, first.device, inference).run(recycling_empty, *operands)

    def select(
        self, params: Params, rows: int, dtype: torch.dtype, device: torch.device, inference: bool = False
    ) -> Kernel:
        tf32 = device != _CPU and allows_tf32(dtype, device)
        kernel = self._choices.get(key := (params, rows, dtype, device, tf32, inference))
        if kernel is None:
            precision = self.precision if inference else None
            problem = Problem(self.op, self.mask, dtype, rows, params, tf32, precision)
            for observer in observers:
                observer(self, problem, device)
            chosen = self._choose(problem, device)
            kernel = (
                self._dense(problem, device) if chosen is None or chosen.kernel.is_dense else chosen.kernel
            )
            if len(self._choices) >= _MOST_CHOICES:
                self._choices = {}
            if not observers:
                self._choices[key] = kernel
        self.last = kernel
        return kernel

    def set_bindings(self, bindings: Iterable[Binding]) -> None:
        self.bindings = tuple(bindings)
        self.active = self.is_observed or any(not binding.kernel.is_dense for binding in self.bindings)
        """Whether calls must ask the slot: it has a kernel, or is being observed."""
        self._choices, self.last, Slot.era = {}, None, object()
        self._dense_plans: dict[tuple[Any, ...], Kernel] = {}

    def bind(self, problem: Problem, device: torch.device, winner: Winner, binary: bytes | None) -> Binding:
        """Run `winner` for the problem's bucket from now on. `binary` is its compiled kernel."""
        binary = _shared(binary)
        if winner.family == DENSE:
            new = Binding(problem, device, winner, binary, self._dense(problem, device))
        else:
            opened, family = winner.view(open_device(device)), families(self.op, device.type)[winner.family]
            layout = family.plan_key(problem, winner.config, opened)
            key = (
                replace(problem, rows=1, precision=None),
                opened.signature,
                opened.instructions,
                family.name,
                winner.config,
                layout,
            )
            kernel = next(
                (old.kernel for old in self.bindings if old.plan_key == key and old.device == device), None
            )
            if kernel is None:
                loaded = None if binary is None else opened.load(binary)
                make_plan = functools.partial(family.plan, problem, winner.config, opened, loaded)
                kernel = Kernel(family.name, make_plan, problem.dtype, self.direction == "backward", binary)
            new = Binding(problem, device, winner, binary, kernel, family.precision_for(problem), key)
        self.set_bindings([*(old for old in self.bindings if old.place != new.place), new])
        return new

    @property
    def winners(self) -> list[Winner]:
        return [binding.winner for binding in self.bindings]

    def _choose(self, problem: Problem, device: torch.device) -> Binding | None:
        usable = [
            binding
            for binding in self.bindings
            if (binding.problem.dtype, binding.device, binding.problem.tf32)
            == (problem.dtype, device, problem.tf32)
            and problem.allows(binding.precision)
        ]
        alike = [binding for binding in usable if binding.problem.params == problem.params]
        if tuned := [binding for binding in alike if binding.problem.bucket == problem.bucket]:
            return max(reversed(tuned), key=lambda binding: binding.problem.precision == problem.precision)
        op = all_ops()[self.op]
        if op.probe_rows:
            paying = [binding for binding in alike if binding.winner.lead(problem.rows) > self.least_lead]
            best_winner = fittest([binding.winner for binding in paying], problem.rows)
            return next((binding for binding in paying if binding.winner is best_winner), None)
        if alike:
            return min(alike, key=lambda binding: abs(math.log(binding.problem.bucket / problem.rows)))
        leads = {binding: _stretched_lead(binding, problem) for binding in usable if op.elastic}
        best = max(leads, key=leads.__getitem__, default=None)
        return best if best and leads[best] > self.least_lead else None

    def _dense(self, problem: Problem, device: torch.device) -> Kernel:
        key = problem.dtype, device, problem.params, problem.tf32
        kernel = self._dense_plans.get(key)
        if kernel is None:
            make_plan = functools.partial(dense_family(self.op).plan, problem, {}, None, None)
            kernel = Kernel(DENSE, make_plan, problem.dtype, self.direction == "backward")
            if len(self._dense_plans) >= _MOST_DENSE_PLANS:
                self._dense_plans, self._choices = {}, {}
            self._dense_plans[key] = kernel
        return kernel

    def __getstate__(self) -> dict[str, Any]:
        winners = [
            {
                name: getattr(binding.problem, name)
                for name in ("dtype", "rows", "params", "tf32", "precision")
            }
            | {"device": str(binding.device), "winner": asdict(binding.winner), "binary": binding.binary}
            for binding in self.bindings
        ]
        own = {"op": self.op, "mask": self.mask, "direction": self.direction, "precision": self.precision}
        return versioned(**own, is_for_inference=self.is_for_inference, winners=winners)

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_readable(state["format"])
        Slot.__init__(self, state["op"], state["mask"], state["direction"])
        self.precision, self.is_for_inference = state.get("precision"), state.get("is_for_inference", False)
        known = {field.name for field in fields(Winner)}
        for saved in state["winners"]:
            sizes = (saved.get(name) for name in ("dtype", "rows", "params", "tf32", "precision"))
            problem, device = Problem(self.op, self.mask, *sizes), torch.device(saved["device"])
            winner = Winner(**{name: value for name, value in saved["winner"].items() if name in known})
            try:
                self.bind(problem, device, *_runnable(problem, device, winner, saved["binary"]))
            except Unavailable as error:
                warnings.warn(f"a saved model runs dense until it is tuned again: {error}", stacklevel=2)
                self.earlier.append(winner)


def _runnable(
    problem: Problem, device: torch.device, winner: Winner, binary: bytes | None
) -> tuple[Winner, Any]:
    """A pickled winner and its kernel, or those that take the place of an earlier release's."""
    if winner.family == DENSE:
        return winner, binary
    opened, family = open_device(device), families(problem.op, device.type).get(winner.family)
    if not winner.obstacle(opened) and family and winner.is_current(family, problem, winner.view(opened)):
        return winner, binary
    with Tuner(Cache(), Settings()) as tuner:
        outcome = tuner.adapted(winner, problem, opened)
    if outcome.winner is None:
        raise Unavailable(outcome.reason)
    return outcome.winner, outcome.binary


@functools.cache
def _shared(binary: bytes | None) -> bytes | None:
    """One object for equal binaries, so that a model holds and pickles each only once."""
    return binary


def _stretched_lead(binding: Binding, problem: Problem) -> float:
    """The least lead over dense to expect of a winner at other values of the op's elastic params."""
    op, tuned, winner = all_ops()[problem.op], binding.problem, binding.winner
    if not winner.tuned_ms or any(problem[n] != value for n, value in tuned.params if n not in op.elastic):
        return 0.0
    return winner.dense_ms / winner.tuned_ms * op.kept_lead(tuned, problem)
