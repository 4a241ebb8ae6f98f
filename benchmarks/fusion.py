"""What `fuse=True` gains: `python -m benchmarks.fusion [minilm vit whisper half_dead]`.

Each model is timed fused and unfused, beside dense torch and any `--peers`. For BERT, see `bert.py --fuse`.
"""

import argparse
import copy
import time
from typing import Any

import torch
import transformers
from torch import nn

import sparta_tune
from benchmarks import linear, peers
from benchmarks.timing import machine


def pruned(name: str, sparsity: float, arguments: argparse.Namespace, **options: Any) -> Any:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **options).eval()
    model = model.encoder if model.config.is_encoder_decoder else model
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    del blocks[arguments.blocks :]
    sparta_tune.sparsify.prune(blocks, sparsity)
    return model


def compare(
    title: str, dense: nn.Module, inputs: peers.Inputs, arguments: argparse.Namespace, **others: Any
) -> None:
    """`others` has more contenders by name, and perhaps a `precision`."""
    print(f"\n{title}")
    options = {name: getattr(arguments, name) for name in ("cache_dir", "max_trials")}
    options["precision"] = others.pop("precision", None)
    ours = {"unfused": copy.deepcopy(dense), "fused": copy.deepcopy(dense)}
    for name, model in ours.items():
        start = time.monotonic()
        if arguments.load:
            report = sparta_tune.load(
                model,
                inputs,
                cache_dir=arguments.cache_dir,
                precision=options["precision"],
                fuse=name == "fused",
            )
        else:
            report = sparta_tune.tune(model, inputs, fuse=name == "fused", **options)
        kernels = sorted({entry.kernel for entry in report.regions or report.layers})
        print(f"  {name}: {time.monotonic() - start:.0f} s and {report.trials} trials; {', '.join(kernels)}")
    peers.race(arguments, dense, ours | others, inputs, seconds=arguments.seconds, least=5)


def minilm(arguments: argparse.Namespace) -> None:
    dense = pruned("sentence-transformers/all-MiniLM-L6-v2", 0.8, arguments)
    for size in arguments.sizes:
        ids = torch.randint(1000, 30000, tuple(map(int, size.split("x"))))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        compare(f"all-MiniLM-L6-v2 at 80% in int8, {size} tokens", dense, inputs, arguments, precision="int8")


def vit(arguments: argparse.Namespace) -> None:
    dense = pruned("google/vit-base-patch16-224", 0.9, arguments, add_pooling_layer=False)
    compare("ViT-base at 90%, one image", dense, torch.randn(1, 3, 224, 224), arguments)


def whisper(arguments: argparse.Namespace) -> None:
    dense = pruned("openai/whisper-tiny", 0.9, arguments)
    compare("Whisper-tiny's encoder at 90%, 30 seconds", dense, torch.randn(1, 80, 3000), arguments)


def half_dead(arguments: argparse.Namespace) -> None:
    up, down, alive = nn.Linear(768, 3072), nn.Linear(3072, 768), torch.randperm(3072) < 1536
    up.weight[~alive] = 0
    small_up, small_down = nn.Linear(768, 1536), nn.Linear(1536, 768)
    small_up.load_state_dict({"weight": up.weight[alive], "bias": up.bias[alive]})
    constant = down.weight[:, ~alive] @ nn.functional.gelu(up.bias[~alive])
    small_down.load_state_dict({"weight": down.weight[:, alive], "bias": down.bias + constant})
    dense, by_hand = (nn.Sequential(a, nn.GELU(), b).eval() for a, b in [(up, down), (small_up, small_down)])
    for rows in arguments.rows:
        title = f"768, 3072, 768 with half of the first layer's rows dead, {rows} rows"
        compare(title, dense, torch.randn(rows, 768), arguments, **{"shrunk by hand": by_hand})


@torch.no_grad()
def main() -> None:
    known = {workload.__name__: workload for workload in (minilm, vit, whisper, half_dead)}
    parser = linear.parser(__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(known))
    parser.add_argument("--sizes", nargs="+", default=["1x12", "8x32", "16x128"], help="for minilm")
    parser.add_argument("--rows", nargs="+", type=int, default=[512, 16, 1], help="for half_dead")
    parser.add_argument("--blocks", type=int, default=12, help="keep only so many, for a quick trial")
    parser.add_argument("--max-trials", type=int)
    parser.add_argument("--load", action="store_true", help="take the winners from the cache, with no check")
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each comparison")
    peers.add_arguments(parser)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(machine())
    for name in arguments.workloads:
        torch.manual_seed(0)
        known[name](arguments)


if __name__ == "__main__":
    main()
