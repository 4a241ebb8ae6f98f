"""All that is learnt of a model from one batch, before anything is pruned."""

import functools
from collections.abc import Collection

import torch
from torch import nn

from sparta_tune.pruning.batches import has_bfloat16
from sparta_tune.pruning.structure.answers import Answers, Batch
from sparta_tune.pruning.structure.cut import Cut
from sparta_tune.pruning.structure.streams import Streams
from sparta_tune.pruning.structure.sublayers import find_sublayers, linear_layers


class Anatomy:
    """Only `allowed` layers may change. The model is in eval mode, and runs layer by layer.

    Unless it `is_exact`, products are computed in bfloat16 where that is faster.
    """

    def __init__(
        self, answers: Answers, batch: Batch, allowed: Collection[nn.Module], is_exact: bool = False
    ) -> None:
        self.answers, model = answers, answers.model
        self.names = linear_layers(model)
        layers = [layer for layer in self.names if layer in allowed]
        self.sublayers = find_sublayers(model, functools.partial(batch.run, model), layers)
        weight = next(model.parameters(), torch.zeros(()))
        is_fast = not is_exact and weight.dtype is not torch.float64 and has_bfloat16(weight.device)
        layers = list(dict.fromkeys(layer for sublayer in self.sublayers for layer in sublayer.layers))
        self.dense = Cut(self.sublayers, layers, torch.bfloat16 if is_fast else None)
        self.dense.find_narrow(functools.partial(answers.of, batch))
        self.dense = self.dense.copy(lambda tensor: tensor.to(self.dense.dtype or tensor.dtype))
        """The model as it is, in the type that it is fastest in."""
        with torch.no_grad():
            self.streams = Streams(self.sublayers, functools.partial(batch.run, model))

    def whole(self) -> Cut:
        """The model as it is, to be pruned."""
        return self.dense.renewed()

    @property
    def left_alone(self) -> list[str]:
        """The linear layers that are in no sublayer."""
        inside = {layer for sublayer in self.sublayers for layer in sublayer.layers}
        return [name for layer, name in self.names.items() if layer not in inside]
