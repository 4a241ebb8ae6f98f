"""The other ways that people run a whole model, timed in turn with ours. Only DeepSparse uses the zeros.

Torch's run in this process. Each other engine runs `engine.py`, from a venv named after it in `--peers-dir`,
and with no network, since two of them report usage. docs/figures.md says how to make the venvs.
"""

import argparse
import contextlib
import copy
import functools
import json
import random
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
import xxhash
from torch import Tensor, nn

from benchmarks import engine

Inputs = Tensor | Mapping[str, Tensor] | list[dict[str, Tensor]]
"""A model's one argument, its keyword arguments, or those of several calls that are timed as one."""

IN_TORCH = ["torch.compile", "torch.compile-bfloat16", "torch-bfloat16", "torch-int8"]
ENGINES = ["onnxruntime", "onnxruntime-int8", "openvino", "openvino-bfloat16", "openvino-int8", "deepsparse"]
PEERS = [*IN_TORCH, *ENGINES]
_PAUSE = 0.05
"""Seconds between turns, in which the last contender's threads stop spinning."""
_TURN = 0.1
_QUIET = ["NM_DISABLE_ANALYTICS=1", "NM_VERSION_CHECK=false"]


class PeerFailed(Exception):
    pass


@dataclass(frozen=True)
class Contender:
    output: Tensor
    turn: Callable[[float], list[float]]
    """Calls the model for so many seconds, and gives each call's milliseconds."""


@dataclass(frozen=True)
class Result:
    ms: float
    error: float
    """Of the model's first output, against dense torch in float32, by relative norm."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choices = [*PEERS, "all"]
    about = f"any of {', '.join(PEERS)}; 'all' is all but torch.compile's, which take minutes to compile"
    parser.add_argument("--peers", nargs="*", choices=choices, default=[], metavar="PEER", help=about)
    folder = platformdirs.user_cache_path("sparta_tune_peers")
    about = "holds each engine's venv, and keeps the exported models (default: %(default)s)"
    parser.add_argument("--peers-dir", type=Path, default=folder, help=about)


def first_output(model: Callable[..., Any], inputs: Inputs) -> Tensor:
    if isinstance(inputs, list):
        return torch.cat([first_output(model, one) for one in inputs])
    found = model(inputs) if isinstance(inputs, Tensor) else model(**inputs)
    return found if isinstance(found, Tensor) else found[0]


def here(model: Callable[..., Any], inputs: Inputs) -> Contender:
    call = functools.partial(first_output, model, inputs)
    return Contender(call(), functools.partial(engine.burst, call))


def compiled(model: nn.Module) -> Callable[..., Any]:
    """Inductor with frozen weights, which lets it pack them for oneDNN."""
    return torch.compile(model, dynamic=False, options={"freezing": True})


def dynamic_int8(model: nn.Module) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):  # deprecated
        config = {nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        return torch.ao.quantization.quantize_dynamic(model, config)


def in_torch(name: str, model: nn.Module, inputs: Any) -> Contender:
    def narrow(tensor: Tensor) -> Tensor:
        return tensor.bfloat16() if tensor.is_floating_point() else tensor

    if name.endswith("bfloat16"):
        model = copy.deepcopy(model).bfloat16()
        inputs = narrow(inputs) if isinstance(inputs, Tensor) else {k: narrow(v) for k, v in inputs.items()}
    if name.endswith("int8"):
        model = dynamic_int8(model)
    return here(compiled(model) if name.startswith("torch.compile") else model, inputs)


class _Positional(nn.Module):
    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.model, self.names = model, None if isinstance(inputs, Tensor) else list(inputs)

    def forward(self, *tensors: Tensor) -> Tensor:
        named: Any = dict(zip(self.names, tensors, strict=True)) if self.names else None
        return first_output(self.model, named or tensors[0])


def export(model: nn.Module, inputs: Inputs, folder: Path) -> tuple[Path, Path]:
    """An ONNX file for these very weights, and the inputs beside it. Needs `pip install onnx`.

    Its shapes are those of the inputs, or for several calls, free along the first two axes.
    """
    feeds = (
        inputs
        if isinstance(inputs, list)
        else [{"x": inputs} if isinstance(inputs, Tensor) else dict(inputs)]
    )
    named, example = feeds[0], inputs[0] if isinstance(inputs, list) else inputs
    axes = {name: {0: "batch", 1: "length"} for name in named} if len(feeds) > 1 else None
    shapes = axes or [(name, x.shape, x.dtype) for name, x in named.items()]
    digest = xxhash.xxh3_64(repr((model, shapes)).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.clone(memory_format=torch.contiguous_format).numpy().data)
    folder = folder / "models" / f"{type(model).__name__}-{digest.hexdigest()}"
    folder.mkdir(parents=True, exist_ok=True)

    def write(path: Path) -> None:
        plain: Any = copy.deepcopy(model)
        if hasattr(plain, "set_attn_implementation"):  # the engines recognise attention when it is spelt out
            plain.set_attn_implementation("eager")
        whole, tensors = _Positional(plain, example).eval(), tuple(named.values())
        with warnings.catch_warnings(action="ignore"):  # DeepSparse reads nothing newer than this
            torch.onnx.export(
                whole,
                tensors,
                path,
                input_names=list(named),
                dynamic_axes=axes,
                opset_version=14,
                dynamo=False,
            )

    return engine.kept(folder / "model.onnx", write), write_inputs(feeds, folder)


def write_inputs(feeds: list[dict[str, Tensor]], folder: Path) -> Path:
    arrays: dict[str, Any] = {
        f"{at} {name}": x.clone().contiguous().numpy()
        for at, feed in enumerate(feeds)
        for name, x in feed.items()
    }
    np.savez(folder / "inputs.npz", **arrays)
    return folder / "inputs.npz"


@contextlib.contextmanager
def elsewhere(name: str, files: tuple[Path, Path], folder: Path) -> Iterator[Contender]:
    kind, _, precision = name.partition("-")
    python = folder / kind / "bin" / "python"
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w+") as log:
        output = Path(scratch, "output.npy")
        command = ["unshare", "--map-root-user", "--net", "env", *_QUIET, python, "-I", engine.__file__]
        command += [kind, precision or "float32", torch.get_num_threads(), *files, output]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(list(map(str, command)), text=True, bufsize=1, **pipes) as process:

            def turn(seconds: float | None) -> list[float]:
                assert process.stdin and process.stdout
                if seconds is not None:
                    print(seconds, file=process.stdin)
                if not (answer := process.stdout.readline()):
                    last = Path(log.name).read_text().strip().splitlines()[-1:]
                    raise PeerFailed(f"{name} ended with status {process.wait()}: {''.join(last)}")
                return list(json.loads(answer))

            turn(None)
            yield Contender(torch.from_numpy(np.load(output)), turn)


def in_turn(contenders: Mapping[str, Contender], seconds: float, least: int) -> dict[str, float]:
    """Median milliseconds. An engine times its own calls, so that the pipe to it costs it nothing."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for contender in contenders.values():
        contender.turn(0)
    end, rounds, chance = time.monotonic() + seconds, 0, random.Random(0)
    while rounds < least or time.monotonic() < end:
        rounds += 1
        for name in chance.sample(list(contenders), len(contenders)):
            time.sleep(_PAUSE)
            times[name] += contenders[name].turn(_TURN)
    return {name: statistics.median(own) for name, own in times.items()}


