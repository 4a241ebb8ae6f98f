"""`optimize` on a labelled task, against OpenVINO's int8: `python -m benchmarks.optimize FOLDER TASK`.

FOLDER has the files of `benchmarks.sentences`, and unlabelled text in `TASK_calibration.txt`. The metric sees
the even test rows, and the odd rows judge the model once it has been saved and opened again.
"""

import argparse
import copy
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import sparta_tune
from benchmarks import linear, peers
from benchmarks.sentences import BATCH, TASKS, Task, batches, cut_to_size, race, rows_of
from benchmarks.timing import machine


def metric(task: Task, tokenizer: Any, rows: list[dict[str, str]]) -> Callable[[nn.Module], float]:
    texts = [row[column] for row in rows for column in task.columns]
    order = torch.tensor([len(ids) for ids in tokenizer(texts).input_ids]).argsort(stable=True)
    every = batches(tokenizer, [texts[at] for at in order], BATCH)
    return lambda model: task.score(peers.first_output(model, every)[order.argsort()], rows)


@torch.no_grad()
def run(arguments: argparse.Namespace, saved: Path) -> None:
    task, rows = TASKS[arguments.task], rows_of(arguments.task, arguments.folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.name)
    if not arguments.load:
        model = task.build(task.name)
        report = sparta_tune.optimize(
            model,
            (arguments.folder / f"{arguments.task}_calibration.txt").read_text("utf-8-sig").splitlines(),
            keep=arguments.keep,
            metric=None if arguments.no_labels else metric(task, tokenizer, rows[::2]),
            time_budget=arguments.time_budget,
            cache_dir=arguments.cache_dir,
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{report}\n\nThe peak memory was {peak:.1f} GB.", flush=True)
        sparta_tune.save(model, saved)
    dense, model, plain = (task.build(task.name).eval() for _ in range(3))
    sparta_tune.load(model, cache_dir=saved)
    plain.load_state_dict(model.state_dict())
    before, after = map(metric(task, tokenizer, rows[1::2]), (dense, model))
    print(f"On the odd rows it scores {after:.4f}, and {before:.4f} dense: {after / before:.4f}.", flush=True)
    texts = [row[column] for row in rows for column in task.columns][: arguments.sentences]
    ordered = batches(tokenizer, sorted(texts, key=lambda text: len(tokenizer(text).input_ids)), BATCH)
    singles, ours = batches(tokenizer, texts[::8], 1), {"sparta_tune": model}
    if arguments.retune:
        sample, ours["tuned here"] = [ordered[len(ordered) // 2], singles[1]], copy.deepcopy(plain)
        options = {"precision": "int8", "fuse": True, "cache_dir": arguments.cache_dir, "force": True}
        sparta_tune.tune(ours["tuned here"], lambda m: [m(**batch) for batch in sample], **options)
    cut = cut_to_size(plain)
    for title, inputs in [("Batches", ordered), ("One at a time", singles)]:
        race(title, {name: (own, inputs) for name, own in ours.items()}, (dense, inputs), arguments, cut)


def main() -> None:
    parser = linear.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("task", choices=list(TASKS))
    parser.add_argument("--keep", type=float, default=0.99)
    parser.add_argument("--no-labels", action="store_true", help="give optimize no metric")
    parser.add_argument("--time-budget", type=float, default=900)
    parser.add_argument("--out", type=Path, help="where to save the model")
    parser.add_argument("--load", action="store_true", help="take the model from --out")
    parser.add_argument("--retune", action="store_true", help="also tune its weights from the start")
    parser.add_argument("--sentences", type=int, default=512, help="how many to time")
    parser.add_argument("--seconds", type=float, default=6, help="how long to time each comparison")
    peers.add_arguments(parser)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        run(arguments, arguments.out or Path(scratch))


if __name__ == "__main__":
    main()
