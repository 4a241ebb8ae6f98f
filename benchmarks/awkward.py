"""Models that tuning could make slower. A tuned model may take at most 1.03 times as long as the untuned.

    python -m benchmarks.awkward [tiny partly_pruned computed encoder compressed other_rows]

Each row also times a second untuned copy: how far that is from 1 is the measurement's own noise.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.utils.prune
from torch import nn
from torch.nn.utils import parametrize

import sparta_tune
from benchmarks.workloads import Bench, checked_error, run
from sparta_tune.sparsify import prune

MOST = 1.03


def mlp(*widths: int) -> nn.Sequential:
    layers = [nn.Linear(ins, outs) for ins, outs in itertools.pairwise(widths)]
    return nn.Sequential(*[module for layer in layers for module in (layer, nn.ReLU())][:-1])


def pruned(model: nn.Module, sparsity: float, part: str = "") -> nn.Module:
    prune(model.get_submodule(part), sparsity)
    return model


def compare(
    bench: Bench,
    title: str,
    build: Callable[[], nn.Module],
    shape: tuple[int, ...],
    called_at: Sequence[int] = (),
    compress: bool = False,
) -> None:
    """Tune for inputs of `shape`, and time at that shape, or else with each of these leading sizes."""
    models = {}
    for name in ("untuned", "a copy", "tuned"):  # built anew, as a weight that a hook computes has no copy
        torch.manual_seed(0)
        models[name] = build().eval()
    if compress:
        models["tuned"] = sparta_tune.compress(models["tuned"])
    report = bench.tune(models["tuned"], torch.randn(shape), progress=False)
    kernels = ", ".join(sorted({layer.kernel for layer in report.layers}))
    print_head()
    for size in called_at or shape[:1]:
        x = torch.randn(size, *shape[1:])
        checked_error([models["tuned"](x)], [models["untuned"](x)], 1e-4)
        ms = bench.medians({name: functools.partial(model, x) for name, model in models.items()})
        ratio, noise = ms["tuned"] / ms["untuned"], ms["a copy"] / ms["untuned"]
        cells = [title, "x".join(map(str, x.shape)), kernels, f"{ms['untuned']:.4f}", f"{ms['tuned']:.4f}"]
        print(f"| {' | '.join(cells)} | {ratio:.3f}{' (over)' * (ratio > MOST)} | {noise:.3f} |", flush=True)


def tiny(bench: Bench) -> None:
    compare(bench, "One layer of 16x16, 50%", lambda: pruned(mlp(16, 16), 0.5), (1, 16))
    compare(bench, "Three layers of 64x64, 90%", lambda: pruned(mlp(64, 64, 64, 64), 0.9), (4, 64))
    compare(bench, "A 3x3 convolution of 8 channels, 50%", lambda: small_convolution(0.5), (1, 8, 8, 8))


def small_convolution(sparsity: float) -> nn.Module:
    prune(layer := nn.Conv2d(8, 8, 3), sparsity, types=nn.Conv2d)
    return layer


def partly_pruned(bench: Bench) -> None:
    compare(bench, "An MLP's small head, 90%", lambda: pruned(mlp(512, 512, 512, 10), 0.9, "4"), (16, 512))
    compare(bench, "Every layer, 35%", lambda: pruned(mlp(256, 256, 256), 0.35), (64, 256))


def computed(bench: Bench) -> None:
    def parametrised() -> nn.Module:
        layer = pruned(nn.Linear(768, 3072), 0.9)
        return parametrize.register_parametrization(layer, "weight", nn.Hardshrink(1e-9))

    def hooked() -> nn.Module:
        return torch.nn.utils.prune.random_unstructured(nn.Linear(768, 768), "weight", 0.9)

    compare(bench, "A parametrised weight, 90%", parametrised, (1, 768))
    compare(bench, "torch.nn.utils.prune's hook, 90%", hooked, (1, 768))


def encoder(bench: Bench) -> None:
    def build() -> nn.Module:
        return pruned(nn.TransformerEncoderLayer(256, 4, 512, batch_first=True), 0.95, "self_attn.out_proj")

    compare(bench, "An encoder layer with one matrix at 95%", build, (2, 32, 256))


def compressed(bench: Bench) -> None:
    for width, sparsity, rows in [(512, 0.5, 64), (512, 0.9, 1), (64, 0.5, 4)]:
        build = functools.partial(copy.deepcopy, pruned(mlp(width, width), sparsity))
        compare(bench, f"Compressed, {width}x{width}, {sparsity:.0%}", build, (rows, width), compress=True)


def other_rows(bench: Bench) -> None:
    for sparsity, rows, others in [(0.5, 256, [1, 3, 17, 1000]), (0.7, 1, [2, 9, 300])]:
        build = functools.partial(copy.deepcopy, pruned(mlp(512, 512), sparsity))
        compare(bench, f"512x512, {sparsity:.0%}, tuned at {rows}", build, (rows, 512), others)


@functools.cache
def print_head() -> None:
    """Once."""
    print("\n| Model | Input | Kernels | Untuned ms | Tuned ms | Ratio | Noise |\n" + "| --- " * 7 + "|")


if __name__ == "__main__":
    with torch.no_grad():
        run(__doc__, [tiny, partly_pruned, computed, encoder, compressed, other_rows], seconds=0.5)
