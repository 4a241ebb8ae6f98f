"""Which families, problems and configs the CUDA tests run. Compiling is their cost, so they share kernels."""

import collections
import dataclasses
import itertools
import random

import torch
from torch.utils._pytree import tree_map_only

from sparta_tune.families import families
from sparta_tune.kernels.cuda.base import CudaFamily
from sparta_tune.kernels.cuda.epilogue import Activated
from sparta_tune.kernels.cuda.lowered import InBfloat16
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem, all_ops
from sparta_tune.ops.attention import attention_params
from sparta_tune.ops.bitmap import storage_params
from sparta_tune.ops.chain import ACTIVATIONS, Chain, Step
from sparta_tune.ops.matmul import matmul_params, sddmm_params
from sparta_tune.ops.softmax import softmax_params
from tests.conformance import harness

FAMILIES = {
    f"{op}-{name}": family
    for op in sorted(all_ops())
    for name, family in families(op, "cuda").items()
    if isinstance(family, CudaFamily)
}
COMPOSED = {
    f"{op}-{name}": family
    for op in sorted(all_ops())
    for name, family in families(op, "cuda").items()
    if isinstance(family, Activated | InBfloat16)
}
"""The families that wrap another."""
DTYPES = (torch.bfloat16, torch.float32, torch.float16)
LOCAL_ARRAY = """extern "C" __global__ void kernel(int* data) {
  int held[64];
  for (int i = 0; i < 64; ++i) held[data[i]] = i;
  data[0] = held[data[64]];
}"""


def problems(family, dtype, device):
    """The conformance cases that the family serves, in TF32 where it has no other float32."""
    found = harness.problems(family.op, dtype)
    if dtype is torch.float32 and not any(family.configs(problem, device) for problem in found):
        found = [dataclasses.replace(problem, tf32=True) for problem in found]
    return [problem for problem in found if family.configs(problem, device)]


def large_problem(family, dtype=torch.bfloat16):
    """Room for the largest tiles, and for pipelines to wrap. Some panels are empty, and no size is round."""
    kept = torch.rand(267, 280, generator=torch.Generator().manual_seed(0)) < 0.1
    kept[:70, :150] = True
    kept[128:256] = kept[:, 192:256] = False
    rows, params = {
        "spmm": (9 if family.name == "gemv" else 137, ()),
        "bitmap_spmm": (9, storage_params(dtype)),
        "weight_grad": (275, ()),
        "matmul": (2, matmul_params(137)),
        "sddmm": (1, sddmm_params(275, transpose_b=True)),
        "softmax": (2, softmax_params(False)),
        "attention": (1, attention_params(2, 1, 24, 40)),
    }[family.op if family.op == "weight_grad" else family.op.removesuffix("_grad")]
    return Problem(family.op, Mask(kept), dtype, rows, params)


def composed_cases(name):
    """`(family, problem)` pairs. Between them, the chains have every activation, with and without a bias."""
    family, mask = COMPOSED[name], harness.awkward_masks()["primes"]
    if family.op == "spmm":
        return [(family, Problem("spmm", mask, torch.float32, 9, precision="bfloat16"))]
    if family.op == "bitmap_spmm":
        pairs = [(torch.float32, torch.int8), (torch.float16, torch.bfloat16)]
        return [(family, Problem(family.op, mask, dtype, 9, storage_params(kept))) for dtype, kept in pairs]
    dtype, cases = torch.float16 if family.name == "block" else torch.float32, []
    for number, kind in enumerate(ACTIVATIONS if family.name == "gemv" else ["gelu", "relu"]):
        layer = Step("linear", mask.shape[0], (0,), True, number % 2 == 0)
        chain = Chain((Step("input", mask.shape[1]), layer, Step(kind, mask.shape[0], (1,))), (2,))
        cases.append((family, Problem("chain", mask, dtype, 9, chain.params)))
    return cases


def config_like(family, problem, device, **knobs):
    """The first legal config that has these values, for those of the knobs that the family has."""
    configs = family.configs(problem, device)
    return next(c for c in configs if all(c.get(knob, value) == value for knob, value in knobs.items()))


def default_config(family, problem, device):
    """The config that a search tries first."""
    configs = family.configs(problem, device)
    return min(
        configs, key=lambda config: device.estimate(family.work(problem, config, device), problem.dtype)
    )


def misaligned(operands):
    """The same operands, one element past an aligned address."""

    def shift(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    return tree_map_only(torch.Tensor, shift, operands)


def covering(family, device):
    """`(problem, config)` pairs that run every conformance case and every value of every knob.

    Each dtype takes its turn at the cases. A kernel that is already chosen is preferred once no knob has a
    value left to try.
    """
    served = [found for dtype in DTYPES if (found := problems(family, dtype, device))]
    by_case = collections.defaultdict(list)
    for problem in itertools.chain(*served):
        by_case[problem.mask, problem.rows, problem.params].append(problem)
    cases = [dtypes[turn % len(dtypes)] for turn, dtypes in enumerate(by_case.values())]
    tried, kernels, chosen = set(), set(), []
    shuffle = random.Random(0).shuffle

    def knobs(problem, config):
        return set(family.constants(problem, config).items()) | set(config.items())

    def kernel(problem, config):
        return problem.dtype, *family.constants(problem, config).items()

    def choose(problem, only_new):
        configs = list(family.configs(problem, device))
        shuffle(configs)
        best = max(configs, key=lambda c: (len(knobs(problem, c) - tried), kernel(problem, c) in kernels))
        if only_new and knobs(problem, best) <= tried:
            return False
        tried.update(knobs(problem, best))
        kernels.add(kernel(problem, best))
        chosen.append((problem, best))
        return True

    for problem in cases:
        choose(problem, only_new=False)
    for problem in [*itertools.chain(*served), large_problem(family)]:
        while choose(problem, only_new=True):
            pass
    return chosen
