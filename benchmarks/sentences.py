"""Two labelled tasks in int8, against OpenVINO's int8: `python -m benchmarks.sentences FOLDER`.

FOLDER has `stsb_test.csv` (sentence1, sentence2, score) and `sst2_test.csv` (sentence, label).
A time is that of one pass over the sentences, which are tokenised beforehand.
"""

import argparse
import contextlib
import copy
import csv
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import scipy.stats
import torch
import transformers
from torch import Tensor, nn

import sparta_tune
from benchmarks import linear, peers
from benchmarks.timing import machine

Batch = dict[str, Tensor]
BATCH = 32


class Embedder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(name)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.unsqueeze(-1).float()
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        return (tokens * mask).sum(1) / mask.sum(1).clamp(min=1)


class Task(NamedTuple):
    name: str
    build: Callable[[str], Any]
    columns: tuple[str, ...]
    score: Callable[[Tensor, list[dict[str, str]]], float]
    heads: int
    neurons: int
    """What each block keeps where the model is cut."""


def spearman(embeddings: Tensor, rows: list[dict[str, str]]) -> float:
    cosines = torch.cosine_similarity(embeddings[::2], embeddings[1::2])
    return float(scipy.stats.spearmanr(cosines, [float(row["score"]) for row in rows])[0])


def accuracy(logits: Tensor, rows: list[dict[str, str]]) -> float:
    return float((logits.argmax(1) == torch.tensor([int(row["label"]) for row in rows])).float().mean())


TASKS = {
    "stsb": Task(
        "sentence-transformers/all-MiniLM-L6-v2", Embedder, ("sentence1", "sentence2"), spearman, 6, 512
    ),
    "sst2": Task(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification.from_pretrained,
        *(("sentence",), accuracy, 4, 768),
    ),
}


def smaller(dense: nn.Module, task: Task, in_place: bool) -> nn.Module:
    """With random heads and neurons gone: cut out, or `in_place` as zeros in the layers that read them."""
    model, chance = copy.deepcopy(dense), torch.Generator().manual_seed(0)
    for _, reader, size in _sublayers(model):
        kept = torch.randperm(reader.in_features // size, generator=chance) < (
            task.neurons if size == 1 else task.heads
        )
        reader.weight.data = reader.weight * kept.repeat_interleave(size)
    return model if in_place else cut_to_size(model)


def cut_to_size(model: nn.Module) -> nn.Module:
    """In place, without the heads and neurons that only zeros read. A sublayer keeps at least one."""
    for writers, reader, size in _sublayers(model):
        kept = reader.weight.any(0).view(-1, size).any(1)
        kept[0] |= ~kept.any()
        kept = kept.repeat_interleave(size)
        reader.weight.data = reader.weight[:, kept].contiguous()
        for layer in writers:
            layer.weight.data, layer.bias.data = layer.weight[kept], layer.bias[kept]
    return model


