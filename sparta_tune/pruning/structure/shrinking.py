"""One round of pruning: what each sublayer could become, and making it so."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from sparta_tune.backends.cpu import release_freed_memory
from sparta_tune.pruning import solvers
from sparta_tune.pruning.structure import surgeon
from sparta_tune.pruning.structure.allocation import Form, Option
from sparta_tune.pruning.structure.answers import Answers, Batch
from sparta_tune.pruning.structure.cut import Cut
from sparta_tune.pruning.structure.sensing import Moments
from sparta_tune.pruning.structure.streams import Listener, Streams
from sparta_tune.pruning.structure.sublayers import Sublayer
from sparta_tune.sparsifiers.initialisers import topk
from sparta_tune.sparsifiers.shapers import Blocks

SPARSITIES = 0.6, 0.7, 0.8, 0.9
_TARGET_BYTES = 384 << 20
"""The most of the dense model's streams that a refit holds at once."""
_CAUTION = 3.0
"""A refit also follows the noise of the sublayers before it, so it is damped the more."""
_OF_SPARSITY = 2.0
"""A sparse layer trains at its dense size, so less of its error is mended in the same time."""
_LEAST_SAVING = 0.003
"""The share of the whole price that making a sublayer sparse must save."""
_OF_INT8 = {"int8": 1.0, "bfloat16": 0.01, None: 0.0}


class Prices(Protocol):
    runs: list[int]
    """The patterns that have a price, as in `Form`."""
    precisions: list[str | None]

    def __call__(self, sublayer: Sublayer, form: Form) -> float: ...


