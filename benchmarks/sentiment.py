"""How often int8 changes the answer of distilbert's SST-2 classifier, pruned to 50% by magnitude.

    python -m benchmarks.sentiment [--text FILE]

The target is the same answer as in float32 for 97% of sentences. No data set is downloaded, so these are
not SST-2's sentences: half come from Python's own documentation, and mostly have no sentiment, and half
are reviews generated from templates. `--text` takes your own instead, one a line.
"""

import copy
import random
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import sparta_tune
from benchmarks import linear
from benchmarks.timing import machine

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH, TOKENS = 32, 32
SUBJECTS = ["the film", "the plot", "the acting", "the script", "the ending", "this sequel", "the score"]
DEGREES = ["", "rather ", "utterly ", "never ", "at times ", "not quite ", "surprisingly ", "hardly "]
QUALITIES = (
    "moving funny clever gripping warm charming original honest "
    "dull clumsy tedious shallow muddled lifeless predictable forgettable long quiet strange familiar"
)
TEMPLATES = [
    "{0}.",
    "{0}, and {1}.",
    "{0}, but {1}.",
    "although {0}, {1}.",
    "i was told that {0}; in fact {1}.",
]


def reviews(count: int, chance: random.Random) -> list[str]:
    def clause() -> str:
        return f"{chance.choice(SUBJECTS)} is {chance.choice(DEGREES)}{chance.choice(QUALITIES.split())}"

    return [chance.choice(TEMPLATES).format(clause(), clause()) for _ in range(count)]


def documentation(count: int, chance: random.Random) -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,140}\.", text)))
    return chance.sample(found, min(count, len(found)))


def logits(model: Any, tokens: Any) -> Tensor:
    batches = zip(tokens["input_ids"].split(BATCH), tokens["attention_mask"].split(BATCH), strict=True)
    return torch.cat([model(ids, mask).logits for ids, mask in batches])


@torch.no_grad()
def main() -> None:
    parser = linear.parser(__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file with a sentence on each line")
    parser.add_argument("--count", type=int, default=256, help="sentences of each kind, without --text")
    parser.add_argument("--max-trials", type=int)
    arguments = parser.parse_args()
    chance, count = random.Random(0), arguments.count
    texts = {
        "Python's documentation": documentation(count, chance),
        "Generated reviews": reviews(count, chance),
    }
    if path := arguments.text:
        texts = {str(path): [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]}
    if not all(texts.values()):
        parser.error("there is no sentence to classify")
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    dense = transformers.AutoModelForSequenceClassification.from_pretrained(NAME).eval()
    sparta_tune.sparsify.prune(dense.distilbert, 0.5)
    tuned, sample = copy.deepcopy(dense), torch.randint(1000, 30000, (BATCH, TOKENS))
    options = {"cache_dir": arguments.cache_dir, "max_trials": arguments.max_trials}
    report = sparta_tune.tune(tuned, sample, precision="int8", **options)
    in_int8 = sum(layer.precision == "int8" for layer in report.layers)
    print(f"{machine()}\n{in_int8} of {len(report.layers)} layers run in int8.\n")
    print(
        "| Text | Sentences | Positive in float32 | The same answer | Logits' error |\n" + "| --- " * 5 + "|"
    )
    for title, sentences in texts.items():
        # Whole batches of the tuned size: with fewer rows, a layer might choose float32, and agree unearned.
        filled = sentences + sentences[:1] * (-len(sentences) % BATCH)
        tokens = tokenizer(
            filled, padding=True, truncation=True, pad_to_multiple_of=TOKENS, return_tensors="pt"
        )
        exact, found = (logits(model, tokens)[: len(sentences)] for model in (dense, tuned))
        positive, same = exact.argmax(1).double().mean(), (exact.argmax(1) == found.argmax(1)).double().mean()
        error = (found - exact).norm() / exact.norm()
        print(f"| {title} | {len(sentences)} | {positive:.0%} | {same:.1%} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
