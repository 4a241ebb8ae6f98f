"""`sparsify.prune`'s method "structured"."""

import functools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from sparta_tune.model.binding.progress import progress_bar
from sparta_tune.model.samples.sample import Sample
from sparta_tune.nn.foreign import is_conv1d
from sparta_tune.pruning.batches import evaluating, layer_by_layer, run
from sparta_tune.pruning.structure.allocation import Form, allocate
from sparta_tune.pruning.structure.anatomy import Anatomy
from sparta_tune.pruning.structure.answers import Answers, Batch
from sparta_tune.pruning.structure.cut import Cut
from sparta_tune.pruning.structure.sensing import sense
from sparta_tune.pruning.structure.shrinking import Shrinking
from sparta_tune.pruning.structure.sublayers import Sublayer, matrix


class _Weights:
    """Prices in weights, as shares of all the sublayers'."""

    def __init__(self, sublayers: Sequence[Sublayer]) -> None:
        self.runs: list[int] = []
        self.precisions: list[str | None] = [None]
        self._counts = {one: sum(matrix(layer).numel() for layer in one.layers) for one in sublayers}

    def __call__(self, sublayer: Sublayer, form: Form) -> float:
        return self._counts[sublayer] * form.groups / sublayer.groups / sum(self._counts.values())


def prune_structure(
    model: nn.Module,
    sparsity: float,
    allowed: Collection[nn.Module],
    samples: list[Sample],
    progress: bool | None,
) -> dict[str, Tensor]:
    batches = [Batch(functools.partial(_run, sample), sample.name) for sample in samples]
    with torch.inference_mode(False), evaluating(model), layer_by_layer(), progress_bar(progress) as bar:
        answers = Answers(model, batches[0])
        with torch.no_grad():
            answers.measure_spread([answers.of(batch) for batch in batches[:4]])
        own = Anatomy(answers, batches[0], allowed, is_exact=True)
        if not own.sublayers:
            raise ValueError(
                "the model has no heads or neurons to remove: no linear layer feeds just one other, "
                "as those of a transformer or an MLP do"
            )
        cut = own.whole()
        moments, used = sense(cut, own.answers, bar.track(batches, description="calibrating"))
        shrinking = Shrinking(cut, moments, {one: Form(one.groups) for one in own.sublayers})
        chosen = allocate(shrinking.options(_Weights(own.sublayers)), 1 - sparsity)
        shrinking.remove({one: option.form for one, option in chosen.items()})
        shrinking.refit(own.dense, own.streams, own.answers, used)
    if not all(tensor.isfinite().all() for part in cut.parts.values() for tensor in part.tensors):
        raise ValueError("the refitted weights hold NaN or infinity: check the calibration batches")
    original = own.whole()
    try:
        cut.write()
    except BaseException:
        original.write()
        raise
    return {own.names[layer]: _mask(cut, layer) for one in own.sublayers for layer in one.layers}


def _run(sample: Sample, model: nn.Module) -> object:
    try:
        return run(sample, torch.is_grad_enabled())
    except Exception as error:
        raise sample.rejection(error) from error


def _mask(cut: Cut, layer: nn.Module) -> Tensor:
    part, mask = cut.parts[layer], torch.zeros_like(matrix(layer), dtype=torch.bool)
    mask[part.rows[:, None], part.columns] = not any(layer in sublayer.layers for sublayer in cut.gone)
    return mask.T.contiguous() if is_conv1d(layer) else mask
