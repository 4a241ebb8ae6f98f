"""NVRTC compiles every family, with no GPU."""

import dataclasses
import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sparta_tune.backends import Source, Unavailable
from sparta_tune.backends.cuda import CudaDevice, nvrtc
from sparta_tune.masks import Mask
from sparta_tune.ops.attention import attention_params
from sparta_tune.ops.bitmap import storage_params
from tests.cuda.cases import FAMILIES, LOCAL_ARRAY, default_config, large_problem
from tests.cuda.emulator import A10, A100, H100, EmulatedDevice


@functools.cache
def realistic_mask(blocky):
    generator = torch.Generator().manual_seed(0)
    if blocky:
        return Mask.from_blocks(torch.rand(32, 32, generator=generator) < 0.1, 64)
    return Mask(torch.rand(2048, 2048, generator=generator) < 0.05)


def realistic(family, dtype, device):
    problem = dataclasses.replace(large_problem(family, dtype), mask=realistic_mask(family.name == "block"))
    if family.op.startswith("attention"):
        dim = 128 if device.gpu is H100 else 64
        dtype = torch.bfloat16 if (family.name, dtype) == ("block", torch.float32) else dtype
        return dataclasses.replace(problem, dtype=dtype, params=attention_params(16, 4, dim, dim))
    if family.op == "bitmap_spmm":
        storage = torch.int8 if dtype is torch.float32 else dtype
        dtype, rows = (torch.float16, 64) if dtype is torch.float32 else (dtype, 1)
        return dataclasses.replace(problem, dtype=dtype, rows=rows, params=storage_params(storage))
    rows = 1 if family.name == "gemv" else 4096 if family.op in ("spmm", "weight_grad") else 16
    return dataclasses.replace(problem, rows=rows, tf32=dtype is torch.float32)


@pytest.mark.parametrize("name", FAMILIES)
def test_default_configs_compile_with_no_spills(name):
    family, jobs = FAMILIES[name], set()
    for gpu, dtype in [(H100, torch.bfloat16), (H100, torch.float32), (A100, torch.float16)]:
        device = EmulatedDevice(gpu)
        problem = realistic(family, dtype, device)
        jobs.add((family.source(problem, default_config(family, problem, device), device), device.target))
    with ThreadPoolExecutor(2) as pool:
        for compiled in pool.map(lambda job: nvrtc.compile_cubin(*job), jobs):
            assert compiled.cubin.startswith(b"\x7fELF")
            assert "0 bytes spill stores" in compiled.log
            assert compiled.local_bytes == 0, compiled.log
            assert "warning" not in compiled.log


def test_a_kernel_over_the_register_limit_is_refused():
    family, device = FAMILIES["spmm-block"], EmulatedDevice()
    config = {"tile_outs": 128, "tile_rows": 128, "depth": 32, "warps": 1, "stages": 2, "lean": False}
    problem = large_problem(family)
    assert config not in family.configs(problem, device)
    with pytest.raises(nvrtc.CompileError, match=r"over the register limit: \d+ bytes"):
        CudaDevice.compile(device, Source(LOCAL_ARRAY))


def test_a_smaller_gpu_rules_out_what_its_shared_memory_cannot_hold():
    family, problem = FAMILIES["spmm-block"], large_problem(FAMILIES["spmm-block"])
    small, large = (
        [family.block(problem, c) for c in family.configs(problem, EmulatedDevice(g))] for g in (A10, H100)
    )
    assert max(b.shared_bytes for b in small) <= A10.shared_bytes < max(b.shared_bytes for b in large)


def test_a_compile_error_carries_the_log():
    with pytest.raises(nvrtc.CompileError, match='identifier "nonsense" is undefined'):
        nvrtc.compile_cubin(Source("__global__ void kernel() { nonsense(); }"), "sm_80")


def test_masks_of_one_kind_share_their_source():
    for family in FAMILIES.values():
        problem, device = large_problem(family), EmulatedDevice()
        other = dataclasses.replace(problem, mask=realistic_mask(True), rows=5)
        config = default_config(family, problem, device)
        assert family.source(problem, config, device) == family.source(other, config, device)


def test_finding_the_families_imports_no_compiler_and_no_driver():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['tvm', 'tvm_ffi', 'cuda', 'cuda.bindings']));"
        "from sparta_tune.families import families; assert 'block' in families('spmm', 'cuda')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_guard_against_spills_does_not_pass_what_it_cannot_see(monkeypatch):
    """With a driver, NVRTC 12.9 and later would answer from a cache, with no log."""
    bindings, given = nvrtc.import_bindings("nvrtc"), []
    real = bindings.nvrtcCompileProgram
    monkeypatch.setattr(bindings, "nvrtcCompileProgram", lambda *args: given.extend(args[2]) or real(*args))
    compiled = nvrtc.compile_cubin(Source(LOCAL_ARRAY), "sm_80")
    assert (b"--no-cache" in given) == (nvrtc.version() >= (12, 9))
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: dataclasses.replace(compiled, log=""))
    with pytest.raises(nvrtc.CompileError, match="did not report"):
        CudaDevice.compile(EmulatedDevice(), Source(LOCAL_ARRAY))


@pytest.mark.parametrize(("built_for", "advice"), [("12.8", "nvrtc-cu12"), ("13.0", "nvidia-cuda-nvrtc==13")])
def test_a_missing_nvrtc_is_named_for_torchs_cuda(monkeypatch, built_for, advice):
    def missing():
        raise RuntimeError("libnvrtc is not found")

    monkeypatch.setattr(nvrtc.import_bindings("nvrtc"), "nvrtcVersion", missing)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    with pytest.raises(Unavailable, match=f"cuda-bindings=={built_for[:2]}.*{advice}"):
        nvrtc.version()
