"""Patching a model's pruned layers, and listing the problems that its sample inputs pose."""

import functools
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparta_tune.graph.capture import captures
from sparta_tune.model.layers import discovery
from sparta_tune.model.layers.patch import patch_of
from sparta_tune.model.layers.precision import Precision, Precisions, lowered
from sparta_tune.model.layers.weight_reads import Weight, read_by_parents, read_in_a_run
from sparta_tune.model.report import LayerReport
from sparta_tune.model.samples.sample import Sample
from sparta_tune.nn import BitmapLinear
from sparta_tune.nn.given_masks import Readers, SharingLayer
from sparta_tune.ops import Problem, all_ops
from sparta_tune.runtime.dispatch import Slot, allows_tf32
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.marks import settle
from sparta_tune.runtime.recording import Calls, recording
from sparta_tune.runtime.tensors import has_memory

_NEVER_CALLED = "the sample inputs never called it; its parent may read its weight directly"


@dataclass(frozen=True, eq=False)
class Task:
    """One slot's problem in one row bucket."""

    name: str
    slot: Slot
    problem: Problem
    device: torch.device
    calls: int
    note: str = ""
    is_sampled: bool = True
    """False for rows that were asked for, and that the sample does not pose."""
    is_pruned: bool = True
    """False for a layer that takes part only for the sake of a lower precision."""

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
    """Changes the model when made. If that or its `with` block raises, or after `undo`, it is as it was.

    `meet` is told of each task as the sample first poses it.
    """

    def __init__(
        self,
        model: nn.Module,
        sample_inputs: Any,
        masks: Mapping[str, Any] | None,
        rows: Any,
        backward: bool,
        precision: Precision = None,
        meet: Callable[[Task], None] | None = None,
        skip_padding: bool = False,
    ) -> None:
        self.model, self.sample = model, Sample(model, sample_inputs)
        self.precisions, self.backward = Precisions(precision), backward
        self.skip_padding = skip_padding
        self.untuned: list[LayerReport] = []
        """Pruned layers that pose no problem to tune, each with its reason."""
        self.tasks: list[Task] = []
        """At the precisions that the slots were last given."""
        self.exact: list[Tensor] = []
        """The sample's outputs in full precision, where a lower one is asked for."""
        self._posed: list[Task] = []
        self._lowered: dict[tuple[Task, Problem], Task] = {}
        self._undo: list[Callable[[], None]] = []
        self.rows = _row_counts(rows)
        self.earlier_captures = captures(model)
        """Detached: a survey is of the layers themselves."""
        with self, self.sample.undisturbed():
            for capture in self.earlier_captures:
                capture.detach()
                self._undo.append(capture.attach)
            findings = discovery.examine(model, masks, self.precisions)
            self._apply(findings)
            self.sites = discovery.sites(model)
            for slot in self.slots:
                self._undo.append(functools.partial(slot.set_bindings, slot.bindings))
                for name in ("precision", "is_for_inference"):
                    self._undo.append(functools.partial(setattr, slot, name, getattr(slot, name)))
                slot.is_for_inference = not backward
            for weight in (site.operator.weight for site in self.sites if isinstance(site.operator, Layer)):
                self._undo.append(functools.partial(weight.smooth, weight.smoothing))
            self.set_precisions(
                {site.operator.slots[0]: self.precisions.of(site.name) for site in self.sites}
            )
            calls = self._record(meet)
            # For other operators a row is a whole item of the batch, so one count cannot suit both.
            has_linear = any(isinstance(site.operator, Linear) for site in self.sites)
            for site in self.sites:
                self._list(
                    site, calls, self.rows if not has_linear or isinstance(site.operator, Linear) else []
                )
        self.set_precisions({})
        self.untuned += [
            LayerReport(n, None, "forward", s, reason=why) for n, (s, why) in findings.skipped.items()
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is not None:
            self.undo()

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    @property
    def slots(self) -> list[Slot]:
        return [slot for site in self.sites for slot in site.operator.slots]

    @property
    def weight_bytes(self) -> int:
        """Int8 levels are not among the parameters."""
        levels = [
            site.weight
            for site in self.sites
            if isinstance(site.module, BitmapLinear) and site.module.scales is not None
        ]
        return sum(weight.numel() * weight.element_size() for weight in (*self.model.parameters(), *levels))

    @property
    def chosen_precisions(self) -> dict[str, str | None]:
        chosen = {site.name: site.operator.slots[0].precision for site in self.sites}
        return chosen if self.precisions else {}

    def set_precisions(self, precisions: Mapping[Slot, str | None]) -> None:
        for slot, precision in precisions.items():
            slot.precision = precision
            slot.set_bindings(
                b for b in slot.bindings if replace(b.problem, precision=precision).allows(b.precision)
            )
        self.tasks = [task for posed in self._posed for task in self._at_precision(posed)]

    def pack(self) -> None:
        """Pack the weights for the winners that are bound."""
        for site in self.sites:
            if isinstance(site.operator, Layer):
                site.operator.pack(site.weight)
        settle()

    def drop_unused_copies(self) -> None:
        for site in self.sites:
            if isinstance(site.operator, Layer):
                site.operator.weight.keep_only(
                    b.kernel for slot in site.operator.slots for b in slot.bindings
                )

    def _at_precision(self, posed: Task) -> list[Task]:
        problem = lowered(posed.problem, posed.device, posed.slot.precision)
        if problem.precision is None:
            asked = posed.slot.precision is not None  # then the report says why it stays dense
            return [posed] if posed.is_pruned or asked else []
        task = self._lowered.setdefault((posed, problem), replace(posed, problem=problem))
        return [posed, task] if self.backward and posed.is_pruned else [task]  # training needs full precision

    def _apply(self, findings: discovery.Findings) -> None:
        for patch, operators in findings.patches.values():
            self._undo.append(functools.partial(patch.switch, patch.operators if patch.is_on else None))
            patch.switch(operators)
        for layer, mask in findings.masks.items():
            self._undo.append(functools.partial(setattr, layer, "operator", layer.operator))
            layer.set_mask(mask)

    def _record(self, meet: Callable[[Task], None] | None) -> Calls:
        layers = [
            site for site in self.sites if isinstance(site.operator, Layer) and not site.operator.compressed
        ]
        hiding = {
            (site.module, site.attribute): site.name.partition("[")[0]
            for site in layers
            if isinstance(site.operator, Layer) and site.operator.weight.imposed
            if has_memory(weight := site.weight) and not site.operator.weight.conforms(weight)
        }
        # The parents' code tells which weights to spy on. It alone judges those that a tool computes.
        named = read_by_parents(self.model, except_torch=True)
        suspects = {*hiding, *((site.module, site.attribute) for site in layers if site.module in named)}
        operators = [site.operator for site in self.sites]
        self.hides = bool(hiding)
        """Whether a mask covers non-zero weights."""

        def on_first(slot: Slot, problem: Problem, device: torch.device) -> None:
            if meet and slot.direction == "forward" and not all_ops()[problem.op].obstacle(problem, device):
                meet(Task("", slot, lowered(problem, device, slot.precision), device, 1))

        with (
            read_in_a_run(list(suspects)) as bypassed,
            recording(operators, self.backward, on_first) as calls,
        ):
            try:
                self.has_output = any(map(Tensor.numel, self.sample.run()))
            except Exception as error:
                raise self.sample.rejection(error) from error
        bypassed.update(
            (layer, name) for layer, name in suspects if layer in named and name not in layer._parameters
        )
        _note_readers(self.model, layers, bypassed)
        for place, name in hiding.items():
            if place in bypassed:
                raise ValueError(
                    f"masks[{name!r}] covers non-zero weights, but the model reads that weight itself and "
                    "would bypass the mask; set those weights to zero instead"
                )
        return calls

    def _list(self, site: discovery.Site, calls: Calls, rows: list[int]) -> None:
        name, operator = site.name, site.operator
        before, note, unserved = len(self._posed), "", ""
        is_pruned = not (self.precisions and isinstance(operator, Linear) and not operator.slot.mask.sparsity)
        is_pruned = is_pruned or operator.compressed
        backward = self.backward and is_pruned
        seen: dict[Slot, Mapping[Any, int]] = {slot: calls.get(slot, {}) for slot in operator.slots}
        if rows and isinstance(operator, Linear) and not seen[operator.slot] and has_memory(site.weight):
            note, dtype, device = _NEVER_CALLED, site.input_dtype, site.weight.device
            backward = backward and operator.weight.is_packed
            for slot in [operator.slot, *([operator.input_grad, operator.weight_grad] if backward else [])]:
                problem = Problem(
                    slot.op, slot.mask, dtype, rows[0], operator.weight.params, allows_tf32(dtype, device)
                )
                seen[slot] = {(problem, device): 1}
        for slot, counts in seen.items():
            wanted = list(counts.items())
            wanted += [((replace(p, rows=r), device), 0) for p, device in counts for r in rows]
            buckets: dict[tuple[Any, ...], Task] = {}
            for (problem, device), count in sorted(wanted, key=lambda item: -item[1]):
                task = Task(
                    name, slot, problem, device, max(1, count), note, bool(count and not note), is_pruned
                )
                if why := all_ops()[problem.op].obstacle(problem, device):
                    unserved = why
                else:
                    buckets.setdefault(task.identity, task)
            self._posed += sorted(buckets.values(), key=lambda task: task.problem.rows)
        if len(self._posed) == before and is_pruned:
            first, why = operator.slots[0], unserved or _NEVER_CALLED
            self.untuned.append(
                LayerReport(name, None, "forward", first.mask.sparsity, reason=why, op=first.op)
            )


def _note_readers(model: nn.Module, layers: list[discovery.Site], bypassed: set[Weight]) -> None:
    """For the masks that the layers may be given later, and for their checkpoints."""
    holders = Counter(id(weight) for module in model.modules() for weight in module._parameters.values())
    for site in layers:
        weight = site.module._parameters.get(site.attribute)
        readers = Readers(
            (site.module, site.attribute) in bypassed, weight is not None and holders[id(weight)] > 1
        )
        if isinstance(site.module, SharingLayer):
            site.module.readers = readers
        elif patch := patch_of(site.module):
            patch.readers[site.attribute] = readers


def _row_counts(rows: Any) -> list[int]:
    counts = list(rows) if isinstance(rows, Iterable) else [rows]
    if not all(isinstance(count, numbers.Integral) and int(count) > 0 for count in counts):
        raise ValueError(f"rows must be positive integers, not {rows!r}")
    return [int(count) for count in counts]
