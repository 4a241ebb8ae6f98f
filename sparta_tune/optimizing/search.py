"""Pruning and distilling in turn, as the latest model's quality calls for."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from sparta_tune.backends.cpu import release_freed_memory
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

_MOST_ROUNDS, _MOST_STEPS = 12, 2500
_SENSING, _MOST_SENSED = 0.045, 40
"""The share of the time, and the batches, that the statistics for one pruning may take."""
_TRAINING = 0.22
"""The share of the time for one spell of training."""
_GROWTH = 1.2
"""The loss grows as this power of what is removed over what is left."""
_SPARE = 0.9
"""The share of the allowed loss that is aimed for."""
_HOPE = 2.5
"""The most that one spell of training divides a loss of quality by."""
_LARGE_LOSS = 0.15
"""With less, steps are shorter, or their noise would add more loss than they take away."""


@dataclass(eq=False)
class Attempt:
    cut: Cut | None
    """None once it can no longer be chosen."""
    forms: dict[Sublayer, Form]
    price: float
    verdict: Verdict
    steps: int
    """Of training, since the dense model."""
    spells: int = 0
    """Of training, since it was last pruned."""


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
    deadline: float
    """By `time.monotonic`. No round starts that is not expected to end by then."""
    attempts: list[Attempt] = field(default_factory=list)

    def __post_init__(self) -> None:
        own, self._span = self.anatomy, self._left
        self._training = Training(own.dense, own.answers, own.streams, self.corpus.training)
        self._prices: Prices | None = None
        self._pruning = 0.0
        """How long the latest took, with its verdict."""
        self._caution = 1.0
        self._gain = 1.2
        """What the latest training of a newly pruned model divided its loss by."""

    def run(self) -> None:
        allowed = (1 - self.keep) ** 0.5  # the first may be the only one, so it is more careful than bold
        latest = self._pruned(
            None, _price(min(10 * allowed, 1.7) if self.judge.has_metric else min(4 * allowed, 0.6))
        )
        for rounds in reversed(range(_MOST_ROUNDS - 1)):
            passing, room = self.passing(), self.room(latest)
            for attempt in self.attempts:
                attempt.cut = attempt.cut if attempt in (latest, *passing[:1], *self._safe()[:2]) else None
            release_freed_memory()
            can_prune = self._left > self._pruning
            will_train = rounds > 0 and self._left > self._pruning + _TRAINING * self._span / 2
            removed = max(0.02, 1 / max(latest.price, 1e-3) - 1)
            price = _price(removed * min(max(room * self._gain**will_train, 0.05), 6) ** (1 / _GROWTH))
            if room >= 1:
                if not (can_prune and latest.price and (will_train or price < 0.97 * latest.price)):
                    return
                latest = self._pruned(latest, min(0.96 * latest.price, max(price, 0.5 * latest.price)))
            elif room * _HOPE ** (0.4**latest.spells) >= 1 or not can_prune:
                if self._left < 2 * self.judge.seconds or latest.spells > 3:
                    return
                latest = self._trained(latest)
            else:
                base = next((one for one in passing if one.cut and one.price > latest.price), None)
                top = base.price if base else 1.0
                latest.cut = latest.cut if latest in passing else None
                latest = self._pruned(base, min(price, (latest.price + 2 * top) / 3))

    def passing(self) -> list[Attempt]:
        """The fastest first."""
        found = [one for one in self.attempts if one.cut and self.judge.quality(one.verdict) >= self.keep]
        return sorted(found, key=lambda one: (round(one.price, 3), one.verdict.loss))

    def finalists(self) -> list[Attempt]:
        """The fastest that passes, and if that is only just, the fastest that has something to spare."""
        passing = self.passing()
        return list(dict.fromkeys([*passing[:1], *(self._safe()[:1] or passing[1:2])]))

    def _safe(self) -> list[Attempt]:
        return [one for one in self.passing() if self.room(one) >= 1]

    def room(self, attempt: Attempt) -> float:
        """How many times its loss could be, for it to pass with something to spare once it is served."""
        judge, verdict = self.judge, attempt.verdict
        lost = 1 - judge.quality(verdict)
        lost *= 1 + self.rounding / max(verdict.loss, self.rounding)
        return _SPARE * (1 - self.keep) / max(lost, 1e-9) if math.isfinite(verdict.loss) else 0.0

    @property
    def _left(self) -> float:
        return self.deadline - time.monotonic()

    def _pruned(self, base: Attempt | None, price: float) -> Attempt:
        """None is the dense model."""
        self.say(f"pruning to {price:.0%} of the time")
        own, start = self.anatomy, time.monotonic()
        cut, steps = (base.cut.copy(), base.steps) if base and base.cut else (own.whole(), 0)
        moments, used = sense(
            cut, own.answers, self.corpus.calibration(), _SENSING * self._span, _MOST_SENSED
        )
        sensing = time.monotonic() - start
        prices = self._prices = self._prices or Prices(self.rates, own.sublayers, moments, self.rows)
        shrinking = Shrinking(cut, moments, base.forms if base else prices.unpruned)
        del moments
        forms = {one: option.form for one, option in allocate(shrinking.options(prices), price).items()}
        shrinking.remove(forms)
        if not steps and self._left > sensing + self.judge.seconds:  # it would undo what training has learnt
            shrinking.refit(own.dense, own.streams, own.answers, used)
        shrinking.thin(forms)
        attempt = self._judged(cut, forms, steps, 0)
        self._pruning = time.monotonic() - start
        return attempt

    def _trained(self, base: Attempt) -> Attempt:
        """Where that does harm, it is `base` again, and later steps are shorter."""
        assert base.cut
        self.say(f"distilling at {base.price:.0%} of the time")
        cut, left, spell = base.cut.copy(), self._left - self.judge.seconds, _TRAINING * self._span
        seconds = spell if left > 1.5 * spell + self._pruning else left
        share = self._caution * min(1, base.verdict.loss / _LARGE_LOSS) ** 0.5
        steps = self._training.train(cut, seconds, _MOST_STEPS, share)
        attempt = self._judged(cut, base.forms, base.steps + steps, base.spells + 1)
        gain = base.verdict.loss / attempt.verdict.loss
        self._gain = self._gain if base.spells else min(max(gain, 1.0), 1.5)
        if gain > 0.95:
            return attempt
        self._caution /= 3
        base.spells += 1
        return base

    def _judged(self, cut: Cut, forms: dict[Sublayer, Form], steps: int, spells: int) -> Attempt:
        assert self._prices
        price = sum(self._prices(*each) for each in forms.items())
        self.say(f"judging at {price:.0%} of the time")
        with cut.applied():
            self.attempts.append(Attempt(cut, forms, price, self.judge(), steps, spells))
        return self.attempts[-1]


def _price(removed_over_left: float) -> float:
    return min(0.97, 1 / (1 + removed_over_left))
