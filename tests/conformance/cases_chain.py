import itertools

import numpy as np

from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.ops.chain import ACTIVATIONS, Chain, Step, stacked
from tests.conformance.harness import awkward_masks


def block(mask, activation, precision, bias=True):
    """Every kind of step: a gated MLP between norms, whose first layer has `mask`."""
    (hidden, width), chance = mask.shape, np.random.default_rng(mask.nnz)
    steps = [
        Step("input", width),
        Step("input", 37),
        Step("rms_norm", width, (0,), True, False, 1e-3),
        Step("linear", hidden, (2,), True, bias, precision=precision),
        Step(activation, hidden, (3,)),
        Step("linear", hidden, (2,), True, bias, precision=precision),
        Step("mul", hidden, (4, 5)),
        Step("linear", 37, (6,), True, bias, precision=precision),
        Step("affine", 37, (7,), True, bias, 0.5),
        Step("add", 37, (8, 1)),
        Step("layer_norm", 37, (9,), bias, bias, 1e-5),
    ]
    density = max(0.1, 1 - mask.sparsity)
    others = [Mask(chance.random(shape) < density) for shape in [(hidden, width), (37, hidden)]]
    return Chain(tuple(steps), (9, 10)), stacked([mask, *others])


def turned(dim, heads):
    """A dense layer whose heads are rotated."""
    steps = [Step("input", width) for width in (45, dim, dim)]
    steps += [
        Step("linear", dim * heads, (0,), True, True, precision="int8"),
        Step("rotary", dim * heads, (3, 1, 2)),
    ]
    return Chain(tuple(steps), (4,)), Mask(np.ones((dim * heads, 45), bool))


def problems(dtype):
    rows, activations = itertools.cycle([67, 131, 3, 200, 30]), itertools.cycle(ACTIVATIONS)
    found = []
    for number, mask in enumerate(awkward_masks().values()):
        chain, whole = block(
            mask, next(activations), "bfloat16" if number % 3 == 0 else "int8", number % 2 == 0
        )
        found.append(Problem("chain", whole, dtype, next(rows), chain.params, precision="int8"))
    for dim, heads, count in [(12, 5, 3), (64, 7, 21), (2, 1, 70)]:
        chain, mask = turned(dim, heads)
        found.append(Problem("chain", mask, dtype, count, chain.params, precision="int8"))
    return found
