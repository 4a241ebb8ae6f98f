"""Tuned int8 and bfloat16 against float32 and against dense torch, each beside its target.

    python -m benchmarks.precision [int8 bfloat16 attention]

Layers are 768 to 3072 at 512 rows. The targets for 32x32 blocks and for attention are set for AMX: on
other processors those rows run too, and name the instructions that they ran on.
"""

import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.peers import dynamic_int8
from benchmarks.workloads import Bench, checked_error, run
from sparta_tune import Mask, Report
from sparta_tune.nn import SparseAttention

OUTS, INS, ROWS = 3072, 768, 512
MOST_ERROR = 0.02
ENGINES = {"amx": "AMX", "avx512": "AVX512-BF16"}
Calls = dict[str, Callable[[], Tensor]]


def pruned_in_blocks(height: int, width: int, sparsity: float) -> nn.Linear:
    grid, layer = (OUTS // height, INS // width), nn.Linear(INS, OUTS)
    kept = torch.randperm(grid[0] * grid[1]).view(grid) >= sparsity * grid[0] * grid[1]
    layer.weight.normal_().mul_(kept.repeat_interleave(height, 0).repeat_interleave(width, 1))
    return layer


def kernel(report: Report) -> str:
    (layer,) = report.layers
    engine = ENGINES.get(layer.config.get("engine", ""))
    return f"{layer.kernel} on {engine}" if engine else layer.kernel


def head(*cells: str) -> None:
    print(f"\n| {' | '.join(cells)} |\n{'| --- ' * len(cells)}|")


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def in_bfloat16(layer: nn.Linear, x: Tensor) -> Calls:
    """Dense torch as it is, and with the packed weight that torch.compile uses once weights are frozen."""
    layer, x, mkldnn = copy.deepcopy(layer).bfloat16(), x.bfloat16(), torch.ops.mkldnn
    calls: Calls = {"torch, bfloat16": lambda: layer(x)}
    if mkldnn._is_mkldnn_bf16_supported():
        weight = mkldnn._reorder_linear_weight(layer.weight, ROWS)
        calls["torch, packed bfloat16"] = lambda: mkldnn._linear_pointwise(
            x, weight, layer.bias, "none", [], ""
        )
    return calls


def int8(bench: Bench) -> None:
    x, unstructured = torch.randn(ROWS, INS), pruned_in_blocks(1, 1, 0.9)
    quantised = dynamic_int8(nn.Sequential(unstructured))
    dense: Calls = {"torch, float32": lambda: unstructured(x), "torch, int8": lambda: quantised(x)}
    dense |= in_bfloat16(unstructured, x)
    work = {
        "float32, 90% unstructured": (unstructured, None, ""),
        "int8, 90% unstructured": (unstructured, "int8", "1.4, and 1.2"),
        "int8, 80% in 1x4 blocks": (pruned_in_blocks(1, 4, 0.8), "int8", "1.5"),
        "int8, 90% in 1x4 blocks": (pruned_in_blocks(1, 4, 0.9), "int8", "2"),
        "int8, not pruned": (pruned_in_blocks(1, 1, 0), "int8", ""),
    }
    calls, about = dict(dense), {}
    for title, (layer, precision, target) in work.items():
        report = bench.tune(tuned := copy.deepcopy(layer), x, precision=precision, progress=False)
        calls[title] = functools.partial(tuned, x)
        about[title] = kernel(report), target, f"{checked_error([tuned(x)], [layer(x)], MOST_ERROR):.1e}"
    ms = bench.medians(calls)
    ours, theirs = ms[next(iter(work))], min(ms[name] for name in dense)
    head("Work", "Kernel", "ms", "Times our float32", "Times the fastest torch", "Target", "Error")
    for title, own in ms.items():
        name, target, error = about.get(title, ("dense", "", ""))
        row(title, name, f"{own:.2f}", f"{ours / own:.2f}", f"{theirs / own:.2f}", target, error)


def against_bfloat16(bench: Bench, title: str, report: Report, calls: Calls, target: str) -> None:
    error = checked_error([calls["tuned"]()], [calls["torch, bfloat16"]()], MOST_ERROR)
    ms = bench.medians(calls)
    dense, tuned, packed = ms["torch, bfloat16"], ms["tuned"], ms.get("torch, packed bfloat16")
    times = f"{dense:.2f}", f"{packed:.2f}" if packed else "", f"{tuned:.2f}"
    row(title, kernel(report), *times, f"{dense / tuned:.2f}", target, f"{error:.1e}")


BFLOAT16_HEAD = (
    "Work",
    "Kernel",
    "Torch ms",
    "With a packed weight",
    "Tuned ms",
    "Speed-up",
    "Target",
    "Error",
)


def bfloat16(bench: Bench) -> None:
    work = [("Half the rows dead", (1, INS, 0.5), "1.6"), ("Half the columns dead", (OUTS, 1, 0.5), "")]
    for sparsity, target in {0.5: 1.3, 0.75: 2.3, 0.9: 4.5}.items():
        work.append((f"{sparsity:.0%} in 32x32 blocks", (32, 32, sparsity), f"{target} with AMX"))
    work += [("75% in 4x4 blocks", (4, 4, 0.75), ""), ("90% in 1x4 blocks", (1, 4, 0.9), "")]
    head(*BFLOAT16_HEAD)
    for title, blocks, goal in work:
        layer, x = pruned_in_blocks(*blocks).bfloat16(), torch.randn(ROWS, INS).bfloat16()
        report = bench.tune(tuned := copy.deepcopy(layer), x, progress=False)
        calls = in_bfloat16(layer, x) | {"tuned": functools.partial(tuned, x)}
        against_bfloat16(bench, f"bfloat16: {title}", report, calls, goal)


def attention(bench: Bench) -> None:
    mask = Mask.sliding_window(4096, 128)
    tuned = SparseAttention(mask)
    q, k, v = (torch.randn(1, 12, 4096, 64).bfloat16() for _ in range(3))
    additive = torch.zeros(mask.shape, dtype=q.dtype).masked_fill_(~mask.to_dense(), -torch.inf)
    report = bench.tune(tuned, [q, k, v], progress=False)
    calls: Calls = {"torch, bfloat16": lambda: scaled_dot_product_attention(q, k, v, additive)}
    calls["tuned"] = lambda: tuned(q, k, v)
    head(*BFLOAT16_HEAD)
    title = "bfloat16 attention: 12 heads of 64, 4096 tokens, 128 on each side"
    against_bfloat16(bench, title, report, calls, "8 with AMX")


if __name__ == "__main__":
    special = [name for name, has in torch.cpu.get_capabilities().items() if has is True]
    print("Instructions:", *(name for name in special if name.endswith(("vnni", "bf16", "amx_int8"))))
    with torch.no_grad():
        run(__doc__, [int8, bfloat16, attention], seconds=1.5)