class Shrinking:
    """Made from the `moments` of `cut` as it is, which has the `forms`."""

    def __init__(self, cut: Cut, moments: dict[nn.Module, Moments], forms: Mapping[Sublayer, Form]) -> None:
        self._cut, self._moments, self._forms = cut, dict(moments), forms
        self._removals = {
            one: surgeon.removal(cut.parts[one.reader], moments[one.reader], one.size)
            for one in cut.sublayers
            if cut.kept(one) and moments[one.reader].read
        }

    def options(self, prices: Prices) -> dict[Sublayer, list[Option]]:
        return {sublayer: self._options(sublayer, prices) for sublayer in self._cut.sublayers}

    def _options(self, sublayer: Sublayer, prices: Prices) -> list[Option]:
        now = self._forms[sublayer]
        if sublayer not in self._removals:  # it is gone, or no answer shows what it is for
            return [Option(now, prices(sublayer, now), 0.0)]
        errors = self._removals[sublayer].errors
        pairs = [(self._cut.parts[layer], self._moments[layer]) for layer in sublayer.layers]
        thinning = {(now.run, now.sparsity): 0.0}
        if runs := [run for run in prices.runs if now.run in (0, run)]:
            sums = torch.stack([surgeon.sparsity_errors(*pair, runs, SPARSITIES) for pair in pairs]).sum(0)
            kinds = zip(itertools.product(runs, SPARSITIES), sums.flatten().tolist(), strict=True)
            thinning |= {kind: _OF_SPARSITY * error for kind, error in kinds if kind[1] > now.sparsity}
        rounding = sum(surgeon.int8_error(*pair) for pair in pairs)
        found = []
        for groups, kind, precision in itertools.product(errors, thinning, prices.precisions):
            form = Form(groups, *kind, precision) if groups else Form(0, precision=prices.precisions[0])
            rest = thinning[kind] + _OF_INT8[precision] * rounding if groups else 0.0
            price, as_it_is = prices(sublayer, form), form._replace(run=now.run, sparsity=now.sparsity)
            if form == as_it_is or not groups or prices(sublayer, as_it_is) - price > _LEAST_SAVING:
                found.append(Option(form, price, errors[groups] + rest))
        return found

    def remove(self, forms: Mapping[Sublayer, Form]) -> None:
        """Heads and neurons. Readers go last to first, as one may also write for the next."""
        for sublayer in reversed(self._removals):
            form, reader = forms[sublayer], self._cut.parts[sublayer.reader]
            moments = self._moments[sublayer.reader]
            if form.groups < self._cut.kept(sublayer):
                kept = self._removals[sublayer].order[: form.groups].sort().values
                columns = torch.arange(len(reader.columns), device=kept.device).view(-1, sublayer.size)[kept]
                columns = columns.flatten()
                weight, bias = surgeon.compensated(reader, moments, columns)
                keep = None if reader.keep is None or not form.groups else reader.keep[:, columns]
                self._cut.keep(sublayer, kept, weight if keep is None else weight * keep, bias)
                if keep is not None:
                    self._cut.parts[sublayer.reader] = replace(self._cut.parts[sublayer.reader], keep=keep)
                self._moments[sublayer.reader] = moments.of_inputs(columns)

    def thin(self, forms: Mapping[Sublayer, Form]) -> None:
        """After `remove` and any `refit`: make what is left sparse."""
        for sublayer in self._removals:
            for layer in sublayer.layers if forms[sublayer].run else ():
                self._thin(layer, forms[sublayer])

    def _thin(self, layer: nn.Module, form: Form) -> None:
        part = self._cut.parts[layer]
        run = form.run if part.weight.shape[1] % form.run == 0 else 1

        def select(score: Tensor) -> Tensor:
            return topk(score[0], form.sparsity, Blocks(1, run) if run > 1 else None)[None]

        if part.keep is None or part.keep.float().mean() > 1.01 - form.sparsity:
            weight, mask = solvers.sparsegpt(
                part.weight.detach()[None], self._moments[layer].gram[None], select
            )
            self._cut.parts[layer] = replace(part, weight=(weight * mask)[0], keep=mask[0])

    def refit(self, dense: Cut, streams: Streams, answers: Answers, batches: Sequence[Batch]) -> None:
        """After `remove`: fit each reader to the dense stream, which also mends the drift of those before."""
        cut, targets = self._cut, dict[Sublayer, list[Tensor]]()
        left = [one for one in self._removals if cut.parts[one.reader].keep is None or not cut.kept(one)]

        def remember(sublayer: Sublayer, x: Tensor, stream: Tensor) -> None:
            targets.setdefault(sublayer, []).append(stream.to(dense.dtype or stream.dtype, copy=True))

        while left:
            release_freed_memory()
            tokens = sum(map(len, self._moments[left[0].reader].token_weights))
            count = max(1, _TARGET_BYTES // (tokens * dense.parts[left[0].reader].weight[:, 0].nbytes))
            some, left = left[:count], left[count:]
            for batch in batches:
                _run_until(some[-1], functools.partial(answers.of, batch), dense, streams, some, remember)
            for sublayer in some:
                self._refit(sublayer, targets.pop(sublayer), streams, answers, batches)
                release_freed_memory()

    def _refit(
        self,
        sublayer: Sublayer,
        targets: list[Tensor],
        streams: Streams,
        answers: Answers,
        batches: Sequence[Batch],
    ) -> None:
        cut, reader = self._cut, sublayer.reader
        part, moments = cut.parts[reader], self._moments[reader]
        products = torch.zeros_like(part.weight)
        mean = part.weight.new_zeros(len(part.weight))
        fresh = Moments()
        for batch, target, weights in zip(batches, targets, moments.token_weights, strict=True):
            run = functools.partial(answers.of, batch)
            x, stream = _run_until(sublayer, run, cut, streams, [sublayer], lambda *_: None)
            miss = cut.own(reader, target, "rows").to(mean) - cut.own(reader, stream, "rows")
            x, miss = (
                t.reshape(-1, t.shape[-1])[weights > 0].to(mean)
                for t in (cut.own(reader, x, "columns"), miss)
            )
            weights = weights[weights > 0]
            fresh.add_inputs(x, weights)
            products += (miss.T * weights) @ x
            mean += weights @ miss
        products, mean = (sums / moments.weight.clamp(min=1e-30) for sums in (products, mean))
        has_bias = part.bias is not None
        change = surgeon.solved(
            fresh.hessian(has_bias, _CAUTION), products - has_bias * torch.outer(mean, fresh.mean)
        )
        change *= bool(cut.kept(sublayer))
        bias = None if part.bias is None else part.bias + mean - change @ fresh.mean
        cut.parts[reader] = replace(part, weight=part.weight + change, bias=bias)


class _Reached(BaseException):
    """Ends a run. No model's own code catches it."""


def _run_until(
    last: Sublayer,
    run: Callable[[], object],
    cut: Cut,
    streams: Streams,
    watched: list[Sublayer],
    listener: Listener,
) -> list[Tensor]:
    """The input of that sublayer's reader, and its stream."""
    found: list[Tensor] = []

    def listen(sublayer: Sublayer, x: Tensor, stream: Tensor) -> None:
        listener(sublayer, x, stream)
        if sublayer is last:
            found.extend([x, stream])
            raise _Reached

    with contextlib.suppress(_Reached), torch.no_grad(), cut.applied(), streams.watching(watched, listen):
        run()
    return found
