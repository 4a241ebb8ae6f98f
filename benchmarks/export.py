"""The files of `export`, against torch and the engines: `python -m benchmarks.export FOLDER TASK SAVED`.

FOLDER and TASK are as for `benchmarks.optimize`, and SAVED is what that wrote to `--out`.
"""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import transformers

import sparta_tune
from benchmarks import linear, peers
from benchmarks.sentences import BATCH, TASKS, Batch, batches, rows_of
from benchmarks.timing import machine

_FIRST_ANSWER = """
import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("./kernels.so")
session = onnxruntime.InferenceSession("tuned.onnx", options)
session.run(None, {one.name: numpy.ones((1, 12), "int64") for one in session.get_inputs()})
"""
_FILES = {
    "tuned.onnx": ("onnxruntime-exported", "tuned.onnx"),
    "model.onnx in ONNX Runtime": ("onnxruntime-exported", "model.onnx"),
    "model.onnx in OpenVINO": ("openvino-exported", "model.onnx"),
}


def first_answer(folder: Path, python: Path) -> float:
    """Seconds from starting a process."""
    start = time.monotonic()
    subprocess.run(
        ["unshare", "--map-root-user", "--net", python, "-c", _FIRST_ANSWER], cwd=folder, check=True
    )
    return time.monotonic() - start


def contenders(
    stack: contextlib.ExitStack, folder: Path, inputs: list[Batch], arguments: argparse.Namespace
) -> dict[str, peers.Contender]:
    feeds = peers.write_inputs(inputs, Path(stack.enter_context(tempfile.TemporaryDirectory())))
    return {
        title: stack.enter_context(peers.elsewhere(name, (folder / file, feeds), arguments.peers_dir))
        for title, (name, file) in _FILES.items()
    }


@torch.no_grad()
def run(arguments: argparse.Namespace, folder: Path) -> None:
    task, rows = TASKS[arguments.task], rows_of(arguments.task, arguments.folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.name)
    dense, model = (task.build(task.name).eval() for _ in range(2))
    sparta_tune.load(model, cache_dir=arguments.saved)
    texts = [row[column] for row in rows for column in task.columns]
    every, some = batches(tokenizer, texts, BATCH), texts[: arguments.sentences]
    start = time.monotonic()
    print(sparta_tune.export(model, every[0], folder, cache_dir=arguments.cache_dir))
    print(f"That took {time.monotonic() - start:.0f} s.")
    python = arguments.peers_dir / "onnxruntime" / "bin" / "python"
    print(
        f"A new process answers in {statistics.median(first_answer(folder, python) for _ in range(5)):.2f} s."
    )
    with contextlib.ExitStack() as stack:
        found = {"torch": peers.here(model, every)} | contenders(stack, folder, every, arguments)
    print("\n| Score | |\n| --- | --- |")
    print(*(f"| {name} | {task.score(one.output, rows):.4f} |" for name, one in found.items()), sep="\n")
    ordered = batches(tokenizer, sorted(some, key=lambda text: len(tokenizer(text).input_ids)), BATCH)
    for title, inputs in [("Batches", ordered), ("One at a time", batches(tokenizer, some[::8], 1))]:
        with contextlib.ExitStack() as stack:
            racing = contenders(stack, folder, inputs, arguments) | {"torch": peers.here(model, inputs)}
            files = peers.export(dense, inputs, arguments.peers_dir)
            for name in arguments.peers or ["openvino-int8", "onnxruntime-int8"]:
                racing[f"dense, {name}"] = stack.enter_context(
                    peers.elsewhere(name, files, arguments.peers_dir)
                )
            times = peers.in_turn(racing, arguments.seconds, 5)
        print(f"\n| {title} | ms | Over the first |\n| --- | --- | --- |")
        print(
            *(f"| {name} | {ms:.1f} | {ms / times['tuned.onnx']:.2f} |" for name, ms in times.items()),
            sep="\n",
        )


def main() -> None:
    parser = linear.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("task", choices=list(TASKS))
    parser.add_argument("saved", type=Path)
    parser.add_argument("--sentences", type=int, default=512, help="how many to time")
    parser.add_argument("--seconds", type=float, default=10, help="how long to time each comparison")
    peers.add_arguments(parser)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        run(arguments, Path(folder))


if __name__ == "__main__":
    main()
