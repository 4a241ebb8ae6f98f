"""What each form of a sublayer costs, from the times of our own kernels at the sample's rows.

One feed-forward block of the model's size is tuned in each pattern and precision. A sublayer then costs that
block's fixed time, and its own multiply-adds at that block's rate.
"""

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.ops.chain import Chain, Step, stacked
from sparta_tune.pruning.structure.allocation import Form
from sparta_tune.pruning.structure.sensing import Moments
from sparta_tune.pruning.structure.shrinking import SPARSITIES
from sparta_tune.pruning.structure.sublayers import Sublayer, matrix
from sparta_tune.tuning import Tuner

_MOST_ROWS = 512
"""More take time in proportion."""
_ATTENTION = 4
"""What a multiply-add of attention costs, in those of a dense layer."""
Kind = tuple[int, float, str | None]
"""The last three fields of a `Form`."""


@dataclass(frozen=True)
class _Timing:
    rows: Sequence[float]
    times: Sequence[float]
    work: int
    """The multiply-adds of a row, had nothing been pruned."""

    def at(self, rows: float) -> float:
        return float(np.interp(rows, self.rows, self.times)) * max(1, rows / self.rows[-1])


class Rates:
    """With no kernel to time, as on a GPU, a price is a count of multiply-adds and nothing is made sparse."""

    def __init__(self, precisions: Sequence[str | None]) -> None:
        self._lowest, self._higher = precisions[0], precisions[1:]
        self._timings: dict[Kind, _Timing] = {}
        self._small: _Timing | None = None

    def measure(self, tuner: Tuner, sublayers: Sequence[Sublayer], rows: int, seconds: float) -> None:
        """As many kinds as there is time for, the likeliest first."""
        weight = max((matrix(sublayer.reader) for sublayer in sublayers), key=torch.Tensor.numel)
        deadline, dense = time.monotonic() + seconds, (0, 0.0, self._lowest)
        if not weight.is_cpu:
            return
        timed = functools.partial(_timed, tuner, weight, min(rows, _MOST_ROWS))
        if not ((whole := timed(dense, 1)) and (small := timed(dense, 8))) or small.work == whole.work:
            return
        self._timings[dense], self._small = whole, small
        sparse = [(run, level, self._lowest) for run in (4, 1) for level in (SPARSITIES[0], SPARSITIES[-1])]
        for kind in [*sparse, *((0, 0.0, precision) for precision in self._higher)]:
            if time.monotonic() < deadline and (timing := timed(kind, 2)):
                self._timings[kind] = timing

    @property
    def are_measured(self) -> bool:
        return self._small is not None

    @property
    def runs(self) -> list[int]:
        return [run for run in (4, 1) if sum(kind[0] == run for kind in self._timings) == 2]

    @property
    def precisions(self) -> list[str | None]:
        return [self._lowest, *(one for one in self._higher if (0, 0.0, one) in self._timings)]

    def fixed(self, rows: float) -> float:
        """The time of a sublayer with no width: its norm, its sum and rounding its input."""
        if self._small is None:
            return 0.0
        whole, small = self._timings[0, 0.0, self._lowest], self._small
        slope = (whole.at(rows) - small.at(rows)) / (whole.work - small.work)
        return min(max(0.0, small.at(rows) - slope * small.work), whole.at(rows) / 2)

    def rate(self, kind: Kind, rows: float) -> float:
        """The time of each multiply-add that a dense row would have."""
        if self._small is None:
            return rows

        def of(kind: Kind) -> float:
            timing = self._timings[kind]
            return max(timing.at(rows) - self.fixed(rows), timing.at(rows) / 10) / timing.work

        (run, sparsity, precision), ends = kind, (SPARSITIES[0], SPARSITIES[-1])
        own = of((0, 0.0, precision))
        if not run:
            return own
        sparse = np.interp(sparsity, ends, [of((run, level, self._lowest)) for level in ends])
        return float(sparse) * own / of((0, 0.0, self._lowest))


def _timed(tuner: Tuner, weight: torch.Tensor, rows: int, kind: Kind, narrower: int) -> _Timing | None:
    run, sparsity, precision = kind
    outer, inner = (max(4, size // 4 * 4) for size in (len(weight), weight.shape[1] // narrower))
    steps = (
        Step("input", outer),
        Step("linear", inner, (0,), True, True, precision=precision),
        Step("gelu", inner, (1,)),
        Step("linear", outer, (2,), True, True, precision=precision),
        Step("add", outer, (3, 0)),
        Step("layer_norm", outer, (4,), True, True, 1e-5),
    )
    chance, run = torch.Generator().manual_seed(0), run or 1
    masks = [
        Mask((torch.rand(outs, ins // run, generator=chance) >= sparsity).repeat_interleave(run, 1))
        for outs, ins in ((inner, outer), (outer, inner))
    ]
    problem = Problem(
        "chain", stacked(masks), weight.dtype, rows, Chain(steps, (5,)).params, False, precision
    )
    winner = tuner.solve(problem, weight.device, "a block for prices").winner
    if not (winner and winner.profile):
        return None
    at, times, _ = zip(*winner.profile, strict=True)
    return _Timing(at, times, 2 * outer * inner)


class Prices:
    """As shares of the time of all the unpruned sublayers. Each of the sample's calls counts alike."""

    def __init__(
        self,
        rates: Rates,
        sublayers: Sequence[Sublayer],
        moments: Mapping[nn.Module, Moments],
        rows: Sequence[int],
    ) -> None:
        self.runs, self.precisions = rates.runs, rates.precisions
        self._rate, self._fixed = functools.cache(rates.rate), functools.cache(rates.fixed)
        self._read = {layer: own.read / max(1, own.real) for layer, own in moments.items()}
        self._lengths = {sublayer: moments[sublayer.reader].length for sublayer in sublayers}
        self.unpruned = {one: Form(one.groups, precision=self.precisions[0]) for one in sublayers}
        self._totals = {n: sum(self._time(*each, n) for each in self.unpruned.items()) for n in rows}

    def __call__(self, sublayer: Sublayer, form: Form) -> float:
        shares = [self._time(sublayer, form, rows) / total for rows, total in self._totals.items()]
        return sum(shares) / len(shares)

    def _time(self, sublayer: Sublayer, form: Form, tokens: int) -> float:
        total, share = 0.0, form.groups / sublayer.groups
        for layer in sublayer.layers if share else ():
            rows = max(1.0, tokens * self._read[layer])
            total += share * matrix(layer).numel() * self._rate(form[1:], rows)
            total += self._fixed(rows) / 2
        if sublayer.size > 1:
            rows = max(1.0, tokens * self._read[sublayer.reader])
            work = 2 * self._lengths[sublayer] * sublayer.size * form.groups
            total += _ATTENTION * work * self._rate((0, 0.0, self.precisions[0]), rows)
        return total
