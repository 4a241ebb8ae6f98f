"""A stored winner whose family or config a later release has dropped."""

import dataclasses

import torch

from sparta_tune import load
from sparta_tune.store import Cache
from tests.model.winners import seed


def test_the_successor_of_a_dropped_family_keeps_its_precision():
    layer, x = torch.nn.Linear(64, 96).eval(), torch.randn(70, 64)
    layer.weight.data[::2] = 0
    expected = layer(x)
    seed(layer, x, precision="int8", family="block")
    for winner in list(Cache().winners()):
        Cache().put_winner(dataclasses.replace(winner, family="compact", config={}, binary=None, source=None))
    (entry,) = load(layer, x, precision="int8", strict=True).layers
    assert entry.kernel == "block" and entry.precision is None
    torch.testing.assert_close(layer(x), expected)
