"""Runs any family on any device against float64. Each `cases_<op>.py` here gives `problems(dtype)`."""

import dataclasses
import importlib
import random

import torch
from torch.utils._pytree import tree_leaves

from sparta_tune.masks import Mask
from sparta_tune.ops import all_ops, mismatch

_KERNELS = {}


def problems(op, dtype):
    return importlib.import_module(f"tests.conformance.cases_{op}").problems(dtype)


def awkward_masks(seed=0):
    """Named 2-D masks whose sizes and patterns trip up tiled kernels."""
    generator = torch.Generator().manual_seed(seed)

    def scattered(rows, columns, density):
        return torch.rand(rows, columns, generator=generator) < density

    empty_edges = scattered(48, 48, 0.3)
    empty_edges[[0, 20, -1]] = False
    empty_edges[:, [0, -1]] = False
    one_long_row = scattered(37, 401, 0.02)
    one_long_row[5] = True
    dead_neurons = scattered(70, 1, 0.5) & scattered(1, 50, 0.5)
    blocks = scattered(8, 12, 0.3).repeat_interleave(16, 0).repeat_interleave(16, 1)
    masks = {
        "one_entry": torch.ones(1, 1, dtype=torch.bool),
        "one_row": scattered(1, 17, 0.5),
        "one_column": scattered(17, 1, 0.5),
        "primes": scattered(131, 211, 0.1),
        "empty_edges": empty_edges,
        "all_false": torch.zeros(17, 48, dtype=torch.bool),
        "all_true": torch.ones(48, 17, dtype=torch.bool),
        "one_long_row": one_long_row,
        "dead_neurons": dead_neurons,
        "blocks": blocks,
        "shifted_blocks": blocks[3:-2, 5:-1],
    }
    return {name: Mask(mask) for name, mask in masks.items()}


def nan_empty(shape, **options):
    return torch.full(shape, torch.nan, **options)


def kernel_for(device, source):
    if source is None:
        return None
    key = (type(device), device.target, source.digest)
    if key not in _KERNELS:
        _KERNELS[key] = device.load(device.compile(source))
    return _KERNELS[key]


def some_configs(family, problem, device, most=None):
    """The family's configs, or a seeded sample of `most` of them."""
    configs = list(family.configs(problem, device))
    if most is None or len(configs) <= most:
        return configs
    return random.Random(problem.mask.digest).sample(configs, most)


def check(family, problem, config, device, rows=(), empty=nan_empty, edit=lambda operands: operands):
    """Asserts that one plan is right at the problem's rows and at `rows`, and changes no operand."""
    op = all_ops()[problem.op]
    work = family.work(problem, config, device)
    assert 0 < device.estimate(work, problem.dtype) < float("inf"), (family.name, config, work)
    plan = family.plan(problem, config, device, kernel_for(device, family.source(problem, config, device)))
    for count in (problem.rows, *rows):
        sized = dataclasses.replace(problem, rows=count)
        operands = edit(op.sample(sized, torch.Generator(device.torch_device).manual_seed(count)))
        before = [(t, t.clone()) for t in tree_leaves(operands) if isinstance(t, torch.Tensor)]
        first = plan.pack(operands[0]) if op.packs_first else operands[0]
        found = plan.run(empty, first, *operands[1:])
        error = mismatch(sized, found, family.reference(sized, config, operands), family.tolerance(sized))
        assert error is None, f"{family.name} {config} on {sized}: {error}"
        for tensor, copy in before:
            torch.testing.assert_close(tensor, copy, rtol=0, atol=0, equal_nan=True)
