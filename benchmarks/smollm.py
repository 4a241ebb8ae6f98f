"""SmolLM2-135M with its blocks pruned to 2:4, tuned through `generate`: `python -m benchmarks.smollm`.

With an empty `--cache-dir` it shows what tuning costs for many small layers at two row counts.
"""

import copy
import functools
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparta_tune
from benchmarks import linear
from benchmarks.timing import machine, medians
from sparta_tune import sparsify

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [{"role": "user", "content": "Why is the sky blue?"}]
NEW_TOKENS = 16


@torch.no_grad()
def main() -> None:
    parser = linear.parser(__doc__)
    parser.add_argument("--max-trials", type=int)
    parser.add_argument("--against", metavar="CACHE", help="also time the winners in another cache")
    arguments = parser.parse_args()
    print(machine())
    dense = AutoModelForCausalLM.from_pretrained(NAME).eval()
    sparsify.prune(dense.model.layers, 0.5, score_shaper=sparsify.Runs(4))
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    inputs = tokenizer.apply_chat_template(PROMPT, add_generation_prompt=True, return_tensors="pt")

    def generate(model: Any) -> Any:
        return model.generate(**inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False)

    models = {"dense torch": dense, "sparta_tune": copy.deepcopy(dense)}
    options = {"cache_dir": arguments.cache_dir, "max_trials": arguments.max_trials}
    start = time.monotonic()
    report = sparta_tune.tune(models["sparta_tune"], generate, **options)
    print(
        f"{dense.dtype}: tuned in {time.monotonic() - start:.0f} s and {report.trials} trials", *report.notes
    )
    if arguments.against:
        models["the other cache"] = copy.deepcopy(dense)
        sparta_tune.load(models["the other cache"], generate, cache_dir=arguments.against, strict=True)
    times = medians({name: functools.partial(generate, model) for name, model in models.items()}, seconds=5)
    print(f"{inputs['input_ids'].shape[1]} tokens in and {NEW_TOKENS} out")
    for name, ms in times.items():
        print(f"  {name:<24}{ms:8.1f} ms{times['dense torch'] / ms:7.2f}x")


if __name__ == "__main__":
    main()
