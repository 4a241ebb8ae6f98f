"""Propagating sparsity through a chain, as SparTA does (Zheng et al., OSDI 2022).

Forwards, a channel whose weights read nothing but constants is a constant, which folds into the bias of the
layers that read it. Backwards, a channel that no computed channel reads is not computed.
"""

import functools
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from sparta_tune.masks import Mask
from sparta_tune.ops.chain import NORMS, Chain, Stored, evaluate, unstacked

_WHOLE = "input", "rotary", *NORMS
"""Steps whose channels are all computed."""


@dataclass(frozen=True, eq=False)
class Shrunk:
    """A chain with the inputs and outputs of `whole`, whose other values have only their `kept` channels."""

    whole: Chain
    whole_masks: dict[int, Mask]
    kept: list[np.ndarray]
    """For each value, whether each channel is computed."""
    chain: Chain
    masks: dict[int, Mask]

    def stored(self, values: Tensor) -> list[Stored]:
        """Each step's parameters, from the whole chain's first operand. Every linear step has a bias."""
        stored = self.whole.split(self.whole_masks, values)
        folded = self._folded(stored) if self.chain != self.whole else {}
        found = []
        for index, (step, (weight, bias)) in enumerate(zip(self.whole.steps, stored, strict=True)):
            rows = entries = torch.from_numpy(self.kept[index])
            if step.kind == "linear":
                bias = values.new_zeros(step.width) if bias is None else bias
                bias = bias.double() + folded[index] if index in folded else bias
                if self.masks[index] is self.whole_masks[index]:
                    found.append(Stored(weight, bias))
                    continue
                entries = torch.from_numpy(
                    entries_within(self.whole_masks[index], self.kept[index], self.kept[step.sources[0]])
                )
            found.append(
                Stored(None if weight is None else weight[entries], None if bias is None else bias[rows])
            )
        return found

    def by_input(self, vector: Tensor) -> dict[int, Tensor]:
        """Each linear step's part of a vector that has an entry for every input of each, in order."""
        kept = [self.kept[self.whole.steps[index].sources[0]] for index in self.masks]
        parts = vector.split([len(own) for own in kept])
        return {i: part[torch.from_numpy(own)] for i, part, own in zip(self.masks, parts, kept, strict=True)}

    def _folded(self, stored: list[Stored]) -> dict[int, Tensor]:
        """What the dropped channels add to each linear step. Any input will do to learn the constants."""
        exact = [Stored(*(t if t is None else t.double() for t in pair)) for pair in stored]
        folded = {}

        def linear(index: int, x: Tensor) -> Tensor:
            mask, (weight, bias) = self.whole_masks[index], exact[index]
            assert weight is not None
            matrix = scipy.sparse.csr_array((weight.numpy(), mask.indices, mask.indptr), mask.shape)
            dropped = np.where(self.kept[self.whole.steps[index].sources[0]], 0, x.numpy())
            folded[index] = torch.from_numpy(matrix @ dropped)
            return torch.from_numpy(matrix @ x.numpy()) + (0 if bias is None else bias)

        widths = [self.whole.steps[index].width for index in self.whole.indices("input")]
        evaluate(self.whole, exact, [torch.from_numpy(np.linspace(1, 2, width)) for width in widths], linear)
        return folded


@functools.lru_cache(maxsize=2)
def shrunk(chain: Chain, mask: Mask) -> Shrunk:
    masks = unstacked(chain, mask)
    kept = _kept(chain, masks)
    steps = tuple(step._replace(width=int(own.sum())) for step, own in zip(chain.steps, kept, strict=True))
    small = {i: part_of(whole, kept[i], kept[chain.steps[i].sources[0]]) for i, whole in masks.items()}
    return Shrunk(chain, masks, kept, Chain(steps, chain.outputs), small)


def entries_within(mask: Mask, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.asarray(np.repeat(rows, mask.row_lengths()) & columns[mask.indices])


def part_of(mask: Mask, rows: np.ndarray, columns: np.ndarray) -> Mask:
    if rows.all() and columns.all():
        return mask
    entries = entries_within(mask, rows, columns)
    ends = np.concatenate([[0], np.cumsum(entries)])[mask.indptr[1:][rows]]
    indices = (np.cumsum(columns) - 1)[mask.indices[entries]]
    return Mask.from_csr(np.concatenate([[0], ends]), indices, (int(rows.sum()), int(columns.sum())))


def _reads(mask: Mask, columns: np.ndarray) -> np.ndarray:
    """Whether each row keeps any of these columns."""
    if columns.all():
        return np.asarray(mask.row_lengths() > 0)
    return np.asarray(np.diff(np.concatenate([[0], np.cumsum(columns[mask.indices])])[mask.indptr]) > 0)


def _varying(chain: Chain, masks: dict[int, Mask]) -> list[np.ndarray]:
    """For each value, the channels that depend on the inputs."""
    varying: list[np.ndarray] = []
    nonzero: list[np.ndarray] = []
    for index, step in enumerate(chain.steps):
        if step.kind in _WHOLE:
            varies = differs = np.ones(step.width, dtype=bool)
        elif step.kind == "linear":
            varies, differs = (_reads(masks[index], flags[step.sources[0]]) for flags in (varying, nonzero))
        else:
            differs = (np.all if step.kind == "mul" else np.any)([nonzero[s] for s in step.sources], 0)
            varies = np.any([varying[source] for source in step.sources], 0) & differs
        varying.append(varies)
        nonzero.append(differs | step.has_bias)
    return varying


def _kept(chain: Chain, masks: dict[int, Mask]) -> list[np.ndarray]:
    """Values that are joined channel by channel share one array."""
    kept = [np.zeros(step.width, dtype=bool) for step in chain.steps]
    for index, step in enumerate(chain.steps):
        for source in step.sources[: {"linear": 0, "rotary": 1}.get(step.kind)]:
            kept = [kept[source] if own is kept[index] else own for own in kept]
    for index, step in enumerate(chain.steps):
        if step.kind in _WHOLE or index in chain.outputs:
            kept[index][:] = True
    varying, count = _varying(chain, masks), -1
    while count != (count := sum(int(own.sum()) for own in kept)):
        for index, mask in reversed(masks.items()):
            (source,) = chain.steps[index].sources
            if not kept[source].all():
                read = mask.indices[np.repeat(kept[index], mask.row_lengths())]
                kept[source] |= (np.bincount(read, minlength=mask.shape[1]) > 0) & varying[source]
            kept[source][0] |= not kept[source].any()  # no step is left with nothing to do
    return kept
