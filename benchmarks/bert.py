"""BERT-base with its encoder pruned to 90% by magnitude: `python -m benchmarks.bert`.

It times the model beside dense torch and any `--peers`. With an empty `--cache-dir` it also shows what
tuning costs, and with `--load` what a server's start-up does.
"""

import argparse
import copy
import math
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

import sparta_tune
from benchmarks import linear, peers
from benchmarks.processes import peak_megabytes, worker_megabytes
from benchmarks.timing import machine
from sparta_tune.ops import PRECISIONS

TOKENS = 128


def with_csr(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and name.startswith("encoder."):
            model.set_submodule(name, linear.TorchCsr(module))
    return model


def tune_or_load(model: nn.Module, ids: Tensor, precision: str | None, arguments: argparse.Namespace) -> None:
    options = {"cache_dir": arguments.cache_dir, "precision": precision, "fuse": arguments.fuse}
    options["max_error"] = math.inf  # as for the peers: this ruined model magnifies any rounding
    title, before, start = precision or "float32", peak_megabytes(), time.monotonic()
    if arguments.load:
        sparta_tune.load(model, ids, strict=True, **options)
        imported = sorted({"tvm", "xgboost"} & set(sys.modules))
        print(f"  {title}: loaded in {time.monotonic() - start:.1f} s; imported: {imported}")
        return
    report = sparta_tune.tune(model, ids, max_trials=arguments.max_trials, **options)
    print(f"  {title}: tuned in {time.monotonic() - start:.0f} s and {report.trials} trials")
    own, worker = peak_megabytes() - before, worker_megabytes()
    print(f"    peak memory: {own:.0f} MB more here, and {worker:.0f} MB in the worker")
    shares = ", ".join(f"{part} {share:.0%}" for part, share in report.time_split.items())
    print(f"    its time goes to: {shares}", *report.notes, sep="\n    ")


@torch.no_grad()
def main() -> None:
    parser = linear.parser(__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 1])
    parser.add_argument("--precision", nargs="+", choices=["float32", *PRECISIONS], default=["float32"])
    parser.add_argument("--fuse", action="store_true")
    parser.add_argument("--blocks", type=int, default=12, help="keep only so many, for a quick trial")
    parser.add_argument("--max-trials", type=int)
    parser.add_argument("--load", action="store_true", help="only time `load` from the cache")
    parser.add_argument("--against", metavar="CACHE", help="also time the winners in another cache")
    parser.add_argument("--csr", action="store_true", help="also time torch's CSR")
    peers.add_arguments(parser)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(machine())
    dense = AutoModel.from_pretrained("google-bert/bert-base-uncased").eval()
    del dense.encoder.layer[arguments.blocks :]
    sparta_tune.sparsify.prune(dense.encoder, 0.9)
    tuned = {precision: copy.deepcopy(dense) for precision in arguments.precision}

    for batch in arguments.batches:
        print(f"\n{batch}x{TOKENS} tokens")
        ids = torch.randint(1000, 30000, (batch, TOKENS))
        ours: dict[str, Any] = {}
        for name, model in tuned.items():
            precision = None if name == "float32" else name
            tune_or_load(model, ids, precision, arguments)
            ours[f"sparta_tune, {name}"] = model
            if "torch.compile" in arguments.peers:
                ours[f"sparta_tune, {name}, compiled"] = peers.compiled(model)
            if arguments.against:
                ours[f"the other cache, {name}"] = other = copy.deepcopy(dense)
                options = {
                    "precision": precision,
                    "fuse": arguments.fuse,
                    "strict": True,
                    "max_error": math.inf,
                }
                sparta_tune.load(other, ids, cache_dir=arguments.against, **options)
        if not arguments.load:
            peers.race(
                arguments, dense, ours | ({"torch CSR": with_csr(dense)} if arguments.csr else {}), ids
            )


if __name__ == "__main__":
    main()
