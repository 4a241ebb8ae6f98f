"""The rendered kernels, run on the host and compared with float64."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from sparta_tune.backends.cuda import launch
from sparta_tune.masks import BitmapMask, Mask
from sparta_tune.ops import Problem, all_ops, mismatch
from sparta_tune.ops.attention import attention_params
from sparta_tune.ops.bitmap import storage_params
from sparta_tune.ops.softmax import softmax_params
from tests.conformance.harness import check, kernel_for, nan_empty
from tests.cuda.cases import (
    COMPOSED,
    FAMILIES,
    composed_cases,
    config_like,
    covering,
    default_config,
    large_problem,
    misaligned,
)
from tests.cuda.emulator import EmulatedDevice, host_binary, machine, needs_compiler

pytestmark = [pytest.mark.cuda_host, needs_compiler]
DEVICE = EmulatedDevice()


def named(prefix):
    return [name for name in FAMILIES if name.startswith(prefix)]


def check_default(name, problem, **options):
    family = FAMILIES[name]
    check(family, problem, default_config(family, problem, DEVICE), DEVICE, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_conformance(name):
    family = FAMILIES[name]
    chosen = covering(family, DEVICE)
    machine()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(host_binary, {family.source(problem, config, DEVICE) for problem, config in chosen}))
    for turn, (problem, config) in enumerate(chosen):
        other_rows = (
            (1, 70)
            if family.op in ("spmm", "bitmap_spmm", "weight_grad")
            else (3 if problem.rows == 1 else 1,)
        )
        other_rows = other_rows if problem.mask.nnz < 4000 else ()
        check(family, problem, config, DEVICE, rows=other_rows, edit=misaligned if turn % 2 else tuple)


@pytest.mark.parametrize("name", FAMILIES)
def test_work_beyond_one_grid_takes_several(name, monkeypatch):
    monkeypatch.setattr(launch, "MOST_BLOCKS", 2)
    family = FAMILIES[name]
    problem = large_problem(family)
    check(family, problem, config_like(family, problem, DEVICE), DEVICE)
    assert DEVICE.api.launches[-1].values[0] > 0


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=6)
@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 12)),
    density=st.sampled_from([0.02, 0.3, 0.97]),
    seed=st.integers(0, 1000),
)
def test_random_masks(name, shape, density, seed):
    family, generator = FAMILIES[name], torch.Generator().manual_seed(seed)
    width = 8 * shape[1] - (0 if name.startswith("softmax") else seed % 8)
    mask = Mask(torch.rand(shape[0], width, generator=generator) < density)
    problem = dataclasses.replace(large_problem(family), mask=mask, rows=1 + seed % 3)
    check(family, problem, config_like(family, problem, DEVICE), DEVICE)


@pytest.mark.parametrize("name", named("spmm"))
def test_spmm_without_bias(name):
    check_default(name, large_problem(FAMILIES[name]), edit=lambda operands: (*operands[:2], None))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("ins", [1 << 16, (1 << 16) + 1])
def test_gemv_at_the_end_of_sixteen_bit_columns(ins, dtype):
    mask = Mask.from_coo([0, 0, 0, 2], [0, 40_000, ins - 1, ins - 1], (3, ins))
    check_default("spmm-gemv", Problem("spmm", mask, dtype, 1))


def test_float32_uses_tensor_cores_only_where_torch_allows_tf32():
    for name in ("spmm-block", "matmul-block", "sddmm-block", "weight_grad-block"):
        problem = large_problem(FAMILIES[name], torch.float32)
        assert not FAMILIES[name].configs(problem, DEVICE)
        check_default(name, dataclasses.replace(problem, tf32=True))


@pytest.mark.parametrize("offset", [-1e6, 1e4])
@pytest.mark.parametrize("name", ["softmax-elementwise", "softmax-block"])
def test_softmax_is_stable(name, offset):
    problem = large_problem(FAMILIES[name], torch.float32)
    check_default(name, problem, edit=lambda operands: (operands[0] + offset, operands[1]))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("name", named("softmax"))
def test_softmax_rows_longer_than_the_registers_hold(name, compressed):
    family, mask = FAMILIES[name], Mask.from_blocks(torch.rand(2, 2400) < 0.9, (1, 8))
    problem = Problem(family.op, mask, torch.float16, 2, softmax_params(compressed))
    for lanes in (4, 512):
        check(family, problem, config_like(family, problem, DEVICE, lanes=lanes), DEVICE)


@pytest.mark.parametrize("scale", [-0.4, 0.0, 3.0])
@pytest.mark.parametrize("name", named("attention"))
def test_attention_with_any_scale_and_an_item_that_is_all_padding(name, scale):
    family = FAMILIES[name]
    problem = Problem(
        family.op, Mask.causal((70, 75), offset=40), torch.float16, 2, attention_params(1, 1, 16, 16)
    )

    def edit(operands):
        *tensors, key_mask, _ = operands
        key_mask[0] = False
        if family.op == "attention_grad":  # The log-sum-exp goes with the scale.
            _, q, k, *_ = tensors
            scores = (scale * q.float() @ k.float().mT).masked_fill(~problem.mask.to_dense(), -torch.inf)
            tensors[-1] = (
                scores.masked_fill(~key_mask[:, None, None], -torch.inf).logsumexp(-1).nan_to_num(0, 0, 0)
            )
        return *tensors, key_mask, scale

    check_default(name, problem, edit=edit)


@pytest.mark.parametrize("name", named("attention"))
def test_attention_with_more_heads_than_one_group_of_blocks(name):
    family = FAMILIES[name]
    problem = Problem(family.op, Mask.sliding_window(20, 3), torch.float16, 7, attention_params(6, 3, 16, 16))
    check(family, problem, config_like(family, problem, DEVICE), DEVICE)


@pytest.mark.parametrize("dims", [(16, 16), (24, 40)])
@pytest.mark.parametrize("name", named("attention-"))
def test_attention_reads_a_projection_in_place_and_never_its_padding(name, dims):
    family, mask = FAMILIES[name], Mask.causal((70, 75), offset=40)
    problem = Problem("attention", mask, torch.float16, 2, attention_params(4, 2, *dims))
    config, op = config_like(family, problem, DEVICE), all_ops()["attention"]
    plan = family.plan(problem, config, DEVICE, kernel_for(DEVICE, family.source(problem, config, DEVICE)))
    *tensors, key_mask, scale = operands = op.sample(problem, torch.Generator())
    expected = op.reference(problem, operands)
    tensors[1:] = (t.masked_fill(~key_mask[:, None, :, None], torch.nan) for t in tensors[1:])
    # Each is a slice of a wider projection, in which heads vary faster than tokens.
    views = [pad(t.transpose(1, 2), (8, 16), value=torch.nan).contiguous() for t in tensors]
    views = [t[..., 8:-16].transpose(1, 2) for t in views]
    assert mismatch(problem, plan.run(nan_empty, *views, key_mask, scale), expected) is None
    assert {t.data_ptr() for t in views} <= set(DEVICE.api.launches[-1].values)


@pytest.mark.parametrize("growth", [0.02, 0.3, -0.3])
def test_attention_whose_scores_drift_by_less_or_more_than_the_headroom(growth):
    family = FAMILIES["attention-block"]
    problem = Problem(
        "attention", Mask(torch.ones(20, 300)), torch.float16, 1, attention_params(1, 1, 16, 16)
    )

    def edit(operands):
        q, k, v, key_mask, scale = operands
        q[..., 0], k[..., 0] = 1 / scale, growth * torch.arange(300)
        return q, k, v, key_mask, scale

    check(family, problem, config_like(family, problem, DEVICE), DEVICE, edit=edit)


@pytest.mark.parametrize("name", [name for name in COMPOSED if "semi_structured" not in name])
def test_composed_families(name):
    for family, problem in composed_cases(name):
        check(family, problem, default_config(family, problem, DEVICE), DEVICE, rows=(1,))


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("density", [0.5, 1])
def test_a_bitmap_whose_pipeline_wraps_with_the_widest_blocks(storage, density):
    family, mask = FAMILIES["bitmap_spmm-in_place"], BitmapMask.of(Mask(torch.rand(37, 4200) < density))
    problem = Problem(family.op, mask, torch.bfloat16, 1, storage_params(storage))
    config = config_like(family, problem, DEVICE, warps_down=2, warps_across=8, stages=2)
    check(family, problem, config, DEVICE, rows=(17,))


@pytest.mark.parametrize("name", ["spmm-block", "spmm-gemv", "bitmap_spmm-in_place"])
def test_repeated_launches_in_a_current_context(name):
    with DEVICE.context.entered():
        check_default(name, large_problem(FAMILIES[name]), rows=(2, 3))