@torch.no_grad()
def race(
    arguments: argparse.Namespace,
    dense: nn.Module,
    ours: Mapping[str, Callable[..., Any]],
    inputs: Inputs,
    seconds: float = 8,
    least: int = 7,
) -> dict[str, Result]:
    """Time and print the untuned float32 model, each of `ours`, and the peers that `arguments` name."""
    quick = [name for name in PEERS if "all" in arguments.peers and not name.startswith("torch.compile")]
    names = [name for name in PEERS if name in (*arguments.peers, *quick)]
    contenders = {"dense torch": here(dense, inputs)}
    contenders |= {name: here(model, inputs) for name, model in ours.items()}
    contenders |= {name: in_torch(name, dense, inputs) for name in names if name in IN_TORCH}
    with contextlib.ExitStack() as stack:
        if engines := [name for name in names if name in ENGINES]:
            files = export(dense, inputs, arguments.peers_dir)
        for name in engines:
            try:
                contenders[name] = stack.enter_context(elsewhere(name, files, arguments.peers_dir))
            except PeerFailed as error:
                print(f"  Not timed: {error}")
        times = in_turn(contenders, seconds, least)
    exact = contenders["dense torch"].output.double()
    results = {
        name: Result(ms, float((contenders[name].output.double() - exact).norm() / exact.norm()))
        for name, ms in times.items()
    }
    print("\n| Engine | ms | Speed-up | Error |\n| --- | --- | --- | --- |")
    for name, result in results.items():
        print(f"| {name} | {result.ms:.4g} | {times['dense torch'] / result.ms:.2f} | {result.error:.1e} |")
    return results
