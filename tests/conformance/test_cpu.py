"""Every CPU family, against float64, over awkward masks and shapes."""

import dataclasses

import pytest
import torch

from sparta_tune.backends import open_device
from sparta_tune.families import families
from sparta_tune.ops import all_ops
from tests.conformance.harness import check, problems, some_configs

FAMILIES = [(op, name) for op in all_ops() for name in families(op, "cpu")]
BINARIES = {torch.float32: 6, torch.bfloat16: 1, torch.float16: 1}
"""Compiling is the cost. Every layout knob is tried, on up to this many binaries a family."""


@pytest.mark.parametrize("dtype", BINARIES, ids=str)
@pytest.mark.parametrize(("op", "name"), FAMILIES)
def test_family_matches_float64(op, name, dtype):
    device = open_device("cpu")
    family = families(op, "cpu")[name]
    if name == "semi_structured" or (family.precision == "bfloat16" and "avx512_bf16" not in device.features):
        pytest.skip("this CPU lacks its instructions")
    if name == "dense_bfloat16":  # oneDNN runs it without AMX too
        device = dataclasses.replace(device, features=device.features | {"amx_bf16"})
    compiled, served, checked = set(), 0, 0
    for problem in problems(op, dtype):
        usable, configs = [], some_configs(family, problem, device, most=40)
        for config in configs:
            source = family.source(problem, config, device)
            # At most one new binary a problem, so that later problems get theirs too.
            if source in compiled or (len(compiled) < BINARIES[dtype] and not usable):
                compiled.add(source)
                usable.append(config)
        for config in usable[:8]:
            check(family, problem, config, device, rows=(1, 70) if all_ops()[op].probe_rows else (1,))
        served, checked = served + bool(configs), checked + bool(usable)
    assert served >= 2 and checked >= min(served, BINARIES[dtype])
