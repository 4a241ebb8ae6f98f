"""The families on bfloat16 instructions: on the portable twins anywhere, and as real binaries where they run.

Without AMX, the real AMX binaries run under `amx_trap.c`, which does each tile instruction as it traps.
"""

import ctypes
import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparta_tune.backends import open_device
from sparta_tune.backends.cpu import device as cpu
from sparta_tune.backends.cpu.features import unmarked
from sparta_tune.backends.cpu.isa import x86
from sparta_tune.families import families
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem, all_ops
from sparta_tune.ops.attention import attention_params
from sparta_tune.tuning.candidate import candidates
from tests.conformance.harness import check, kernel_for, nan_empty, problems
from tests.conformance.test_spmm_properties import threads  # noqa: F401

compiler = pytest.importorskip("sparta_tune.backends.cpu.compiler")

HOST = open_device("cpu")
FULL = dataclasses.replace(HOST, isa=x86.AVX512, features=x86.AVX512.extensions)
TWINS = dataclasses.replace(HOST, isa=x86.AVX2 if HOST.isa == x86.AVX512 else HOST.isa)
SPMM, ATTENTION = families("spmm", "cpu")["block_bfloat16"], families("attention", "cpu")["tiled_bfloat16"]
PAIRS = families("spmm", "cpu")["pairs_bfloat16"]
needs_vectors = pytest.mark.skipif("avx512_bf16" not in HOST.features, reason="the CPU lacks AVX512-BF16")


class Trapping(cpu.Cpu):
    def load(self, binary):
        return cpu._load(unmarked(binary)[0])["kernel"]


