"""The int8 families: their error, their limits, rows that must not spoil others, and each form of `dot`."""

import dataclasses
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparta_tune.backends import open_device
from sparta_tune.backends.cpu.isa.x86 import AVX2, AVX512, SSE
from sparta_tune.families import families
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.tuning.candidate import candidates
from tests.conformance.harness import check, kernel_for, nan_empty

compiler = pytest.importorskip("sparta_tune.backends.cpu.compiler")

HOST = open_device("cpu")
LAYOUT = {"vectors": 4, "parts": 1, "members": 2, "piece": 768, "depth": 768}
KERNELS = {
    "dense": ("dense_int8", {"height": 24}),
    "1x1": ("unstructured_int8", LAYOUT | {"kinds": "5"}),
    "1x4": ("block_int8", LAYOUT | {"kinds": "3", "members": 4}),
    "2x1": ("block_int8", LAYOUT | {"kinds": "8"}),
    "2x4": ("block_int8", LAYOUT | {"kinds": "4"}),
} | ({"mild": ("block_int8", LAYOUT | {"kinds": "a"})} if HOST.isa.has("dot_mild_bytes") else {})
FORMS = {
    "avx512_vnni": (AVX512, {"avx512_vnni"}, r"vpdpbusd\s.*%zmm"),
    "avx512": (AVX512, set(), r"vpmaddubsw\s.*%zmm"),
    "avx_vnni": (AVX2, {"avx_vnni"}, r"\{vex\}\s+vpdpbusd\s.*%ymm"),
    "avx2": (AVX2, set(), r"vpmaddubsw\s.*%ymm"),
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS)


def layer(kernel, weight, device=HOST):
    """The function from x and a bias to y."""
    (name, config), kept = KERNELS[kernel], weight != 0
    family, problem = families("spmm", "cpu")[name], Problem("spmm", Mask(kept), weight.dtype, 64)
    plan = family.plan(problem, config, device, kernel_for(device, family.source(problem, config, device)))
    packed = plan.pack(weight[kept])
    return lambda x, bias=None: plan.run(nan_empty, packed, x, bias)


def normal(*shape, density=1.0):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator) * (torch.rand(shape, generator=generator) < density)


def errors(found, x, weight):
    """Each row's, by relative norm."""
    expected = x.double() @ weight.double().T
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


def device_with(form):
    if form == "portable":
        return dataclasses.replace(HOST, isa=SSE if HOST.isa.machine == SSE.machine else HOST.isa)
    isa, features, _ = FORMS[form]
    if isa.lanes > HOST.lanes or not features <= HOST.features:
        pytest.skip(f"this CPU lacks {form}")
    return dataclasses.replace(HOST, isa=isa, features=features)


@each_kernel
def test_the_error_on_normal_operands_is_under_two_percent(kernel):
    x, weight = normal(70, 3072), normal(200, 3072, density=0.5)
    assert errors(layer(kernel, weight)(x), x, weight).max() < 0.02


@pytest.mark.parametrize("form", [*FORMS, "portable"])
@pytest.mark.parametrize("kernel", ["dense", "1x1", "1x4"])
def test_integers_in_range_are_multiplied_exactly_up_to_the_widest_input(kernel, form):
    """Rows that span 253 and weights that reach 127 have a scale of 1. The extremes would saturate."""
    generator, ins = torch.Generator().manual_seed(0), 1 << 16
    x = torch.randint(-126, 128, (21, ins), generator=generator).float()
    weight = torch.randint(-127, 128, (19, ins), generator=generator).float()
    x[:, ::16], x[:, 1::16] = -126, 127  # in each piece
    x[0], x[1], weight[0], weight[1] = 253, -253, 127, -127
    found = layer(kernel, weight, device_with(form))(x)
    exact = x.double() @ weight.double().T
    assert torch.equal(found, exact.float()) or (kernel != "dense" and errors(found, x, weight).max() < 1e-6)


@pytest.mark.parametrize("form", ["avx512", "avx2"])
@pytest.mark.parametrize("share", [0, 0.1, 1])
def test_mild_and_wild_steps_add_up_exactly(form, share):
    """Pairs of weights add up to 128, the most that is mild, or to more, and meet the greatest levels."""
    generator = torch.Generator().manual_seed(0)
    first = torch.randint(1, 128, (19, 128), generator=generator)
    more = torch.randint(1, 127, first.shape, generator=generator) ** 2 // 127 + 1
    second = (128 - first + more * (torch.rand(first.shape, generator=generator) < share)).clamp(max=127)
    signs = torch.randint(2, (*first.shape, 1), generator=generator) * 2 - 1
    weight = (torch.stack([first, second], 2) * signs).flatten(1).float()
    weight[:, :2] = torch.tensor([127, -127])
    x = torch.randint(2, (21, 256), generator=generator) * 253.0 - 126
    x[0, 1:], x[0, 0] = 127, -126
    assert torch.equal(layer("mild", weight, device_with(form))(x), x @ weight.T)


@pytest.mark.parametrize("form", FORMS)
def test_the_real_instruction_is_in_the_assembly(form):
    (isa, features, instruction), (name, config) = FORMS[form], KERNELS["dense"]
    device, problem = dataclasses.replace(HOST, isa=isa, features=features), problem_of(64, 64, 1)
    source = families("spmm", "cpu")[name].source(problem, config, device)
    assembly = compiler.build(source, isa).inspect_source("asm")
    assert source.features == features and re.search(instruction, assembly)
    assert ("vpdpbusd" in assembly) == bool(features)


