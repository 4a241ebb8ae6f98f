"""Rounds of pruning, distilling and judging, each aimed at the size that the last one's quality suggests."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from sparta_tune.optimizing.corpus import Corpus
from sparta_tune.optimizing.judge import Judge, Verdict
from sparta_tune.optimizing.prices import Prices, Rates
from sparta_tune.pruning.structure.allocation import Form, allocate
from sparta_tune.pruning.structure.anatomy import Anatomy
from sparta_tune.pruning.structure.cut import Cut
from sparta_tune.pruning.structure.sensing import sense
from sparta_tune.pruning.structure.shrinking import Shrinking
from sparta_tune.pruning.structure.sublayers import Sublayer
from sparta_tune.pruning.structure.training import Training

_MOST_ROUNDS, _MOST_STEPS = 7, 2500
_SENSING, _MOST_SENSED = 0.022, 32
"""The share of the time, and the batches, that a round's statistics may take."""
_TRAINING_OVER_THE_REST = 2.5
"""The least that is worth a round."""
_GROWTH = 1.3
"""The loss grows as this power of what is removed over what is left."""
_SPARE = 0.85
"""The share of the allowed loss that is aimed for."""
_NEARLY = 0.75
"""From this share of what was aimed for, more training may be enough."""
_KEPT_CUTS = 3


@dataclass
class Attempt:
    cut: Cut | None
    """None once it can no longer be chosen."""
    forms: dict[Sublayer, Form]
    price: float
    verdict: Verdict
    steps: int
    """Of training, since the dense model."""


@dataclass
class Search:
    anatomy: Anatomy
    corpus: Corpus
    judge: Judge
    rates: Rates
    rows: list[int]
    """The tokens of each of the sample's calls."""
    keep: float
    rounding: float
    """The loss that serving adds."""
    say: Callable[[str], None]
    attempts: list[Attempt] = field(default_factory=list)

    def __post_init__(self) -> None:
        own = self.anatomy
        self._training = Training(own.dense, own.answers, own.streams, self.corpus.training)
        self._prices: Prices | None = None
        self._judging = self.judge.seconds

    def run(self, deadline: float) -> None:
        """It starts no round that it does not expect to end by the `time.monotonic` deadline."""
        sensing, overhead = _SENSING * (deadline - time.monotonic()), 0.0
        base: Attempt | None = None
        price: float | None = _price((1 - self.keep) ** 0.5 * (7 if self.judge.has_metric else 4))
        for done in range(_MOST_ROUNDS):
            start = time.monotonic()
            if deadline - start < 1.5 * (overhead or self._judging + 4 * sensing):
                return
            cut = base.cut.copy() if base and base.cut else self.anatomy.whole()
            forms = base.forms if base and price is None else self._shrink(cut, base, price or 1, sensing)
            assert self._prices
            price = sum(self._prices(*each) for each in forms.items())
            overhead = max(time.monotonic() - start + self._judging, overhead / 2)
            left = deadline - time.monotonic() - self._judging
            later = min(_MOST_ROUNDS - done - 1, int(left / overhead / (1 + _TRAINING_OVER_THE_REST) - 0.3))
            seconds = (left - later * overhead) / (1 + later) * (0.6 if later > 2 and done < 2 else 1)
            self.say(f"distilling at {price:.0%} of the time")
            steps = self._training.train(cut, seconds, _MOST_STEPS) + (base.steps if base else 0)
            self.say(f"judging at {price:.0%} of the time")
            with cut.applied():
                self.attempts.append(Attempt(cut, forms, price, self.judge(), steps))
            self._judging = self.judge.seconds
            if not price and self.passing():
                return
            base, price = self._next(is_last=later <= 1)

    def passing(self) -> list[Attempt]:
        """The fastest first."""
        found = [one for one in self.attempts if one.cut and self.judge.quality(one.verdict) >= self.keep]
        return sorted(found, key=lambda one: (round(one.price, 3), one.verdict.loss))

    def room(self, attempt: Attempt) -> float:
        """How many times its loss could be, for it to pass with something to spare once it is served."""
        judge, loss = self.judge, attempt.verdict.loss
        allowance = attempt.verdict.measured - judge.quality(attempt.verdict) if not judge.has_metric else 0
        lost = max(1 - judge.quality(attempt.verdict), 1 - judge.trend(loss) + allowance)
        lost *= 1 + self.rounding / max(loss, self.rounding, 1e-12)
        return _SPARE * (1 - self.keep) / max(lost, 1e-9) if math.isfinite(lost) else 0.0

    def _next(self, is_last: bool) -> tuple[Attempt | None, float | None]:
        """What to start from, with None for the dense model, and what to aim at, with None for no pruning."""
        latest, passing = self.attempts[-1], self.passing()
        for attempt in self.attempts[:-1]:
            if not any(attempt is other for other in passing[: _KEPT_CUTS - 1]):
                attempt.cut = None
        room = self.room(latest)
        if (1 if is_last else _NEARLY) * _NEARLY <= room < 1:
            return latest, None
        removed = 1 / max(latest.price, 1e-3) - 1
        price = _price(max(removed, 0.02) * min(max(room, 0.05), 4) ** (1 / _GROWTH))
        if room >= 1:
            return latest, min(0.94 * latest.price, max(price, 0.55 * latest.price))
        base = next((one for one in passing if one.cut and one.price > latest.price), None)
        return base, min(
            price, math.sqrt(latest.price * (base.price if base else 1)) * (1 if base else 1.2), 0.98
        )

    def _shrink(self, cut: Cut, base: Attempt | None, price: float, seconds: float) -> dict[Sublayer, Form]:
        self.say(f"pruning to {price:.0%} of the time")
        own = self.anatomy
        moments, used = sense(cut, own.answers, self.corpus.calibration(), seconds, _MOST_SENSED)
        self._prices = self._prices or Prices(self.rates, own.sublayers, moments, self.rows)
        shrinking = Shrinking(cut, moments, base.forms if base else self._prices.unpruned)
        forms = {one: option.form for one, option in allocate(shrinking.options(self._prices), price).items()}
        shrinking.apply(forms)
        if base is None:  # later it would undo what training has learnt
            shrinking.refit(own.dense, own.streams, own.answers, used)
        return forms


def _price(removed_over_left: float) -> float:
    return min(0.97, 1 / (1 + removed_over_left))
