"""Tuned bfloat16 layers and attention, beside torch in bfloat16."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import sparta_tune
from benchmarks.linear import parser
from benchmarks.timing import machine, medians
from sparta_tune import Mask
from sparta_tune.nn import SparseAttention

OUTS, INS, ROWS = 3072, 768, 512
BLOCKS = [(32, 32, 0.5), (32, 32, 0.75), (32, 32, 0.9), (4, 4, 0.75), (1, 4, 0.9)]


def pruned_in_blocks(height: int, width: int, sparsity: float) -> Tensor:
    grid = OUTS // height, INS // width
    order = torch.randperm(grid[0] * grid[1]).view(grid)
    return (order >= sparsity * order.numel()).repeat_interleave(height, 0).repeat_interleave(width, 1)


def masks() -> Iterator[tuple[str, Tensor]]:
    yield "Half the rows dead", pruned_in_blocks(1, INS, 0.5)
    yield "Half the columns dead", pruned_in_blocks(OUTS, 1, 0.5)
    for height, width, sparsity in BLOCKS:
        yield f"{sparsity:.0%} in {height}x{width} blocks", pruned_in_blocks(height, width, sparsity)


def row(title: str, kernel: str, ms: dict[str, float]) -> str:
    cells = [f"{ms[name]:.2f}" if name in ms else "" for name in ("torch", "packed", "tuned")]
    return f"| {title} | {kernel} | {' | '.join(cells)} | {ms['torch'] / ms['tuned']:.1f} |"


def layer(title: str, mask: Tensor, cache_dir: str | None) -> str:
    dense, x = nn.Linear(INS, OUTS, dtype=torch.bfloat16), torch.randn(ROWS, INS).bfloat16()
    dense.weight.mul_(mask)
    tuned = copy.deepcopy(dense)
    report = sparta_tune.tune(tuned, x, cache_dir=cache_dir, progress=False)
    calls = {"torch": lambda: dense(x), "tuned": lambda: tuned(x)}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # what torch.compile runs once the weights are frozen
        weight = torch.ops.mkldnn._reorder_linear_weight(dense.weight, ROWS)
        calls["packed"] = lambda: torch.ops.mkldnn._linear_pointwise(x, weight, dense.bias, "none", [], "")
    return row(title, report.layers[0].kernel, medians(calls))


def attention(cache_dir: str | None) -> str:
    mask = Mask.sliding_window(4096, 128)
    tuned, dense = SparseAttention(mask), mask.to_dense()
    q, k, v = (torch.randn(1, 12, 4096, 64).bfloat16() for _ in range(3))
    report = sparta_tune.tune(tuned, [q, k, v], cache_dir=cache_dir, progress=False)
    calls = {"torch": lambda: scaled_dot_product_attention(q, k, v, dense), "tuned": lambda: tuned(q, k, v)}
    title = "Attention: 12 heads of 64, 4096 tokens, 128 on each side"
    return row(title, report.layers[0].kernel, medians(calls))


@torch.no_grad()
def main() -> None:
    cache_dir = parser(__doc__).parse_args().cache_dir
    torch.manual_seed(0)
    print(f"{machine()}. Layers are {INS} to {OUTS}, at {ROWS} rows.\n")
    print("| Work | Kernel | Torch ms | With a packed weight | Tuned ms | Speed-up |\n" + "| --- " * 6 + "|")
    for title, mask in masks():
        print(layer(title, mask, cache_dir), flush=True)
    print(attention(cache_dir))


if __name__ == "__main__":
    main()