@each_kernel
@pytest.mark.parametrize("ins", [5, 203])
def test_no_row_spoils_another(kernel, ins):
    plain, weight, bias = normal(77, ins), normal(45, ins, density=0.6), normal(45)
    run, x = layer(kernel, weight), plain.clone()
    x[0], x[1], x[2], x[3] = 0, x[1] * 1e-30, x[2] * 1e-42, x[3] * 1e36
    x[4, 2], x[5], x[6] = 1e6, x[5].abs(), -x[6].abs()
    spoilt = [16, 17, 18, 19, 76]
    x[spoilt, [0, 1, 2, -1, -1]] = torch.tensor([torch.nan, torch.inf, -torch.inf, -torch.nan, torch.nan])
    found = run(x, bias)
    assert not found[spoilt].isfinite().any()
    assert torch.equal(found[0], bias) and torch.equal(found[2], bias)
    assert errors(run(x), x, weight)[[1, 3, 4, 5, 6]].max() < 0.03
    others = [row for row in range(7, 77) if row not in spoilt]
    assert torch.equal(found[others], run(plain, bias)[others])
    assert torch.equal(found[others], torch.cat([run(x[[row]], bias) for row in others]))


@each_kernel
def test_a_row_that_spans_all_of_float32_does_not_overflow(kernel):
    x, weight = torch.tensor([[3e38, -3e38, 1e38]]), torch.tensor([[1e-3, 5e-4, 1e-3], [0, 1e-2, 0]])
    assert errors(layer(kernel, weight)(x), x, weight) < 0.02


@each_kernel
def test_no_output_spoils_another(kernel):
    x, weight = normal(20, 90), normal(40, 90, density=0.5)
    plain = layer(kernel, weight)(x)
    weight[0], weight[1, 3], weight[2, 4], weight[3] = 0, torch.nan, -torch.inf, weight[3] * 2.0**-100
    found = layer(kernel, weight)(x)
    assert not found[:, 0].any() and not found[:, 1:3].isfinite().any()
    assert torch.equal(found[:, 3] * 2.0**100, plain[:, 3]) and torch.equal(found[:, 4:], plain[:, 4:])


@each_kernel
def test_any_shape_layout_and_thread_count(kernel):
    name, config = KERNELS[kernel]

    @settings(max_examples=40)
    @given(
        shape=st.tuples(st.integers(1, 300), st.integers(1, 300)),
        rows=st.integers(1, 200),
        density=st.sampled_from([0.002, 0.05, 0.5, 1.0]),
        layout=st.fixed_dictionaries({"piece": st.sampled_from([16, 48, 768]), "parts": st.integers(1, 3)}),
        threads=st.integers(1, 5),
        has_bias=st.booleans(),
    )
    def right(shape, rows, density, layout, threads, has_bias):
        kept = normal(*shape, density=density) != 0
        kept[-1, -1] = True
        torch.set_num_threads(threads)
        problem, family = Problem("spmm", Mask(kept), torch.float32, rows), families("spmm", "cpu")[name]
        check(family, problem, config | layout, HOST, edit=lambda o: o if has_bias else (*o[:2], None))

    try:
        right()
    finally:
        torch.set_num_threads(HOST.threads)


def problem_of(outs, ins, density, block=(1, 1), precision="int8"):
    kept = normal(outs // block[0], ins // block[1], density=density) != 0
    return Problem("spmm", Mask.from_blocks(kept, block), torch.float32, 512, precision=precision)


def offered(problem):
    return {trial.family for trial in candidates(problem, HOST) if trial.family.endswith("int8")}


def test_int8_competes_only_where_it_is_allowed_and_its_sums_fit():
    assert offered(problem_of(16, 1 << 16, 0.001)) == {name for name, _ in KERNELS.values()}
    assert "dense_int8" not in offered(problem_of(16, (1 << 16) + 1, 0.001))
    assert not offered(problem_of(64, 64, 0.1, precision=None))
    assert not offered(problem_of(64, 64, 0.1, precision="bfloat16"))


@pytest.mark.parametrize(
    ("density", "block", "expected"),
    [
        (1.0, (1, 1), ("dense_int8", None)),
        (0.1, (1, 1), ("unstructured_int8", "5")),
        (0.1, (1, 4), ("block_int8", "3")),
        (0.1, (4, 1), ("block_int8", "8")),
        (0.1, (16, 16), ("block_int8", "4")),
    ],
)
def test_the_best_estimate_is_of_the_kernel_that_fits_the_mask(density, block, expected):
    device = dataclasses.replace(
        HOST, isa=AVX512, features={"avx512_vnni"}, threads=2, l1=32 << 10, l2=1 << 20
    )
    best = min(candidates(problem_of(512, 768, density, block), device), key=lambda trial: trial.estimate_ms)
    assert (best.family, best.config.get("kinds")) == expected


@each_kernel
def test_a_channel_that_no_weight_reads_sets_no_scale(kernel):
    weight, x = normal(40, 96, density=0.3), normal(20, 96)
    weight[:, 7] = 0
    loud = x.index_fill(1, torch.tensor(7), 1e6)
    assert torch.equal(layer(kernel, weight)(loud), layer(kernel, weight)(x))
