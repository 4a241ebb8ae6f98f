"""Each block's statistics in turn, taken once the blocks before it are pruned."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparta_tune.model.samples.sample import Sample
from sparta_tune.pruning.batches import run
from sparta_tune.pruning.blocks import Block, Replay, find_blocks
from sparta_tune.pruning.inputs import listening, sums_of
from sparta_tune.pruning.padding import Padding
from sparta_tune.pruning.targets import Target

Fingerprints = dict[Target, list[float]]


class _Batch:
    """What the dense model did on one batch."""

    def __init__(self, sample: Sample) -> None:
        self.sample, self.replay = sample, Replay(sample)
        self.padding = Padding()
        """It outlasts a run, as the outputs that a replay saves keep their marks."""
        self.calls: list[Block] = []
        self.fingerprints: Fingerprints = defaultdict(list)

    def reaches(self, targets: list[Target]) -> bool:
        return any(target in self.fingerprints for target in targets)


class Statistics:
    """`trace` each batch, then take `sums` of each of `stages` in order, and prune that stage in between."""

    def __init__(self, model: nn.Module, owners: dict[Target, Target], diagonal: bool) -> None:
        self._model, self._owners, self._diagonal = model, owners, diagonal
        self._blocks = list(find_blocks(model, {target.module for target in owners}))
        self._homes = {part: block for block in self._blocks for part in block.module.modules()}
        self._batches: list[_Batch] = []
        self._reached: dict[Target, None] = {}
        self._previous: Block | None = None
        self._skips = len(set(owners.values())) == len(owners)
        """Whether runs may skip finished blocks."""
        self._probes: dict[tuple[Block, ...], tuple[_Batch, Replay]] = {}
        """A batch for each order of calls, with a replay that only ever computes blocks still dense."""

    def trace(self, sample: Sample) -> None:
        batch = _Batch(sample)

        def note(target: Target, x: Tensor) -> None:
            self._reached[target] = None
            batch.fingerprints[target].append(_fingerprint(x))

        with listening(self._model, self._owners, note, batch.padding), contextlib.ExitStack() as stack:
            for block in self._blocks:
                hook = block.module.register_forward_hook(lambda *_, block=block: batch.calls.append(block))
                stack.enter_context(hook)
            try:
                run(sample)
            except Exception as error:
                raise sample.rejection(error) from error
        for target, prints in batch.fingerprints.items():
            if not np.isfinite(prints).all():
                raise ValueError(f"layer {target.name!r}: {sample.name} gives it NaN or infinity")
        self._batches.append(batch)
        self._probes.setdefault(tuple(batch.calls), (batch, Replay(sample)))

    def stages(self) -> dict[Block, list[Target]]:
        """The weights that the data reaches, by block. A shared one waits for the last that uses it."""
        homes = {target: self._homes[target.module] for target in self._reached}
        stages: dict[Block, list[Target]] = {block: [] for block in homes.values()}
        order = list(stages)
        for target in homes:
            users = (block for user, block in homes.items() if self._owners[user] is self._owners[target])
            stages[max(users, key=order.index)].append(target)
        return {block: targets for block, targets in stages.items() if targets}

    def sums(self, block: Block, targets: list[Target]) -> dict[Target, Tensor]:
        """By owner. One that the pruned model no longer reaches, as an expert may not be, has none."""
        if self._skips and not all(self._is_sound(*probe, block, targets) for probe in self._probes.values()):
            self._skips = False
            self._probes.clear()
            for batch in self._batches:
                batch.replay.forget()
        totals: dict[Target, Tensor] = {}
        last: Any = None

        def add(target: Target, x: Tensor) -> None:
            nonlocal last
            is_rows = x.ndim == target.weight.ndim == 2
            if not (is_rows and last and _is_equal(x, last[0])):  # queries, keys and values have one input
                last = x.clone() if is_rows else None, sums_of(target, x, self._diagonal)
            owner = self._owners[target]
            totals[owner] = totals[owner].add_(last[1]) if owner in totals else last[1].clone()

        for batch in self._batches:
            if batch.reaches(targets):
                self._run(batch, batch.replay, block, targets, add, self._previous if self._skips else None)
        self._previous = block
        return totals

    def _is_sound(self, batch: _Batch, replay: Replay, block: Block, targets: list[Target]) -> bool:
        """Whether the dense model gives `targets` the same inputs with the short cut as it did without."""
        if not batch.reaches(targets):
            return True
        found: Fingerprints = defaultdict(list)
        try:
            self._run(batch, replay, block, targets, lambda t, x: found[t].append(_fingerprint(x)), block)
        except Exception:  # an error of the model's own comes again in the whole run
            return False
        pairs = [(found[target], batch.fingerprints.get(target, [])) for target in targets]
        return all(len(a) == len(b) and np.allclose(a, b, rtol=1e-5, atol=0) for a, b in pairs)

    def _run(
        self,
        batch: _Batch,
        replay: Replay,
        block: Block,
        targets: list[Target],
        listener: Callable[[Target, Tensor], None],
        saving: Block | None,
    ) -> None:
        with listening(self._model, targets, listener, batch.padding):
            replay.run(block, batch.calls.count(block), saving)


def _fingerprint(x: Tensor) -> float:
    """A weighted norm. A plain one would be the same for any output of a layer norm."""
    weights = torch.linspace(0, 1, x.shape[-1], device=x.device) + 1 / x.shape[-1]
    return float(torch.linalg.vector_norm(x * weights))


def _is_equal(x: Tensor, other: Tensor | None) -> bool:
    return other is not None and (x.dtype, x.device) == (other.dtype, other.device) and torch.equal(x, other)
