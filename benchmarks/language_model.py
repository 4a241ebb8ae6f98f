"""A pruned Llama through `from_pretrained`, `tune` and `generate`, beside dense bfloat16 torch and llama.cpp.

    python -m benchmarks.language_model FOLDER --sparsity 0.5 --batches 2 4 8 --prompts 64 512
    python -m benchmarks.language_model FOLDER --precision int8 --llama-cpp /tmp/llama/bin/python
    python -m benchmarks.language_model FOLDER --size 7b --blocks 32 --precision int8 --alone

FOLDER keeps the checkpoints and the winners, so a second run only loads and measures.
"""

import argparse
import contextlib
import copy
import functools
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

import sparta_tune
from benchmarks import llama_checkpoint
from benchmarks.processes import peak_megabytes, reset_peaks, resident_megabytes, worker_megabytes
from benchmarks.timing import machine, medians
from sparta_tune.nn import BitmapLinear


def generate(model: Any, batch: int, prompt: int, tokens: int) -> Any:
    ids = torch.randint(model.config.vocab_size, (batch, prompt))
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)


def prepared(options: argparse.Namespace) -> tuple[Any, Path]:
    """The tuned model. A tiny one goes first, so that no import, here or in the worker, counts as memory."""
    cache = options.folder / "winners"
    for size, blocks, vocabulary in [("tiny", 1, 256), (options.size, options.blocks, 32_000)]:
        folder = options.folder / f"{size}-{blocks}-{options.sparsity.replace(':', 'of')}"
        if not (folder / "model.safetensors.index.json").exists():
            llama_checkpoint.write(folder, size, blocks, options.sparsity, vocabulary)
        reset_peaks()
        before, idle_worker, start = resident_megabytes(), worker_megabytes(), time.monotonic()
        model = sparta_tune.from_pretrained(AutoModelForCausalLM, folder, precision=options.precision)
        loaded, load_peak = time.monotonic(), peak_megabytes() - before
        sample = functools.partial(generate, batch=1, prompt=options.sample, tokens=2)
        if options.cached:
            report = sparta_tune.load(model, sample, cache_dir=cache, strict=True)
        else:
            report = sparta_tune.tune(model, sample, cache_dir=cache, force=options.force or size == "tiny")
    size, peak, seconds = resident_megabytes() - before, peak_megabytes() - before, time.monotonic() - loaded
    layers = [m for m in model.model.layers.modules() if isinstance(m, nn.Linear)]
    dense = [m.in_features * m.out_features * 2 / 2**20 for m in layers]
    head, embedding = model.lm_head.weight.nbytes / 2**20, model.model.embed_tokens.weight.nbytes / 2**20
    print(f"loading {loaded - start:.1f} s; tuning {seconds:.1f} s, with {report.trials} trials and checks")
    print(
        f"resident {size:.0f} MiB; the blocks {(size - head - embedding) / sum(dense):.3f} of dense bfloat16"
    )
    print(f"peak beyond that: loading {load_peak - size:.0f} MiB, tuning {peak - size:.0f}, ", end="")
    print(f"the worker {worker_megabytes() - idle_worker:.0f} beyond its idle {idle_worker:.0f}")
    print(
        f"the largest layer in bfloat16: {max(dense):.0f} MiB in a block, {embedding:.0f} the head",
        flush=True,
    )
    return model, folder


def as_dense(model: Any) -> Any:
    layers = {id(layer): layer.to_linear() for layer in model.modules() if isinstance(layer, BitmapLinear)}
    return copy.deepcopy(model, layers)


def llama_cpp(
    stack: contextlib.ExitStack, python: str, folder: Path, kind: str, tokens: int
) -> Callable[[], None]:
    script = Path(__file__).with_name("llama_cpp_peer.py")
    command = [python, "-P", str(script), str(folder), kind, str(torch.get_num_threads())]
    log, pipe = stack.enter_context((folder / f"{kind}.log").open("w")), subprocess.PIPE
    peer: Any = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True))

    def answer() -> None:
        if not peer.stdout.readline():
            raise RuntimeError(f"llama.cpp has ended: see {log.name}")

    def decode() -> None:
        print(tokens, file=peer.stdin, flush=True)
        answer()

    answer()
    return decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=llama_checkpoint.SIZES, default="1b")
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--sparsity", default="0.5", help='a fraction, or "2:4"')
    parser.add_argument("--precision", choices=["int8"])
    parser.add_argument("--sample", type=int, default=8, help="tokens in the prompt that tune is given")
    parser.add_argument("--tokens", type=int, default=16, help="to decode in a timed call; 0 times nothing")
    parser.add_argument("--batches", type=int, nargs="*", default=[])
    parser.add_argument("--prompts", type=int, nargs="*", default=[])
    parser.add_argument("--llama-cpp", metavar="PYTHON", help="see llama_cpp_peer.py")
    parser.add_argument("--alone", action="store_true", help="never hold the dense model")
    parser.add_argument("--force", action="store_true", help="tune again")
    parser.add_argument("--cached", action="store_true", help="load the winners of an earlier run")
    options = parser.parse_args()
    print(machine())
    model, folder = prepared(options)
    if not (tokens := options.tokens):
        return
    models = (
        {"sparta_tune": model} if options.alone else {"sparta_tune": model, "dense torch": as_dense(model)}
    )
    work = {f"batch {batch}": (batch, 1, tokens) for batch in (1, *options.batches)}
    work |= {f"prompt {length}": (1, length, 1) for length in options.prompts}
    with contextlib.ExitStack() as stack:
        for name, sizes in work.items():
            calls: dict[str, Any] = {who: functools.partial(generate, m, *sizes) for who, m in models.items()}
            for kind in ("Q8_0", "Q4_0") if options.llama_cpp and name == "batch 1" else ():
                calls[f"llama.cpp {kind}"] = llama_cpp(stack, options.llama_cpp, folder, kind, tokens)
            # The pause lets the last one's threads stop spinning.
            times = medians(calls, seconds=0, least=3, pause=0.05)
            count, own = sizes[0] * sizes[1] * sizes[2], times["sparta_tune"]
            parts = [f"{who} {count / ms * 1e3:.1f} tokens/s ({ms / own:.2f}x)" for who, ms in times.items()]
            print(f"{name}: {', '.join(parts)}", flush=True)


if __name__ == "__main__":
    main()
