"""`prune`: from a dense model to zeroed weights and their masks, with or without calibration data."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.model.binding.progress import progress_bar
from sparta_tune.model.samples.sample import Sample
from sparta_tune.pruning import solvers, targets
from sparta_tune.pruning.batches import evaluating, require_batches
from sparta_tune.pruning.inputs import group_count, require_supported
from sparta_tune.pruning.statistics import Statistics
from sparta_tune.pruning.structure.one_shot import prune_structure
from sparta_tune.pruning.targets import Target, Types
from sparta_tune.sparsifiers.checks import computable, proportion, require_values
from sparta_tune.sparsifiers.initialisers import InitMethod, Sparsity, make_init_method, topk
from sparta_tune.sparsifiers.shapers import ScoreShaper, Shaped

METHODS = ("wanda", "sparsegpt", "structured")
_NAMES = "'wanda', 'sparsegpt' and 'structured'"


def prune(
    model: nn.Module,
    sparsity: Sparsity,
    method: str | InitMethod = "topk",
    score_shaper: ScoreShaper | None = None,
    *,
    types: Types | None = None,
    exclude: str | Iterable[str] = (),
    calibration: Iterable[Any] | None = None,
    progress: bool | None = None,
) -> dict[str, Tensor]:
    """Zero weights in place, layer by layer, and return `{name: mask}` for `tune(masks=...)`.

    Args:
        method: A mask initialiser or its name, "wanda", or "sparsegpt", which also adjusts the kept weights.
            "structured" removes whole heads, neurons and sublayers, and the more where they matter less.
        score_shaper: Which weights compete. It sees each as `(out, in)`; masks have the stored shape.
        types: By default `nn.Linear`, Hugging Face's `Conv1D` and `nn.MultiheadAttention`, whose masks are
            named like `"<name>.in_proj_weight"`.
        exclude: Module names or glob patterns, which cover their children. Weights tied to an embedding or
            to an excluded layer are left alone too.
        calibration: For the last three methods: batches, each in a form that `tune` takes as
            `sample_inputs`. A layer that they never reach stays dense, with a warning.
        progress: Show a bar while calibrating. By default, one shows on a terminal and in a notebook.

    It warns where most weights are in layers of other types. After an error or Ctrl-C, no weight has changed.
    """
    if method not in METHODS:
        try:
            make_init_method(method)
        except ValueError as error:
            raise ValueError(f"{error}. With calibration, there are also {_NAMES}") from None
        if calibration is not None:
            raise ValueError(f"calibration is for the methods {_NAMES}, not {method!r}")
        return targets.prune(model, sparsity, method, score_shaper, types=types, exclude=exclude)
    proportion(sparsity, "sparsity")
    if calibration is None:
        raise ValueError(
            f"method {method!r} needs calibration: a list of batches like the model's real inputs"
        )
    require_batches(calibration, "calibration")
    samples = [Sample(model, batch, f"calibration batch {index}") for index, batch in enumerate(calibration)]
    if not samples:
        raise ValueError("calibration has no batches; an iterator gives its own only once")
    if method == "structured":
        if score_shaper is not None:
            raise ValueError(
                "the method 'structured' removes whole heads and neurons, so it takes no score_shaper"
            )
        allowed = {target.module for target in targets.find_targets(model, types, exclude, "exclude them")}
        return prune_structure(model, float(proportion(sparsity, "sparsity")), allowed, samples, progress)
    return _calibrated(model, sparsity, method == "wanda", score_shaper, types, exclude, samples, progress)


def _calibrated(
    model: nn.Module,
    sparsity: Sparsity,
    is_wanda: bool,
    score_shaper: ScoreShaper | None,
    types: Types | None,
    exclude: str | Iterable[str],
    samples: list[Sample],
    progress: bool | None,
) -> dict[str, Tensor]:
    advice = "exclude them, or give them as types, with no calibration unless they are convolutions"
    owners = targets.find_targets(model, types, exclude, advice)
    for target in owners:
        _check(target, sparsity, score_shaper)
    if not owners:
        return {}

    shaper = score_shaper or (_each_row if is_wanda else None)
    statistics, masks = Statistics(model, owners, diagonal=is_wanda), {}
    with _undoable() as write, torch.no_grad(), progress_bar(progress) as bar, evaluating(model):
        for sample in bar.track(samples, description="calibrating"):
            statistics.trace(sample)
        stages = statistics.stages()
        _report_unreached(owners, {owners[target] for stage in stages.values() for target in stage})
        for block, stage in bar.track(stages.items(), description="pruning"):
            sums = statistics.sums(block, stage)
            for owner in dict.fromkeys(owners[target] for target in stage):
                with owner.named_in_errors(), torch.autocast(owner.weight.device.type, enabled=False):
                    values, masks[owner] = _solve(owner, sums.pop(owner, None), sparsity, shaper)
                write(owner, values)
    return {target.name: masks[owner] for target, owner in owners.items() if owner in masks}


def _each_row(score: Tensor) -> Shaped:
    return score, lambda mask: mask


def _check(target: Target, sparsity: Sparsity, shaper: ScoreShaper | None) -> None:
    """Whatever can be refused before the minutes of work."""
    with target.named_in_errors():
        require_supported(target)
        require_values(target.matrix(), "weight", finite=True)
    if shaper is not None:
        targets.mask_of(target, topk, 0.0, shaper)


def _report_unreached(owners: dict[Target, Target], reached: set[Target]) -> None:
    missed = ", ".join(repr(target.name) for target, owner in owners.items() if owner not in reached)
    if not reached:
        raise ValueError(f"the calibration batches reach none of the layers to prune: {missed:.300}")
    if missed:
        warnings.warn(
            f"these layers stay dense, as no calibration batch reaches them: {missed}", stacklevel=4
        )


def _solve(
    target: Target, sums: Tensor | None, sparsity: Sparsity, shaper: ScoreShaper | None
) -> tuple[Tensor, Tensor]:
    """The new weight and its mask, as they are stored."""
    matrix = computable(target.matrix())

    def select(score: Tensor) -> Tensor:
        return topk(score.reshape(matrix.shape), sparsity, shaper).reshape(score.shape)

    weight = matrix.unflatten(0, (group_count(target), -1))
    if sums is None:
        mask = select(weight)
    else:
        require_values(sums, "the sum over its inputs", finite=True)
        weight = weight.to(sums.dtype)
        if sums.ndim == 2:
            mask = solvers.wanda(weight, sums, select)
        else:
            weight, mask = solvers.sparsegpt(weight, sums.triu() + sums.triu(1).mT, select)
    values = weight.where(mask, 0).to(target.weight.dtype)
    require_values(values, "its new weight", finite=True)
    return target.stored(values), target.stored(mask)


@contextlib.contextmanager
def _undoable() -> Iterator[Callable[[Target, Tensor], None]]:
    """Writes that any exception undoes. The old weights wait on disk, as they are as large as the model."""
    with tempfile.TemporaryDirectory(prefix="sparta_tune-") as folder:
        saved: dict[Target, Path] = {}

        def write(target: Target, values: Tensor) -> None:
            path = Path(folder, str(len(saved)))
            torch.save(target.weight.detach().clone(), path)
            saved[target] = path
            target.write(values)

        try:
            yield write
        except BaseException:
            for target, path in saved.items():
                target.write(torch.load(path))
            raise
