"""ResNet-50 with its convolutions pruned to 90% by magnitude: `python -m benchmarks.resnet [--fuse]`.

Dense torch and the tuned model each run in both memory formats.
"""

import copy
import time
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForImageClassification

import sparta_tune
from benchmarks import linear, peers
from benchmarks.timing import machine

FORMATS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}


@torch.no_grad()
def main() -> None:
    parser = linear.parser(__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS), help="to tune")
    parser.add_argument("--fuse", action="store_true")
    peers.add_arguments(parser)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(machine())
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    sparta_tune.sparsify.prune(model, 0.9, types=nn.Conv2d)

    for batch in arguments.batches:
        print(f"\n{batch} x 3x224x224")
        images = torch.randn(batch, 3, 224, 224)
        ours: dict[str, Any] = {}
        for name, layout in FORMATS.items():
            dense, x = copy.deepcopy(model).to(memory_format=layout), images.to(memory_format=layout)
            if layout is torch.channels_last:
                ours[f"dense torch, {name}"] = lambda _, dense=dense, x=x: dense(x)
            if name in arguments.formats:
                tuned, start = copy.deepcopy(dense), time.monotonic()
                report = sparta_tune.tune(tuned, x, cache_dir=arguments.cache_dir, fuse=arguments.fuse)
                took = f"tuned in {time.monotonic() - start:.0f} s and {report.trials} trials"
                expected = dense(x).logits
                error = (tuned(x).logits - expected).norm() / expected.norm()
                before, after = (
                    sum(getattr(r, ms) for r in report.layers) for ms in ("dense_ms", "tuned_ms")
                )
                print(f"  {name}: {took}; error {error:.0e}; convolutions {before:.1f} to {after:.1f} ms")
                ours[f"sparta_tune, {name}"] = lambda _, tuned=tuned, x=x: tuned(x)
        if "torch.compile" in arguments.peers:
            ours["sparta_tune, compiled"] = peers.compiled(tuned)
        peers.race(arguments, model, ours, images, seconds=6)


if __name__ == "__main__":
    main()
