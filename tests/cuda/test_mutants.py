"""The emulator has teeth: a kernel with one barrier or one bound removed fails under it."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparta_tune.backends import Source
from sparta_tune.kernels.cuda import rows
from tests.conformance.harness import check
from tests.cuda.cases import FAMILIES, config_like, large_problem, misaligned
from tests.cuda.emulator import EmulatedDevice, KernelFault, host_binary, needs_compiler

pytestmark = [pytest.mark.cuda_host, needs_compiler]
DEVICE = EmulatedDevice()
BARRIER = re.compile(r"(__syncthreads|__syncwarp|cp_async_wait<[^>]*>)\(\);")
SEVERAL_WARPS = {"warps": 4, "stages": 2, "stage_x": True, "split": False, "warp_rows": 16}
SEVERAL_WARPS |= {"warps_down": 2, "warps_across": 1}


@dataclasses.dataclass
class Mutant:
    """A family whose source is `text`."""

    family: object
    text: str

    def source(self, *arguments):
        return Source(self.text)

    def __getattr__(self, name):
        return getattr(self.family, name)


def sound_case(name, **knobs):
    family = FAMILIES[name]
    problem = large_problem(family)
    config = config_like(family, problem, DEVICE, **SEVERAL_WARPS, **knobs)
    check(family, problem, config, DEVICE)
    return family, problem, config, family.source(problem, config, DEVICE).text


@pytest.mark.parametrize("name", [name for name in FAMILIES if not name.endswith("gather")])
def test_every_barrier_is_needed(name):
    # Softmax has one barrier for rows within a warp, and another for rows across warps.
    for knobs in [{"lanes": 8}, {"lanes": 128}] if name == "softmax-elementwise" else [{"lanes": 8}]:
        family, problem, config, text = sound_case(name, **knobs)
        barriers = list(BARRIER.finditer(text))
        if knobs["lanes"] > 32:
            barriers = [found for found in barriers if found[1] != "__syncwarp"]
        assert barriers
        mutants = [Mutant(family, f"{text[: found.start()]};{text[found.end() :]}") for found in barriers]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(host_binary, [mutant.source() for mutant in mutants]))
        for mutant in mutants:
            with pytest.raises(KernelFault):
                check(mutant, problem, config, DEVICE)


def test_the_families_left_out_above_have_no_barrier():
    for name in [name for name in FAMILIES if name.endswith("gather")]:
        family, problem = FAMILIES[name], large_problem(FAMILIES[name])
        assert not BARRIER.search(family.source(problem, config_like(family, problem, DEVICE), DEVICE).text)


@pytest.mark.parametrize(
    ("name", "sound", "broken", "fault"),
    [
        (
            "spmm-block",
            "(source >= 0 ? rows - row : 0)",
            "(source >= 0 ? 999 : 0)",
            "global memory access out",
        ),
        ("spmm-block", "bias && column < live_outs ?", "bias ?", "global memory access out"),
        ("spmm-block", "cp_async_wait<STAGES - 2>", "cp_async_wait<STAGES - 1>", "cp.async"),
        ("spmm-block", "chunk ^ row / (8 / SWIZZLE) % SWIZZLE", "chunk", "bank conflict"),
        ("spmm-block", "if (stride % VEC == 0)", "if (true)", "misaligned"),
        ("spmm-staged", "top + row < rows && left", "left", "global memory access out"),
        ("spmm-staged", "X_SIZE + piece_room", "X_SIZE + piece_room + 4096", "shared memory access out"),
        ("spmm-gemv", "rank < outs ? spans[rank] : Span{}", "spans[rank]", "global memory access out"),
        ("spmm-gather", "column >= 0 && left < width", "left < width", "global memory access out"),
        ("bitmap_spmm-in_place", "if (chunk < chunks) cp_async", "cp_async", "shared memory"),
        ("bitmap_spmm-in_place", "column < x_stride", "true", "global memory access out"),
        ("bitmap_spmm-in_place", "inside(group, groups)", "group", "out of bounds|cp.async|race"),
        (
            "bitmap_spmm-in_place",
            "inside(first_panel + panel, panels - 1)",
            "(first_panel + panel)",
            "access out",
        ),
        ("bitmap_spmm-in_place", "if (out >= outs) return;", "", "global memory"),
        ("sddmm-block", "top < rows - row && chunk * VEC < columns;", "true;", "global memory access out"),
        ("sddmm-gather", "first + e < nnz ? first + e : nnz - 1", "first + e", "global memory access out"),
        ("softmax-block", "item < items ? spans[row % height] : Span{}", "spans[row % height]", "access out"),
        ("attention-block", "rows.source[pass] >= 0 && ", "", "global memory access out"),
        ("attention-gather", "if (head >= items * heads) return;", "", "global memory access out"),
        (
            "attention-gather",
            "const float product = query",
            "const float product = column < 0 ? 0 : query",
            "lanes",
        ),
    ],
)
def test_a_broken_kernel_is_caught(name, sound, broken, fault):
    family, problem, config, text = sound_case(name)
    assert sound in text
    with pytest.raises(KernelFault, match=fault):
        check(Mutant(family, text.replace(sound, broken)), problem, config, DEVICE)


def test_a_misaligned_operand_is_caught_unless_the_launch_code_copies_it(monkeypatch):
    family, problem, config, _ = sound_case("spmm-block")
    check(family, problem, config, DEVICE, edit=misaligned)
    monkeypatch.setattr(rows, "chunked", lambda x: x)
    with pytest.raises(KernelFault, match="misaligned"):
        check(family, problem, config, DEVICE, edit=misaligned)
