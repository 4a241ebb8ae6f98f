"""A slot: one primitive at one place in a model, and the winners bound to it."""

import functools
import math
import threading
import warnings
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Unavailable, open_device
from sparta_tune.backends.cpu import recycling_empty
from sparta_tune.families import DENSE, Plan, dense_family, families
from sparta_tune.functional.saved import require_readable, versioned
from sparta_tune.masks import Mask
from sparta_tune.ops import Params, Problem, all_ops
from sparta_tune.store.winner import Winner

KEEP_MAPS_AFTER = 3
"""Most weights never change, so the index maps that packing takes are kept only after so many changes."""
_MOST_REMEMBERED = 4096
_CPU = torch.device("cpu")
_LEAD_OUTSIDE_BUCKET = 1.15
"""How much faster than dense a winner must look, at rows that it was not tuned for, to run there."""


class _Recording(threading.local):
    """While `tune` runs the sample inputs, `calls` collects what each slot is asked for."""

    calls: "dict[Slot, dict[tuple[Problem, torch.device], int]] | None" = None
    backward = False
    dense = False
    """Set while `tune` times the model without its winners."""


recording = _Recording()


def allows_tf32(dtype: torch.dtype, device: torch.device) -> bool:
    return (
        dtype is torch.float32
        and device.type == "cuda"
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on `tensor` is being recorded into a CUDA graph, and not run."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class Runner:
    """A plan, and the weight that was last packed for it."""

    def __init__(self, family: str, make_plan: Callable[[], Plan], packs: bool) -> None:
        self.family = family
        self._make_plan = make_plan
        plan = make_plan()
        self.run, self.any_rank = plan.run, plan.any_rank
        self._pack: Callable[[Tensor], Any] | None = plan.pack if packs else None
        self._changes = -1
        self.packed: tuple[object, Any] = (None, None)
        """The version of the weight, and its packed form. One attribute, so that threads see a pair."""

    def pack(self, version: object, values: Tensor) -> Any:
        """Pack `values`, and keep the result as that `version` of the weight."""
        packed = self.pack_once(values)
        if not is_capturing(values):  # until the graph is replayed, it would hold no values
            self.packed = (version, packed)
        return packed

    def pack_once(self, values: Tensor) -> Any:
        pack = self._pack or self._make_plan().pack
        self._changes += 1
        self._pack = pack if self._changes >= KEEP_MAPS_AFTER else None
        with torch.inference_mode(False), torch.no_grad():
            return pack(values)


class Slot:
    """Runs a primitive on the best plan that it has: a bound winner, or else plain torch."""

    _selected: dict[tuple[Any, ...], Runner]
    by_shape: dict[tuple[torch.Size, torch.dtype], Runner]
    """The sparse runners that have taken a CPU input as it came."""

    def __init__(self, op: str, mask: Mask, direction: str = "forward") -> None:
        self.op, self.mask, self.direction = op, mask, direction
        self.earlier: list[Winner] = []
        """Winners for the mask that this slot had before: where a new search starts."""
        self.unbind()

    def __call__(self, params: Params, rows: int, *operands: Any) -> Any:
        """Run on contiguous, checked operands, with `rows` at least 1. The first gives dtype and device."""
        first = operands[0]
        return self.select(params, rows, first.dtype, first.device).run(recycling_empty, *operands)

    def select(self, params: Params, rows: int, dtype: torch.dtype, device: torch.device) -> Runner:
        tf32 = device != _CPU and allows_tf32(dtype, device)
        if (calls := recording.calls) is not None:
            counts = calls.setdefault(self, {})
            call = (Problem(self.op, self.mask, dtype, rows, params, tf32), device)
            counts[call] = counts.get(call, 0) + 1
        if recording.dense:
            return self._dense_runner(Problem(self.op, self.mask, dtype, rows, params, tf32), device)
        runner = self._selected.get((params, rows, dtype, device, tf32))
        if runner is None:
            if len(self._selected) > _MOST_REMEMBERED:
                self._selected = {}
            runner = self._choose(Problem(self.op, self.mask, dtype, rows, params, tf32), device)
            self._selected[params, rows, dtype, device, tf32] = runner
        return runner

    def remember(self, x: Tensor, runner: Runner) -> None:
        if len(self.by_shape) > _MOST_REMEMBERED:
            self.by_shape = {}
        self.by_shape[x.shape, x.dtype] = runner

    def bind(self, problem: Problem, device: torch.device, winner: Winner, binary: bytes | None) -> None:
        """Run `winner` for the problem's bucket from now on. `binary` is its compiled kernel."""
        kind, binary = _kind(problem, device), _shared(binary)
        bound = self._bound.get(kind, {})
        same = [r for _, w, _, r in bound.values() if (w.family, w.config) == (winner.family, winner.config)]
        if same:
            runner = same[0]
        elif winner.family == DENSE:
            runner = self._dense_runner(problem, device)
        else:
            opened = open_device(device)
            family = families(self.op, device.type)[winner.family]
            kernel = None if binary is None else opened.load(binary)
            runner = self._runner(family.name, lambda: family.plan(problem, winner.config, opened, kernel))
        self._bound[kind] = {**bound, problem.bucket: (problem, winner, binary, runner)}
        self._selected, self.by_shape = {}, {}
        self.has_sparse = any(winner.family != DENSE for winner in self.winners)

    def unbind(self) -> None:
        self.has_sparse = False
        self._bound: dict[tuple[Any, ...], dict[int, tuple[Problem, Winner, bytes | None, Runner]]] = {}
        self._dense: dict[tuple[Any, ...], Runner] = {}
        self._selected, self.by_shape = {}, {}

    def set_mask(self, mask: Mask) -> None:
        """Run plain torch under a new mask until the next `tune`, which starts from the present winners."""
        self.earlier = self.winners or self.earlier
        self.mask = mask
        self.unbind()

    @property
    def winners(self) -> list[Winner]:
        return [winner for bound in self._bound.values() for _, winner, _, _ in bound.values()]

    def sparse_runners(self, dtype: torch.dtype, device: torch.device) -> set[Runner]:
        found = [bound for kind, bound in self._bound.items() if kind[:2] == (dtype, device)]
        return {runner for bound in found for *_, runner in bound.values() if runner.family != DENSE}

    def _choose(self, problem: Problem, device: torch.device) -> Runner:
        bound = self._bound.get(_kind(problem, device), {})
        if problem.bucket in bound:
            return bound[problem.bucket][3]
        if all_ops()[self.op].probe_rows:
            leads = {runner: _lead(winner, problem.rows) for _, winner, _, runner in bound.values()}
            if leads and max(leads.values()) > _LEAD_OUTSIDE_BUCKET:
                return max(leads, key=leads.__getitem__)
        elif bound:
            return bound[min(bound, key=lambda bucket: abs(math.log(bucket / problem.rows)))][3]
        elif all_ops()[self.op].elastic:
            leads = {
                runner: _stretched_lead(tuned, winner, problem)
                for kind, others in self._bound.items()
                if kind[:2] == (problem.dtype, device)
                for tuned, winner, _, runner in others.values()
            }
            if leads and max(leads.values()) > _LEAD_OUTSIDE_BUCKET:
                return max(leads, key=leads.__getitem__)
        return self._dense_runner(problem, device)

    def _dense_runner(self, problem: Problem, device: torch.device) -> Runner:
        kind = _kind(problem, device)
        if kind not in self._dense:
            family = dense_family(self.op)
            self._dense[kind] = self._runner(DENSE, lambda: family.plan(problem, {}, None, None))
        return self._dense[kind]

    def _runner(self, family: str, make_plan: Callable[[], Plan]) -> Runner:
        # A plan made under inference mode must still serve a later training step.
        return Runner(family, torch.inference_mode(False)(make_plan), all_ops()[self.op].packs_first)

    def __getstate__(self) -> dict[str, Any]:
        winners = [
            {
                "dtype": problem.dtype,
                "rows": problem.rows,
                "params": problem.params,
                "tf32": problem.tf32,
                "device": str(kind[1]),
                "winner": asdict(winner),
                "binary": binary,
            }
            for kind, bound in self._bound.items()
            for problem, winner, binary, _ in bound.values()
        ]
        return versioned(op=self.op, mask=self.mask, direction=self.direction, winners=winners)

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_readable(state["format"])
        Slot.__init__(self, state["op"], state["mask"], state["direction"])
        known = {field.name for field in fields(Winner)}
        for saved in state["winners"]:
            problem = Problem(
                self.op, self.mask, saved["dtype"], saved["rows"], saved["params"], saved["tf32"]
            )
            winner = Winner(**{name: value for name, value in saved["winner"].items() if name in known})
            device = torch.device(saved["device"])
            try:
                _require_runnable(problem, device, winner)
                self.bind(problem, device, winner, saved["binary"])
            except Unavailable as error:
                warnings.warn(f"a saved model runs dense until it is tuned again: {error}", stacklevel=2)
                self.earlier.append(winner)


@functools.cache
def _shared(binary: bytes | None) -> bytes | None:
    """One object for equal binaries, so that a model holds and pickles each only once."""
    return binary


def _kind(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    """What must match for a winner to serve a call at all."""
    return problem.dtype, device, problem.params, problem.tf32


def _lead(winner: Winner, rows: int) -> float:
    """Dense time over the winner's at `rows`, from the measurements on either side."""
    if not winner.profile:
        return 0.0
    at, tuned, dense = zip(*winner.profile, strict=True)
    return float(np.interp(rows, at, dense) / np.interp(rows, at, tuned))


def _stretched_lead(tuned: Problem, winner: Winner, problem: Problem) -> float:
    """The least lead over dense to expect of a winner at other values of the op's elastic params."""
    elastic = all_ops()[problem.op].elastic
    if not winner.tuned_ms or any(problem[n] != value for n, value in tuned.params if n not in elastic):
        return 0.0
    # Its tiles keep their size, so a smaller input leaves them part empty, and a larger one the last of them.
    ratios = [problem[name] / tuned[name] for name in elastic]
    return winner.dense_ms / winner.tuned_ms * math.prod(r / math.ceil(r) for r in ratios)


def _require_runnable(problem: Problem, device: torch.device, winner: Winner) -> None:
    if winner.family == DENSE:
        return
    opened = open_device(device)
    if obstacle := winner.obstacle(opened):
        raise Unavailable(obstacle)
    family = families(problem.op, device.type).get(winner.family)
    if family is None or not winner.is_current(family, problem, opened):
        raise Unavailable("its kernels are from another version of sparta_tune")
