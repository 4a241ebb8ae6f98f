"""Patching a model's pruned layers, and listing the problems that its sample inputs pose."""

import functools
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from sparta_tune.model import discovery
from sparta_tune.model.report import LayerReport
from sparta_tune.model.sample import Sample
from sparta_tune.model.weight_reads import read_by_parents, read_in_a_run
from sparta_tune.ops import Problem, all_ops
from sparta_tune.runtime.dispatch import Slot, allows_tf32
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.recording import Calls, recording
from sparta_tune.runtime.tensors import has_memory

_NEVER_CALLED = "the sample inputs never called it; its parent may read its weight directly"


@dataclass(frozen=True)
class Task:
    """One slot's problem in one row bucket."""

    name: str
    slot: Slot
    problem: Problem
    device: torch.device
    calls: int
    note: str = ""

    @property
    def identity(self) -> tuple[Problem, torch.device]:
        """Equal for tasks that share a winner."""
        return replace(self.problem, rows=self.problem.bucket), self.device

    @property
    def importance(self) -> float:
        return (
            self.calls * self.problem.rows * self.problem.mask.matrix_shape[0] * self.problem.mask.shape[-1]
        )


class Survey:
    """Changes the model when made. If that raises, or after `undo`, the model is as it was."""

    def __init__(
        self, model: nn.Module, sample_inputs: Any, masks: Mapping[str, Any] | None, rows: Any, backward: bool
    ) -> None:
        self.model, self.sample = model, Sample(model, sample_inputs)
        self.tasks: list[Task] = []
        self.untuned: list[LayerReport] = []
        """Pruned layers that pose no problem to tune, each with its reason."""
        self._undo: list[Callable[[], None]] = []
        extra_rows = _row_counts(rows)
        try:
            with self.sample.undisturbed():
                findings = discovery.examine(model, masks)
                self._apply(findings)
                self.sites = discovery.sites(model)
                calls = self._record(backward)
                # For other operators a row is a whole item of the batch, so one count cannot suit both.
                has_linear = any(isinstance(site.operator, Linear) for site in self.sites)
                for site in self.sites:
                    wanted = not has_linear or isinstance(site.operator, Linear)
                    self._list(site, calls, extra_rows if wanted else [], backward)
        except BaseException:
            self.undo()
            raise
        self.untuned += [
            LayerReport(n, None, "forward", s, reason=why) for n, (s, why) in findings.skipped.items()
        ]

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def settle(self) -> None:
        """Pack the weights for the winners that are bound."""
        with self.sample.undisturbed():
            for site in self.sites:
                if isinstance(site.operator, Layer):
                    site.operator.pack(site.weight)

    def _apply(self, findings: discovery.Findings) -> None:
        for patch, operators in findings.patches.values():
            self._undo.append(functools.partial(patch.switch, patch.operators if patch.is_on else None))
            patch.switch(operators)
        for layer, mask in findings.masks.items():
            self._undo.append(functools.partial(setattr, layer, "operator", layer.operator))
            layer.set_mask(mask)

    def _record(self, backward: bool) -> Calls:
        hiding = {
            (site.module, site.attribute): site.name.partition("[")[0]
            for site in self.sites
            if isinstance(site.operator, Layer) and site.operator.weight.imposed
            if has_memory(weight := site.weight) and not site.operator.weight.conforms(weight)
        }
        operators = [site.operator for site in self.sites]
        with read_in_a_run(list(hiding)) as bypassed, recording(operators, backward) as calls:
            try:
                self.sample.run()
            except Exception as error:
                hint = "; they run without gradients, even with backward=True" * (
                    "require grad" in str(error)
                )
                cause = f"{type(error).__name__}: {error}{hint}"
                raise ValueError(f"the model rejected sample_inputs: {cause}") from error
        # A weight that a tool computes is no parameter to spy on, so the parents' code must tell.
        if computed := [(layer, name) for layer, name in hiding if name not in layer._parameters]:
            read = read_by_parents(self.model, except_torch=True)
            bypassed.update(weight for weight in computed if weight[0] in read)
        for place, name in hiding.items():
            if place in bypassed:
                raise ValueError(
                    f"masks[{name!r}] covers non-zero weights, but the model reads that weight itself and "
                    "would bypass the mask; set those weights to zero instead"
                )
        return calls

    def _list(self, site: discovery.Site, calls: Calls, rows: list[int], backward: bool) -> None:
        name, operator = site.name, site.operator
        before, note, unserved = len(self.tasks), "", ""
        seen: dict[Slot, Mapping[Any, int]] = {slot: calls.get(slot, {}) for slot in operator.slots}
        if rows and isinstance(operator, Linear) and not seen[operator.slot] and has_memory(site.weight):
            note, dtype, device = _NEVER_CALLED, site.weight.dtype, site.weight.device
            for slot in [operator.slot, *([operator.input_grad, operator.weight_grad] if backward else [])]:
                problem = Problem(slot.op, slot.mask, dtype, rows[0], (), allows_tf32(dtype, device))
                seen[slot] = {(problem, device): 1}
        for slot, counts in seen.items():
            wanted = list(counts.items())
            wanted += [((replace(p, rows=r), device), 0) for p, device in counts for r in rows]
            buckets: dict[tuple[Any, ...], Task] = {}
            for (problem, device), count in sorted(wanted, key=lambda item: -item[1]):
                task = Task(name, slot, problem, device, max(1, count), note)
                if why := all_ops()[problem.op].obstacle(problem, device):
                    unserved = why
                else:
                    buckets.setdefault(task.identity, task)
            self.tasks += sorted(buckets.values(), key=lambda task: task.problem.rows)
        if len(self.tasks) == before:
            first, why = operator.slots[0], unserved or _NEVER_CALLED
            self.untuned.append(
                LayerReport(name, None, "forward", first.mask.sparsity, reason=why, op=first.op)
            )


def require_module(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return model


def _row_counts(rows: Any) -> list[int]:
    counts = list(rows) if isinstance(rows, Iterable) else [rows]
    if not all(isinstance(count, numbers.Integral) and int(count) > 0 for count in counts):
        raise ValueError(f"rows must be positive integers, not {rows!r}")
    return [int(count) for count in counts]
