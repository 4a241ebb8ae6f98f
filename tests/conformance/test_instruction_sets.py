"""CPU kernels on other machines than this one: wider and narrower vectors, and no OpenMP."""

import dataclasses
import re

import pytest
import torch

from sparta_tune.backends import open_device
from sparta_tune.backends.cpu.isa.x86 import AVX2, AVX512
from sparta_tune.families import families
from sparta_tune.ops import all_ops
from tests.conformance.harness import check, problems, some_configs

compiler = pytest.importorskip("sparta_tune.backends.cpu.compiler")

COMPILED = [
    (op, name)
    for op in all_ops()
    for name, family in families(op, "cpu").items()
    if ".kernels.cpu." in type(family).__module__ and family.precision != "bfloat16"  # see test_bfloat16.py
]


def widest(op, name, device):
    """A problem that the family serves, and the config for it with the most lanes."""
    family = families(op, "cpu")[name]
    served = [(p, c) for p in problems(op, torch.float32) for c in some_configs(family, p, device, most=4)]
    return family, *max(served, key=lambda pair: (pair[1].get("lanes", device.lanes), pair[0].mask.nnz))


@pytest.mark.parametrize(("op", "name"), COMPILED)
def test_compiles_to_full_width_vectors(op, name):
    device = dataclasses.replace(open_device("cpu"), isa=AVX512)
    family, problem, config = widest(op, name, device)
    assembly = compiler.build(family.source(problem, config, device), AVX512).inspect_source("asm")
    # The softmax gradient masks each product before adding it.
    assert re.search(r"vmulps\s.*%zmm" if op == "softmax_grad" else r"vfmadd\w+ps\s.*%zmm", assembly)


@pytest.mark.parametrize(("op", "name"), COMPILED)
def test_is_right_with_narrower_vectors_and_without_openmp(op, name):
    host = open_device("cpu")
    device = dataclasses.replace(host, isa=AVX2 if host.isa == AVX512 else host.isa, openmp=False, threads=3)
    family, problem, config = widest(op, name, device)
    check(family, problem, config, device, rows=(1,))