def _sublayers(model: nn.Module) -> Iterator[tuple[list[nn.Linear], nn.Linear, int]]:
    """The layers that write each, the one that reads it, and the width of a head or a neuron."""
    for block in next(module for module in model.modules() if isinstance(module, nn.ModuleList)):
        *projections, out, up, down = [layer for layer in block.modules() if isinstance(layer, nn.Linear)]
        yield from [(projections, out, out.in_features // 12), ([up], down, 1)]


def batches(tokenizer: Any, texts: Sequence[str], size: int) -> list[Batch]:
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return [dict(tokenizer(list(texts[at : at + size]), **options)) for at in range(0, len(texts), size)]


def tuned(model: nn.Module, sample: list[Batch], arguments: argparse.Namespace) -> nn.Module:
    model, start = copy.deepcopy(model), time.monotonic()
    options = {"precision": "int8", "fuse": True, "cache_dir": arguments.cache_dir}
    report = (sparta_tune.load if arguments.load else sparta_tune.tune)(
        model, lambda m: [m(**batch) for batch in sample], **options
    )
    print(f"  ready in {time.monotonic() - start:.0f} s; still in torch: {', '.join(report.in_torch) or '-'}")
    return model


def race(
    title: str,
    ours: dict[str, tuple[nn.Module, list[Batch]]],
    peer: Any,
    arguments: argparse.Namespace,
    pruned: nn.Module | None = None,
) -> None:
    """`peer` is the model and the batches that the engines get. They also run a `pruned` one on those."""
    contenders = {name: peers.here(model, inputs) for name, (model, inputs) in ours.items()}
    with contextlib.ExitStack() as stack:
        for suffix, model in [("", peer[0]), *([(", pruned alike", pruned)] if pruned else [])]:
            files = peers.export(model, peer[1], arguments.peers_dir)
            for name in arguments.peers or ["openvino-int8"]:
                engine = peers.elsewhere(name, files, arguments.peers_dir)
                contenders[name + suffix] = stack.enter_context(engine)
        times = peers.in_turn(contenders, arguments.seconds, 5)
    tokens, first = sum(int(batch["attention_mask"].sum()) for batch in peer[1]), next(iter(times.values()))
    print(f"\n| {title}: {tokens} tokens | ms | Over the first |\n| --- | --- | --- |")
    print(*(f"| {name} | {ms:.1f} | {ms / first:.2f} |" for name, ms in times.items()), sep="\n")


def rows_of(key: str, folder: Path) -> list[dict[str, str]]:
    with open(folder / f"{key}_test.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def run(key: str, task: Task, arguments: argparse.Namespace) -> None:
    rows = rows_of(key, arguments.folder)
    texts = [row[column] for row in rows for column in task.columns]
    dense, tokenizer = task.build(task.name).eval(), transformers.AutoTokenizer.from_pretrained(task.name)
    some = texts[: arguments.sentences]
    by_length = sorted(some, key=lambda text: len(tokenizer(text).input_ids))
    ordered, unordered, singles = (
        batches(tokenizer, *how) for how in [(by_length, BATCH), (some, BATCH), (some[::8], 1)]
    )
    sample = [unordered[0], singles[1]]
    print(f"\n{task.name}")
    if "unpruned" in arguments.parts or "score" in arguments.parts:
        model = tuned(dense, sample, arguments)
    if "unpruned" in arguments.parts:
        real, whole = (
            sum(int(count(b["attention_mask"])) for b in unordered) for count in (torch.sum, torch.numel)
        )
        others = {f"in the file's order, {1 - real / whole:.0%} padding": (model, unordered)}
        race("Batches", {"sparta_tune": (model, ordered)} | others, (dense, ordered), arguments)
        race(
            f"{len(singles)} sentences, one at a time",
            {"sparta_tune": (model, singles)},
            (dense, singles),
            arguments,
        )
    if "cut" in arguments.parts:
        cut, zeroed = (smaller(dense, task, in_place) for in_place in (False, True))
        ours = {
            name: (tuned(own, sample, arguments), ordered)
            for name, own in [("cut to size", cut), ("zeroed in place", zeroed)]
        }
        race(f"{task.heads} heads and {task.neurons} neurons", ours, (cut, ordered), arguments)
    if "score" in arguments.parts:
        every = batches(tokenizer, texts, BATCH)
        before, after = (task.score(peers.first_output(one, every), rows) for one in (dense, model))
        print(f"\nThe score is {after:.4f}, and {before:.4f} dense: {after / before:.2%}.")


@torch.no_grad()
def main() -> None:
    parser, parts = linear.parser(__doc__), ["unpruned", "cut", "score"]
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sentences", type=int, default=512, help="how many to time")
    parser.add_argument("--seconds", type=float, default=6, help="how long to time each comparison")
    parser.add_argument("--load", action="store_true", help="take the winners from the cache")
    peers.add_arguments(parser)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(machine())
    for key in arguments.tasks:
        run(key, TASKS[key], arguments)


if __name__ == "__main__":
    main()
