"""From a pretrained text model to a deployed one: prune, recover, tune, save and load. See docs/pruning.md.

    python examples/prune_and_deploy.py --text your_corpus.txt

It ends with the quality and speed of each step, beside those of the dense model in int8. It needs the
transformers package.
"""

import argparse
import copy
import statistics
import time
from pathlib import Path
from typing import Any

import torch

import sparta_tune
from sparta_tune import sparsify
from sparta_tune.jobs.text_models import TextModel, read_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="hub name or folder"
    )
    parser.add_argument("--text", type=Path, help="a text file like your real inputs; default: Python's help")
    parser.add_argument("--sparsity", type=float, default=0.7, help="the share of weights to drop")
    parser.add_argument("--block", type=int, nargs=2, default=(1, 1), metavar=("OUT", "IN"), help="as 1 4")
    parser.add_argument("--recover", type=float, default=60, metavar="SECONDS", help="how long to train")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="the most for each call of tune")
    parser.add_argument("--output", type=Path, default=Path("deployed"), help="the folder to save in")
    arguments = parser.parse_args()
    folder = arguments.output

    # The model, batches cut from most of the text, and a measure of quality on the rest.
    task = TextModel(arguments.model, read_text(arguments.text))
    dense, sample, metric = task.model, task.sample, task.metric()
    steps = {"dense": dense}

    def tune(name: str, model: Any, **options: Any) -> None:
        print(f"Tuning: {name}", flush=True)
        steps[name] = copy.deepcopy(model)
        sparta_tune.tune(steps[name], sample, time_budget=arguments.tune, max_trials=4, **options)

    # 1. Prune. The dense model stays, as the teacher.
    model = copy.deepcopy(dense)
    blocks = sparsify.Blocks(*arguments.block)
    sparsify.prune(
        model, arguments.sparsity, "sparsegpt", blocks, calibration=task.calibration(), exclude=task.heads()
    )
    steps["pruned"] = copy.deepcopy(model)

    # 2. Recover.
    print(sparsify.recover(model, dense, task.calibration(None), time_budget=arguments.recover))
    steps["recovered"] = model

    # 3. Tune: exactly, then in int8 and fused. The dense model gets the same chance.
    tune("tuned", model)
    tune("tuned, int8", model, precision="int8", fuse=True)
    tune("dense, int8", dense, precision="int8", fuse=True)

    # 4. Save. An ordinary checkpoint, with its tokenizer and pooling, and the kernels.
    sparta_tune.save(steps["tuned, int8"], folder)

    # 5. Load, as a server would: nothing is searched.
    steps["saved and loaded"] = sparta_tune.from_pretrained(type(dense), folder)

    order = ["dense", "dense, int8", "pruned", "recovered", "tuned", "tuned, int8", "saved and loaded"]
    times = milliseconds(steps, sample)
    print(f"\n{arguments.model} at {arguments.sparsity:.0%}, on {tuple(sample['input_ids'].shape)} tokens")
    print(f"{'step':<18}{metric.__name__:>10}{'ms':>9}{'speed-up':>10}")
    for name in order:
        print(
            f"{name:<18}{metric(steps[name]):>10.3f}{times[name]:>9.1f}{times['dense'] / times[name]:>9.2f}x"
        )


@torch.no_grad()
def milliseconds(models: dict[str, Any], inputs: dict[str, torch.Tensor]) -> dict[str, float]:
    """Medians, from runs in turn, so that a busy machine slows them all alike."""
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(9):
        for name, model in models.items():
            start = time.perf_counter()
            model(**inputs)
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(found) for name, found in times.items()}


if __name__ == "__main__":
    main()
