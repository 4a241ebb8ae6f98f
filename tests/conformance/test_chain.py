"""Propagation, and each kind of product in the fused kernel."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparta_tune.backends import open_device
from sparta_tune.families import families
from sparta_tune.kernels.cpu.product.kinds import KINDS
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem, all_ops
from sparta_tune.ops.chain import ACTIVATIONS, Chain, Step, stacked
from sparta_tune.ops.propagation import shrunk
from sparta_tune.tuning.check import Check, WrongResult
from tests.conformance.cases_chain import block
from tests.conformance.harness import check, kernel_for

FAMILIES = families("chain", "cpu")


def gated(masks, biases):
    (hidden, width), outs = masks[0].shape, masks[2].shape[0]
    steps = [Step("input", width), *(Step("linear", hidden, (0,), True, bias) for bias in biases[:2])]
    steps += [
        Step("silu", hidden, (1,)),
        Step("mul", hidden, (3, 2)),
        Step("linear", outs, (4,), True, biases[2]),
    ]
    return Chain(tuple(steps), (5,)), stacked([Mask(mask) for mask in masks])


@pytest.mark.parametrize(("bias", "kept"), [(True, [0, 3]), (False, [3])])
def test_constant_and_unread_channels_are_dropped(bias, kept):
    gate, up, down = np.ones((4, 3), bool), np.ones((4, 3), bool), np.ones((2, 4), bool)
    gate[:2] = up[1] = down[:, 2] = False  # a gate that is zero makes channel 0 constant too
    assert np.flatnonzero(shrunk(*gated([gate, up, down], [bias] * 3)).kept[4]).tolist() == kept


@given(st.integers(0, 1 << 30), st.lists(st.booleans(), min_size=3, max_size=3))
def test_a_shrunk_chain_computes_what_the_whole_does(seed, biases):
    chance = np.random.default_rng(seed)
    masks = [chance.random(shape) < chance.random() / 2 for shape in [(9, 4), (9, 4), (3, 9)]]
    chain, mask = gated(masks, biases)
    config = {"vectors": 1, "parts": 1, "piece": 768, "depth": 192, "kinds": "000"}
    check(
        FAMILIES["panels"], Problem("chain", mask, torch.float32, 5, chain.params), config, open_device("cpu")
    )


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_each_kind_is_right_alone_and_in_a_team(kind):
    device, family = open_device("cpu"), FAMILIES["_".join(filter(None, ["panels", kind.precision]))]
    if not device.isa.has(*kind.form.instructions):
        pytest.skip("this CPU lacks its instructions")
    chain, mask = block(Mask(np.random.default_rng(0).random((131, 75)) < 0.2), "gelu", "int8")
    config = {"vectors": 4, "parts": 2, "piece": 48, "depth": 16, "kinds": kind.code * 3}
    problem = Problem("chain", mask, torch.float32, 40, chain.params, precision="int8")
    plan = family.plan(problem, config, device, kernel_for(device, family.source(problem, config, device)))
    threads = torch.get_num_threads()
    try:
        for count, rows in [(1, 43), (3, 13), (5, 100), (2, 301)]:
            torch.set_num_threads(count)
            sized = dataclasses.replace(problem, rows=rows)
            gate = Check(sized, all_ops()["chain"].sample(sized, torch.Generator().manual_seed(rows)))
            gate(lambda empty, values, *x: plan.run(empty, plan.pack(values), *x), family, config)
    finally:
        torch.set_num_threads(threads)
    with pytest.raises(WrongResult):  # far less than rounding to int8 costs
        gate(lambda e, values, *x: [y * 1.0002 for y in plan.run(e, plan.pack(values), *x)], family, config)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_right_over_the_whole_range(name):
    steps = Step("input", 1), Step("linear", 1, (0,), True), Step(name, 1, (1,))
    problem = Problem("chain", Mask([[True]]), torch.float32, 64, Chain(steps, (2,)).params)
    device, family = open_device("cpu"), FAMILIES["panels"]
    config = {"vectors": 4, "parts": 1, "piece": 768, "depth": 192, "kinds": "0"}
    plan = family.plan(problem, config, device, kernel_for(device, family.source(problem, config, device)))
    sizes = torch.cat([torch.linspace(0, 12, 2000), torch.logspace(-20, 12, 200)])
    x = torch.cat([sizes, -sizes])[:, None]
    (found,) = plan.run(torch.empty, plan.pack(torch.ones(1)), x)
    assert (
        (found - ACTIVATIONS[name](x.double())).abs() <= 2e-6 * x.abs().clamp(max=found.abs() + 0.2)
    ).all()
