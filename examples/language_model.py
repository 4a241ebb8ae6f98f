"""Prune a language model to 50%, save it, and load it back small and fast: in bfloat16, then in int8.

    python examples/language_model.py [MODEL] [FOLDER]

MODEL is a causal language model's name, by default SmolLM2-135M-Instruct. FOLDER keeps the pruned model.
"""

import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparta_tune
from sparta_tune import sparsify

LENGTH, TOKENS = 256, 100


def prune_and_save(name: str, calibration: torch.Tensor, folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sparsify.prune(model, 0.5, "wanda", calibration=calibration.split(4))
    model.to(torch.bfloat16).save_pretrained(folder)


def describe(label: str, model: Any, ids: torch.Tensor, held_out: torch.Tensor) -> Any:
    with torch.no_grad():
        perplexity = torch.stack([model(part, labels=part).loss for part in held_out.split(1)]).mean().exp()
    start = time.perf_counter()
    tokens = model.generate(ids, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
    speed = TOKENS / (time.perf_counter() - start)
    size = sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())
    print(
        f"{label}: {size / 1e6:.0f} MB, {speed:.0f} tokens a second, perplexity {perplexity:.2f}", flush=True
    )
    return tokens[0]


def main(name: str, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = tokenizer("\n".join(topics.values())[:100_000], return_tensors="pt", verbose=False).input_ids
    calibration, held_out = text[0, : 24 * LENGTH].view(24, LENGTH).split([16, 8])
    ids = tokenizer("A for loop in Python", return_tensors="pt").input_ids
    if not (folder / "config.json").exists():
        prune_and_save(name, calibration, folder)

    describe("pruned, in plain torch", AutoModelForCausalLM.from_pretrained(folder), ids, held_out)
    for precision in (None, "int8"):
        model = sparta_tune.from_pretrained(AutoModelForCausalLM, folder, precision=precision)
        sparta_tune.tune(model, lambda m: m.generate(ids, max_new_tokens=4))
        tokens = describe(f"compressed, in {precision or 'bfloat16'}", model, ids, held_out)
    print(tokenizer.decode(tokens[:40]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
        main(name, Path(sys.argv[2] if len(sys.argv) > 2 else scratch))
