"""The GPU targets: `python -m benchmarks.gpu`. It needs no network and no TVM, and takes under 8 minutes."""

import argparse
import functools
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import linear, scaled_dot_product_attention

import sparta_tune
from benchmarks.timing import medians
from sparta_tune import Mask
from sparta_tune.backends import Unavailable, open_device

Call = Callable[[int], Tensor]
"""The `i`th call of a lap."""

LAP = 4
"""Calls between synchronizations, as in a model. Linear layers differ in each, so L2 holds no weight."""
TUNING_SECONDS = 30


@dataclass(frozen=True)
class Peer:
    name: str
    target: float | None
    settings: Sequence[Callable[[], Call]]
    """Each prepares one way to run the peer. The fastest counts."""


@dataclass
class Workload:
    name: str
    model: nn.Module
    call: Call
    peers: list[Peer]
    """The first is dense, which every other result is checked against."""


@dataclass(frozen=True)
class Row:
    work: str
    kernel: str
    tuned_ms: float
    peer: str
    peer_ms: float | None
    target: float | None


def pruned_linear(name: str, keep: Tensor, rows: int, dtype: torch.dtype, **targets: float) -> Workload:
    outs, ins = keep.shape
    layers = [nn.Linear(ins, outs, device=keep.device, dtype=dtype).requires_grad_(False) for _ in range(LAP)]
    weights, biases = [layer.weight.mul_(keep) for layer in layers], [layer.bias for layer in layers]
    x = torch.randn(rows, ins, device=keep.device, dtype=dtype)

    def converted(convert: Callable[[Tensor], Tensor]) -> Call:
        sparse = [convert(weight.detach()) for weight in weights]
        return lambda i: linear(x, sparse[i], biases[i])

    def csr_product(columns: Tensor) -> Call:
        sparse = [_csr(weight) for weight in weights]
        return lambda i: torch.addmm(biases[i][:, None], sparse[i], columns).T

    settings: dict[str, list[Callable[[], Call]]] = {
        "cuBLAS": [lambda: converted(lambda weight: weight)],
        "BSR": [lambda: converted(lambda weight: weight.to_sparse_bsr((64, 64)))],
        # The second is handed its input already transposed.
        "CSR": [lambda: csr_product(x.T), lambda: csr_product(x.T.contiguous())],
    }
    peers = [Peer(peer, target, settings[peer]) for peer, target in targets.items()]
    model = nn.ModuleList(layers)
    return Workload(name, model, lambda i: model[i](x), peers)


def bitmap_linear(name: str, keep: Tensor, rows: int, target: float) -> Workload:
    dense = pruned_linear(name, keep, rows, torch.bfloat16, cuBLAS=target)
    layers: Any = dense.model
    for index, layer in enumerate(layers):
        layers[index] = sparta_tune.nn.BitmapLinear(layer.weight, layer.bias, mask=keep)
    return dense


def _csr(weight: Tensor) -> Tensor:
    csr = weight.detach().to_sparse_csr()
    return torch.sparse_csr_tensor(csr.crow_indices().int(), csr.col_indices().int(), csr.values(), csr.shape)


