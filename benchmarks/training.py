"""Training, half precision and the cost of a call, against dense torch in the same dtype.

python -m benchmarks.training [linear attention overhead half]
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.operators import DIM, HEADS, TOKENS, WINDOW, windowed
from benchmarks.workloads import Bench, checked_error, run, show
from sparta_tune import sparsify
from sparta_tune.model.layers.discovery import sites

INS, OUTS, ROWS = 768, 3072, 512
REPEATS = 100
"""Calls in each timing of the overhead, so that the clock's own cost is lost."""


def pruned_pair(ins: int, outs: int, sparsity: float) -> dict[str, nn.Linear]:
    dense = nn.Linear(ins, outs)
    sparsify.prune(dense, sparsity)
    return {"dense": dense, "tuned": copy.deepcopy(dense)}


def gradients(layer: nn.Module, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)


def after_a_step(layer: nn.Linear, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    torch.autograd.graph.increment_version(layer.weight)
    return gradients(layer, x, grad)


def linear(bench: Bench) -> None:
    x, grad = torch.randn(ROWS, INS, requires_grad=True), torch.randn(ROWS, OUTS)
    for sparsity in (0.9, 0.95):
        layers = pruned_pair(INS, OUTS, sparsity)
        report = bench.tune(layers["tuned"], x, backward=True)
        print(f"\nLinear {INS} to {OUTS}, {ROWS} rows, {sparsity:.0%}\n{report}")
        dx, dw, db = gradients(layers["dense"], x, grad)
        expected = dx, dw * layers["dense"].weight.ne(0), db
        error = checked_error(gradients(layers["tuned"], x, grad), expected, 1e-5)
        passes = {"forward plus backward": gradients, "the same, packing new weights each time": after_a_step}
        for title, both in passes.items():
            calls = {name: functools.partial(both, layer, x, grad) for name, layer in layers.items()}
            show(title, bench.medians(calls), error)


def attention(bench: Bench) -> None:
    module, inputs, additive = windowed()
    q, k, v = (tensor.requires_grad_() for tensor in inputs)
    grad = torch.randn_like(q)
    report = bench.tune(module, inputs, backward=True)
    print(f"\nAttention, {HEADS} heads of {DIM}, {TOKENS} tokens, {WINDOW} on each side\n{report}")
    calls = {
        "dense": lambda: torch.autograd.grad(scaled_dot_product_attention(q, k, v, additive), inputs, grad),
        "tuned": lambda: torch.autograd.grad(module(q, k, v), inputs, grad),
    }
    error = checked_error(calls["tuned"](), calls["dense"](), 1e-5)
    show("forward plus backward, against masked SDPA", bench.medians(calls), error)


def microseconds(bench: Bench, calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    def repeat(call: Callable[[], object]) -> None:
        for _ in range(REPEATS):
            call()

    times = bench.medians({name: functools.partial(repeat, call) for name, call in calls.items()})
    return {name: ms * 1e3 / REPEATS for name, ms in times.items()}


def overhead(bench: Bench) -> None:
    x, layers = torch.randn(1, 1, INS), pruned_pair(INS, INS, 0.98)
    kernel = bench.tune(layers["tuned"], x).layers[0].kernel
    print(f"\nOne call of Linear {INS} to {INS}, one row, 98%, kernel {kernel}")
    calls: dict[str, Callable[[], object]] = {name: functools.partial(m, x) for name, m in layers.items()}
    if kernel != "dense":
        operator: Any = sites(layers["tuned"])[0].operator
        bound = operator.slot.select((), 1, x.dtype, x.device)
        operands = operator.weight.packed(bound, layers["tuned"].weight), x[0], layers["tuned"].bias
        calls["kernel"] = functools.partial(bound.run, torch.empty, *operands)

    # With no budget nothing is searched, so the layer stays dense.
    small, kept = torch.randn(1, 16, 256), pruned_pair(256, 256, 0.5)
    bench.tune(kept["tuned"], small, time_budget=0, force=True)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            us = microseconds(bench, calls)
            stays = microseconds(bench, {name: functools.partial(m, small) for name, m in kept.items()})
        added = f", {us['tuned'] - us['kernel']:.1f} us more than its kernel" if "kernel" in us else ""
        print(f"{mode.__name__}: dense {us['dense']:.1f} us, tuned {us['tuned']:.1f} us{added}")
        print(f"  256 to 256, 16 rows, left dense: {stays['dense'] / stays['tuned']:.2f}x")


@torch.no_grad()
def half(bench: Bench) -> None:
    print(f"\nLinear {INS} to {OUTS}, 90%, forward")
    for dtype in (torch.bfloat16, torch.float16):
        for rows in (ROWS, 1):
            layers = {name: layer.to(dtype) for name, layer in pruned_pair(INS, OUTS, 0.9).items()}
            x = torch.randn(rows, INS, dtype=dtype)
            kernel = bench.tune(layers["tuned"], x).layers[0].kernel
            exact = copy.deepcopy(layers["dense"]).double()(x.double())
            error = checked_error([layers["tuned"](x)], [exact], torch.finfo(dtype).eps)
            times = bench.medians({name: functools.partial(layer, x) for name, layer in layers.items()})
            show(f"{str(dtype).removeprefix('torch.')}, {rows} rows, {kernel}", times, error)


if __name__ == "__main__":
    run(__doc__, [linear, attention, overhead, half], seconds=3)
