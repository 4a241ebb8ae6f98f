"""What pruning costs in quality: `python -m benchmarks.pruning smollm`, or `minilm --steps 300`.

Pruning and training read the first four fifths of a text, and the last fifth judges. The text is Python's
help topics, the standard library's docstrings with `--text docstrings`, or a UTF-8 file of your own.
"""

import argparse
import ast
import copy
import sysconfig
import time
from pathlib import Path

from benchmarks.timing import machine
from sparta_tune import sparsify
from sparta_tune.jobs.text_models import CALIBRATION_TOKENS, TextModel, read_text

MODELS = {"smollm": "HuggingFaceTB/SmolLM2-135M-Instruct", "minilm": "sentence-transformers/all-MiniLM-L6-v2"}
PATTERNS = {"1x1": None, "2:4": sparsify.Runs(4), "1x4": sparsify.Blocks(1, 4)}


def docstrings() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    found = (
        ast.get_docstring(n) for n in nodes if isinstance(n, ast.Module | ast.ClassDef | ast.FunctionDef)
    )
    return "\n\n".join(text for text in found if text and len(text) > 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="smollm, minilm, or another text model's hub name or folder")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--sparsity", type=float, default=0.5)
    parser.add_argument("--method", default="sparsegpt", choices=["topk", "wanda", "sparsegpt"])
    parser.add_argument("--pattern", default="1x1", choices=PATTERNS)
    parser.add_argument("--tokens", type=int, default=CALIBRATION_TOKENS, help="of calibration text")
    parser.add_argument("--steps", type=int, help="then recover, for this many batches")
    parser.add_argument("--time-budget", type=float, help="or for this many seconds")
    arguments = parser.parse_args()
    text = docstrings() if arguments.text == Path("docstrings") else read_text(arguments.text)
    loaded = TextModel(MODELS.get(arguments.model, arguments.model), text)
    model, metric = copy.deepcopy(loaded.model), loaded.metric()
    dense = metric(model)
    print(f"{machine()}\n{model.dtype}, dense: {metric.__name__} {dense:.3f}", flush=True)

    def show(step: str, start: float) -> None:
        seconds, score = time.monotonic() - start, metric(model)
        print(f"{step}: {metric.__name__} {score:.3f} ({score / dense:.3f}x) in {seconds:.0f} s", flush=True)

    calibration = None if arguments.method == "topk" else loaded.calibration(arguments.tokens)
    shaper, start = PATTERNS[arguments.pattern], time.monotonic()
    sparsify.prune(
        model, arguments.sparsity, arguments.method, shaper, exclude=loaded.heads(), calibration=calibration
    )
    show(f"{arguments.method} at {arguments.sparsity:.0%}", start)
    if arguments.steps or arguments.time_budget:
        limits, start = {"steps": arguments.steps, "time_budget": arguments.time_budget}, time.monotonic()
        found = sparsify.recover(model, loaded.model, loaded.calibration(None), **limits)
        show(f"recovered for {found.steps} steps", start)


if __name__ == "__main__":
    main()