def attention(
    name: str, device: torch.device, tokens: int, heads: int, block: int, target: float
) -> Workload:
    count = -(-tokens // block)
    layout = (torch.rand(count, count) < 0.1 - 0.9 / count) | torch.eye(count, dtype=torch.bool)
    mask = Mask.from_blocks(layout, block, (tokens, tokens))
    module, layout = sparta_tune.nn.SparseAttention(mask), layout.to(device)
    q, k, v = (torch.randn(1, heads, tokens, 64, device=device, dtype=torch.bfloat16) for _ in range(3))

    def sdpa() -> Call:
        bias = q.new_zeros(tokens, tokens).masked_fill_(~mask.to_dense(device), -torch.inf)
        return lambda _: scaled_dot_product_attention(q, k, v, bias)

    def flex(size: int) -> Call:
        def keeps(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return layout[query // block, key // block]

        blocks = create_block_mask(keeps, None, None, tokens, tokens, device, BLOCK_SIZE=size)
        options: Any = {} if size == 128 else {"BLOCK_M": size, "BLOCK_N": size}
        compiled: Any = torch.compile(flex_attention, dynamic=False)
        return lambda _: compiled(q, k, v, block_mask=blocks, kernel_options=options)

    flexes = [functools.partial(flex, size) for size in ((128,) if block % 128 == 0 else (128, 64, 32))]
    peers = [Peer("masked SDPA", None, [sdpa]), Peer("FlexAttention", target, flexes)]
    return Workload(name, module, lambda _: module(q, k, v), peers)


def softmax(name: str, device: torch.device, shape: tuple[int, int, int]) -> Workload:
    keep = torch.rand(shape[1:]) > 0.99
    keep[:, 0] |= ~keep.any(1)  # Dense gives NaN for an empty row.
    module, dropped = sparta_tune.nn.SparseSoftmax(nn.Softmax(-1), keep), ~keep.to(device)
    x = torch.rand(shape, device=device, dtype=torch.bfloat16)
    dense = Peer("dense", 2, [lambda: lambda _: x.masked_fill(dropped, -torch.inf).softmax(-1)])
    return Workload(name, module, lambda _: module(x), [dense])


def workloads(device: torch.device, shrink: int = 1) -> list[Callable[[], Workload]]:
    """Built one at a time. `shrink` divides the sizes, for a dry run."""
    size, half = 4096 // shrink, torch.bfloat16

    def kept(side: int, density: float, block: int = 1) -> Tensor:
        layout = torch.rand(side // block, side // block, device=device) < density
        layout[0, 0] = True
        return layout.repeat_interleave(block, 0).repeat_interleave(block, 1)

    def decoding(rows: int, target: float) -> Workload:
        keep = torch.rand(14336 // shrink, size, device=device) < 0.5
        return bitmap_linear(f"14336x4096 as a bitmap, {rows} rows, bf16, 50%", keep, rows, target)

    square, tokens = "4096x4096, 4096 rows", "attention, 16 heads of 64, 8192 tokens, bf16, 90%"
    heads, side = max(1, 16 // shrink), max(16, 64 // shrink)
    return [
        lambda: pruned_linear(
            f"{square}, bf16, 90% in 64x64 blocks", kept(size, 0.1, side), size, half, cuBLAS=3, BSR=1.2
        ),
        lambda: pruned_linear(
            f"{square}, fp32, 95%", kept(size, 0.05), size, torch.float32, cuBLAS=2.5, CSR=2
        ),
        lambda: pruned_linear("8192x8192, one row, bf16, 90%", kept(2 * size, 0.1), 1, half, cuBLAS=3),
        lambda: pruned_linear(f"{square}, bf16, 50%", kept(size, 0.5), size, half, cuBLAS=0.95),
        lambda: decoding(1, 1.4),
        lambda: decoding(16, 1.2),
        lambda: attention(f"{tokens} in blocks of 128", device, 2 * size, heads, 128, 1),
        lambda: attention(f"{tokens} in blocks of 40 (partial tiles)", device, 2 * size, heads, 40, 1.5),
        lambda: softmax("softmax, 64x2048x1024, bf16, 99%", device, (64 // shrink, size // 2, size // 4)),
    ]


@torch.no_grad()
def measure(workload: Workload, cache_dir: Path, seconds: float = 1.5, **options: Any) -> list[Row]:
    def lap(call: Call) -> Callable[[], object]:
        return lambda: [call(i) for i in range(LAP)]

    report = sparta_tune.tune(workload.model, lambda _: lap(workload.call)(), cache_dir=cache_dir, **options)
    expected = workload.peers[0].settings[0]()(0).float()

    def checked(call: Call) -> Callable[[], object]:
        error = float((call(0).float() - expected).norm() / expected.norm())
        if not error < 0.02:
            raise ArithmeticError(f"its result differs from dense by {error:.1e} of the norm")
        return lap(call)

    calls = {"tuned": checked(workload.call)}
    for peer in workload.peers:
        for number, prepare in enumerate(peer.settings):
            try:
                calls[f"{peer.name}/{number}"] = checked(prepare())
            except Exception as error:  # One setting that this torch lacks should not cost the whole table.
                print(
                    f"{peer.name} (setting {number}) is left out: {type(error).__name__}: {str(error)[:200]}"
                )
    wait = torch.cuda.synchronize if expected.is_cuda else torch.cpu.synchronize
    times = {name: ms / LAP for name, ms in medians(calls, seconds=seconds, synchronize=wait).items()}

    def best(peer: Peer) -> float | None:
        return min((ms for name, ms in times.items() if name.startswith(f"{peer.name}/")), default=None)

    kernel = report.layers[0].kernel
    return [Row(workload.name, kernel, times["tuned"], p.name, best(p), p.target) for p in workload.peers]


def table(title: str, rows: list[Row]) -> Table:
    shown = Table("work", "kernel", "ms", "peer", "peer's ms", "speed-up", "target", title=Text(title))
    for row in rows:
        measured, verdict = ["-", "-"], ""
        if row.peer_ms:
            measured = [f"{row.peer_ms:.4f}", f"{row.peer_ms / row.tuned_ms:.2f}x"]
            verdict = "met" if row.peer_ms / row.tuned_ms >= (row.target or 0) else "MISSED"
        target = f"{row.target}x {verdict}" if row.target else ""
        shown.add_row(row.work, row.kernel, f"{row.tuned_ms:.4f}", row.peer, *measured, target)
    return shown


def main(
    cache_dir: Path | None = None, tuning_seconds: float = TUNING_SECONDS, rows: Path | None = None
) -> None:
    """Tune and time each workload. Winners and trial logs go to CACHE_DIR, by default a new folder.

    ROWS gets the figures as JSON, after each workload.
    """
    try:
        device = open_device("cuda")
        compiler = device.compiler()
    except Unavailable as error:
        print(f"Skipped: this benchmark needs an NVIDIA GPU, and {error}")
        return
    cache_dir = cache_dir or Path(tempfile.mkdtemp(prefix="sparta_tune_gpu_"))
    torch.manual_seed(0)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    found: list[Row] = []
    try:
        for build in workloads(device.torch_device):
            workload = build()
            print(f"Tuning {workload.name}", flush=True)
            found += measure(workload, cache_dir, time_budget=tuning_seconds)
            if rows:
                rows.write_text(json.dumps([asdict(row) for row in found]))
    finally:
        title = f"{device.signature['device']}, torch {torch.__version__}, {compiler}"
        Console(width=160).print(table(title, found))
        print(f"Trial logs: {cache_dir / 'logs'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=main.__doc__)  # typer would need pydantic
    parser.add_argument("--cache-dir", type=Path)
    parser.add_argument("--tuning-seconds", type=float, default=TUNING_SECONDS)
    parser.add_argument("--rows", type=Path)
    main(**vars(parser.parse_args()))
