"""The real aarch64 objects, in an emulator, and what their inner loops are made of."""

import dataclasses
import re

import numpy as np
import pytest
import torch

from sparta_tune.families import families
from sparta_tune.kernels.cpu.product.formats import ACROSS, BLOCKS
from sparta_tune.kernels.cpu.product.forms import PAIRS, QUADS
from sparta_tune.kernels.cpu.product.kinds import Kind
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.ops.chain import Chain, Step
from tests.conformance.aarch64 import emulated
from tests.conformance.cases_chain import block
from tests.conformance.harness import check, problems, some_configs
from tests.conformance.test_instruction_sets import COMPILED, compiler, widest

MULTIPLY_ADDS = {"sdot": 16, "smmla": 32}


@pytest.mark.parametrize(("op", "name"), COMPILED)
def test_each_family_is_right_on_every_case_that_one_binary_serves(op, name):
    device = emulated("neon+dot")
    family, problem, config = widest(op, name, device)
    check(family, problem, config, device, rows=(1,))
    source = family.source(problem, config, device)
    for other in problems(op, torch.float32):
        configs = some_configs(family, other, device, most=12)
        for config in [own for own in configs if family.source(other, own, device) == source][:1]:
            check(family, other, config, device)


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("neon", Kind(QUADS, BLOCKS)),
        ("neon+dot", Kind(QUADS, ACROSS)),
        ("neon+dot+i8mm", Kind(QUADS, BLOCKS)),
        ("neon+bf16", Kind(PAIRS, BLOCKS)),
    ],
    ids=str,
)
def test_each_product_instruction_is_right_in_a_chain(target, kind):
    chain, mask = block(Mask(np.random.default_rng(0).random((23, 29)) < 0.4), "gelu", "int8")
    config = {"vectors": 4, "parts": 2, "piece": 48, "depth": 16, "kinds": kind.code * 3}
    problem, device = (
        Problem("chain", mask, torch.float32, 15, chain.params, precision="int8"),
        emulated(target),
    )
    family = families("chain", "cpu")[f"panels_{kind.precision}"]
    assert family.source(problem, config, device).features == device.features
    check(family, problem, config, device, rows=(2,))


@pytest.mark.parametrize(
    ("target", "dtype", "storage"),
    [
        ("neon+dot", torch.float32, "int8"),
        ("neon", torch.bfloat16, "bfloat16"),
        ("neon+bf16", torch.bfloat16, "bfloat16"),
    ],
)
def test_bitmaps_are_spread_by_table(target, dtype, storage):
    device, family = emulated(target), families("bitmap_spmm", "cpu")["in_place"]
    problem = next(
        p for p in problems("bitmap_spmm", dtype) if (p["storage"], p.mask.shape) == (storage, (48, 48))
    )
    config = next(iter(family.configs(problem, device)))
    check(family, dataclasses.replace(problem, rows=1), config, device, rows=(9,))


def best_loop(source, device):
    """The most multiply-adds for each instruction, in any loop that has no other inside it."""
    assembly = compiler.build(source, device.isa).inspect_source("asm")
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?\t.*\1)$", assembly, re.MULTILINE)
    bodies = [re.findall(r"^\t([a-z]\S*)", body, re.MULTILINE) for _, body in loops]
    return max(sum(MULTIPLY_ADDS.get(name, 0) for name in body) / len(body) for body in bodies)


@pytest.mark.parametrize(
    ("target", "op", "name", "rows", "least"),
    [
        ("neon+dot", "chain", "panels_int8", 512, 10),
        ("neon+dot+i8mm", "chain", "panels_int8", 512, 12),
        ("neon+dot", "chain", "panels_int8", 12, 10),
        ("neon+dot", "spmm", "dense_int8", 64, 10),
    ],
)
def test_dense_int8_spends_its_instructions_on_products(target, op, name, rows, least):
    chain = Chain((Step("input", 256), Step("linear", 256, (0,), True, precision="int8")), (1,))
    params, device, family = chain.params * (op == "chain"), emulated(target), families(op, "cpu")[name]
    problem = Problem(op, Mask(np.ones((256, 256), bool)), torch.float32, rows, params, precision="int8")
    config = next(iter(family.configs(problem, device)))
    assert best_loop(family.source(problem, config, device), device) >= least