@pytest.fixture(scope="module")
def trap(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("trapping AMX needs gcc")
    library = tmp_path_factory.mktemp("amx") / "trap.so"
    source = Path(__file__).with_name("amx_trap.c")
    subprocess.run(
        ["gcc", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", source, "-o", library], check=True
    )
    return ctypes.CDLL(str(library))


@pytest.fixture(params=["twins", pytest.param("real", marks=needs_vectors)])
def device(request, engine):
    if request.param == "twins":
        yield TWINS
    elif engine != "amx" or "amx_bf16" in HOST.features:
        yield HOST
    else:
        library = request.getfixturevalue("trap")
        library.install()
        yield Trapping(**{**vars(HOST), "features": HOST.features | {"amx_bf16"}})
        library.uninstall()
        faults, products, holding = (
            ctypes.c_long.in_dll(library, name).value
            for name in ("faults", "products", "threads_holding_tiles")
        )
        assert products > 0 and faults == holding == 0


@pytest.fixture(params=["amx", "avx512"])
def engine(request):
    return request.param


def spmm_config(engine, **knobs):
    return {
        "engine": engine,
        "width": 32,
        "live_rows": True,
        "live_columns": True,
        "panel": 64,
        "chunk": 2,
    } | knobs


def run(family, problem, config, device, operands):
    plan = family.plan(problem, config, device, kernel_for(device, family.source(problem, config, device)))
    return plan.run(nan_empty, plan.pack(operands[0]), *operands[1:])


def sample(problem):
    return all_ops()[problem.op].sample(problem, torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("width", "dtype"), [(32, torch.float32), (16, torch.bfloat16)], ids=str)
def test_spmm_of_any_shape_layout_and_thread_count(engine, device, width, dtype, threads):  # noqa: F811
    @settings(max_examples=30)
    @given(
        shape=st.tuples(st.integers(1, 200), st.integers(1, 200)),
        rows=st.integers(1, 150),
        density=st.sampled_from([0.002, 0.3, 1]),
        live=st.tuples(*[st.sampled_from([0.05, 0.5, 1])] * 2),
        knobs=st.fixed_dictionaries(
            {"live_rows": st.booleans(), "live_columns": st.booleans(), "chunk": st.integers(1, 4)}
        ),
        bias=st.booleans(),
        count=st.integers(1, 5),
    )
    def right(shape, rows, density, live, knobs, bias, count):
        generator = torch.Generator().manual_seed(rows)
        kept = torch.rand(shape, generator=generator) < density
        kept &= torch.rand(shape[0], 1, generator=generator) < live[0]
        kept &= torch.rand(shape[1], generator=generator) < live[1]
        kept[shape[0] // 2, shape[1] // 2] = True
        threads(count)
        problem, config = Problem("spmm", Mask(kept), dtype, rows), spmm_config(engine, width=width, **knobs)
        check(
            SPMM,
            problem,
            config,
            device,
            edit=lambda operands: (*operands[:2], operands[2] if bias else None),
        )

    right()


@needs_vectors
@pytest.mark.parametrize(("kinds", "dtype"), [("2", torch.float32), ("7", torch.bfloat16)], ids=str)
def test_pairs_of_any_shape_and_layout(kinds, dtype):
    @settings(max_examples=30)
    @given(
        shape=st.tuples(st.integers(1, 200), st.integers(1, 100).map(lambda pairs: 2 * pairs)),
        rows=st.integers(1, 150),
        density=st.sampled_from([0.002, 0.1, 0.7]),
        knobs=st.fixed_dictionaries(
            {
                "depth": st.sampled_from([16, 192]),
                "piece": st.sampled_from([16, 768]),
                "parts": st.integers(1, 3),
            }
        ),
    )
    def right(shape, rows, density, knobs):
        kept = torch.rand(shape, generator=torch.Generator().manual_seed(rows)) < density
        kept[-1, -1] = True
        config = {"vectors": 4, "members": 4, "kinds": kinds} | knobs
        check(PAIRS, Problem("spmm", Mask(kept), dtype, rows), config, HOST, edit=misaligned)

    def misaligned(operands):
        values, x, bias = operands
        return values, x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x), bias

    right()


def test_a_row_that_is_not_finite_spoils_no_other(engine, device):
    problem = Problem("spmm", Mask.sliding_window((70, 45), 9), torch.float32, 40)
    values, x, bias = sample(problem)
    clean = run(SPMM, problem, spmm_config(engine), device, (values, x, bias))
    spoiled = x.clone()
    spoiled[3], spoiled[33, 0] = torch.nan, torch.inf
    found = run(SPMM, problem, spmm_config(engine), device, (values, spoiled, bias))
    others = spoiled.isfinite().all(1)
    assert torch.equal(found[others], clean[others]) and found[3, :50].isnan().all()
    # Nor does what it left in the scratch memory spoil the next call, whose rows are shorter.
    check(SPMM, Problem("spmm", Mask.causal(5), torch.float32, 40), spmm_config(engine), device)


def test_attention_on_awkward_masks(engine, device):
    for problem in problems("attention", torch.bfloat16):
        for span in (1, 3) if problem.mask.nnz else ():
            check(ATTENTION, problem, {"engine": engine, "span": span}, device)


@pytest.mark.parametrize("scale", [-0.3, 0.0, 40.0])
def test_attention_with_any_scale_and_anything_in_padded_keys(engine, device, scale):
    problem = Problem(
        "attention", Mask.sliding_window(200, 30), torch.bfloat16, 2, attention_params(2, 1, 40, 8)
    )
    q, k, v, key_mask, _ = sample(problem)
    key_mask[1, 60:150] = False  # which leaves some queries no key
    expected = all_ops()["attention"].reference(problem, (q, k, v, key_mask, scale))
    k, v = (t.masked_fill(~key_mask[:, None, :, None], torch.nan) for t in (k, v))
    out, lse = run(ATTENTION, problem, {"engine": engine, "span": 2}, device, (q, k, v, key_mask, scale))
    torch.testing.assert_close(out.double(), expected[0], rtol=0.01, atol=0.01)
    torch.testing.assert_close(lse.double(), expected[1], rtol=1e-5, atol=2e-4)


@needs_vectors
def test_the_twins_give_the_same_bits_as_the_hardware():
    problem = Problem("spmm", Mask.causal(90), torch.float32, 37)
    values, x, _ = sample(problem)
    x *= torch.logspace(-42, 30, len(x))[:, None]  # through the denormals, which both take for zero
    x[-1, :4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, torch.nan])  # ties, and an overflow
    real, twin = (run(SPMM, problem, spmm_config("avx512"), d, (values, x, None)) for d in (HOST, TWINS))
    torch.testing.assert_close(twin, real, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("family", [SPMM, ATTENTION], ids=lambda family: family.op)
def test_the_assembly_has_the_real_instructions(family, engine):
    source = family.source(problems(family.op, torch.bfloat16)[0], spmm_config(engine), FULL)
    used = set(re.findall(r"^\s+([a-z]\w+)", compiler.build(source, FULL.isa).inspect_source("asm"), re.M))
    tiles = {"ldtilecfg", "tilezero", "tileloadd", "tdpbf16ps", "tilestored", "tilerelease"}
    assert "vcvtne2ps2bf16" in used and ("amx_bf16" in source.features) == (engine == "amx")
    assert used & (tiles | {"vdpbf16ps"}) == (tiles if engine == "amx" else {"vdpbf16ps"})


def test_the_assembly_of_pairs_has_full_width_products():
    config = {"vectors": 4, "parts": 1, "piece": 768, "depth": 768, "kinds": "2"}
    source = PAIRS.source(problems("spmm", torch.bfloat16)[0], config, FULL)
    assert re.search(r"vdpbf16ps\s.*%zmm", compiler.build(source, FULL.isa).inspect_source("asm"))


def offered(mask, device, dtype=torch.bfloat16, precision=None):
    found = candidates(Problem("spmm", Mask(mask), dtype, 512, precision=precision), device)
    return sorted(
        (trial for trial in found if "bfloat16" in trial.family), key=lambda trial: trial.estimate_ms
    )


def test_bfloat16_competes_only_where_it_is_allowed_and_native():
    mask = torch.ones(64, 64, dtype=torch.bool)
    assert not offered(mask, FULL, torch.float32) and not offered(mask, FULL, torch.float64, "bfloat16")
    assert not offered(mask, dataclasses.replace(FULL, features={"avx512_vnni"}))
    for dtype, precision in (torch.bfloat16, None), (torch.float32, "bfloat16"), (torch.float16, "int8"):
        assert {t.family for t in offered(mask, FULL, dtype, precision)} == {
            "block_bfloat16",
            "dense_bfloat16",
            "pairs_bfloat16",
        }
    vectors = dataclasses.replace(FULL, features={"avx512_bf16"})
    assert {trial.config.get("engine") for trial in offered(mask, vectors)} == {"avx512", None}


def test_the_first_trial_fits_the_mask():
    def first(mask):
        config = offered(mask, FULL)[0].config
        return [config[knob] for knob in ("engine", "width", "live_rows", "live_columns")]

    chance = torch.Generator().manual_seed(0)
    half, cells = torch.rand(1024, generator=chance) < 0.5, torch.rand(64, 32, generator=chance) < 0.2
    assert first(half[:, None].repeat(1, 1024)) == ["amx", 32, True, False]
    assert first(half.repeat(1024, 1)) == ["amx", 32, False, True]
    assert first(cells.repeat_interleave(16, 0).repeat_interleave(32, 1))[:2] == ["amx", 16]
    square = cells.repeat_interleave(32, 0).repeat_interleave(32, 1)
    square[5], square[:, 7] = False, False
    assert first(square) == ["amx", 32, False, False]


@pytest.mark.parametrize(("height", "members", "shared"), [(1, 4, False), (2, 2, True), (8, 4, True)])
def test_small_blocks_are_tried_first_in_pairs(height, members, shared):
    cells = torch.rand(512 // height, 128, generator=torch.Generator().manual_seed(0)) < 0.1
    mask = cells.repeat_interleave(height, 0).repeat_interleave(4, 1)
    best = offered(mask, dataclasses.replace(FULL, features={"avx512_bf16"}))[0]
    assert (best.family, best.config["kinds"]) == ("pairs_bfloat16", "2" if shared else "7")
    assert not shared or best.config["members"] == members
