"""`sweep`."""

import contextlib
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sparta_tune.cli import options
from sparta_tune.cli.options import printable, require_plot

if TYPE_CHECKING:
    from sparta_tune.jobs.sweep import Point
    from sparta_tune.jobs.text_models import TextModel

_METHODS = ("topk", "wanda", "sparsegpt")
_DTYPES = ("float32", "float16", "bfloat16", "float64")


def sweep(
    target: Annotated[
        str,
        Argument(
            help="A linear layer as ROWSxINxOUT, such as 512x768x3072; a module:function that returns a "
            "dense model and its sample inputs; or a Hugging Face text model's folder or hub name."
        ),
    ],
    sparsities: Annotated[str | None, Option(help="Default: 0.5,0.7,0.9,0.95.")] = None,
    blocks: Annotated[
        str | None, Option(help="Block shapes as OUTxIN, or runs such as 2:4. Default: 1x1,4x1,16x16.")
    ] = None,
    method: Annotated[
        str | None, Option(help="topk, wanda or sparsegpt. Default: sparsegpt for a text model, else topk.")
    ] = None,
    precision: Annotated[
        str | None, Option(help="Any of none (the default), bfloat16 and int8, such as none,int8.")
    ] = None,
    text: Annotated[
        Path | None,
        Option(help="For a text model: a text file to calibrate and judge on. Default: Python's help."),
    ] = None,
    dtype: Annotated[
        str | None, Option(help="For a layer shape (default: float32) or a text model (default: its own).")
    ] = None,
    device: Annotated[
        str | None, Option(help="Not for a factory: cpu (the default), cuda or cuda:N.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw the results in this .png, .svg or .pdf file.")] = None,
    threads: Annotated[int | None, Option(min=1, max=1024, help="CPU threads. Default: torch's own.")] = None,
    time_budget: Annotated[float | None, Option(help="Seconds to tune each pattern for.")] = None,
    max_trials: options.MaxTrials = None,
    cache_dir: options.CacheDir = None,
    as_json: options.Json = False,
) -> None:
    """Measure how fast a layer or a model would be if it were pruned, and how good."""
    grid: dict[str, Any] = {}
    if sparsities is not None:
        grid["sparsities"] = [_sparsity(each) for each in sparsities.split(",")]
    if blocks is not None:
        grid["blocks"] = [
            each.strip() if ":" in each else _sizes(each, 2, "--blocks: expected shapes such as 4x1")
            for each in blocks.split(",")
        ]
    if precision is not None:
        grid["precision"] = [
            None if each == "none" else each for each in map(str.strip, precision.split(","))
        ]
    if method not in (None, *_METHODS):
        raise ValueError(f"--method: expected one of {', '.join(_METHODS)}, found {method!r}")
    require_plot(plot)
    is_shape = re.fullmatch("[-0-9xX ]*", target) is not None
    is_factory = ":" in target and not Path(target).is_dir()
    if is_factory and (dtype or device):
        raise ValueError("--dtype and --device are for a layer shape: a factory places its own model")
    if text and (is_shape or is_factory):
        raise ValueError("--text is for a text model's folder or hub name")
    if dtype and dtype not in _DTYPES:
        raise ValueError(f"--dtype: expected one of {', '.join(_DTYPES)}, found {dtype!r}")
    if device and not re.fullmatch("cpu|cuda(:[0-9]{1,2})?", device):
        raise ValueError(f"--device: expected cpu, cuda or cuda:N, found {device!r}")
    if is_shape or is_factory:
        model, inputs = _from_factory(target) if is_factory else _layer(target, dtype, device)
        calibration, method = [inputs], method or "topk"
    else:
        loaded = _text_model(target, text, dtype, device)
        model, inputs, calibration = loaded.model, loaded.sample, loaded.calibration()
        method, grid["metric"], grid["exclude"] = method or "sparsegpt", loaded.metric(), loaded.heads()
    grid |= {"method": method, "calibration": None if method == "topk" else calibration}

    from sparta_tune.jobs import sweep
    from sparta_tune.jobs.threads import use_threads

    with use_threads(threads), contextlib.redirect_stdout(sys.stderr):
        limits: dict[str, Any] = {"max_trials": max_trials, "time_budget": time_budget}
        found = sweep.sweep(model, inputs, cache_dir=cache_dir, on_point=_show, **grid, **limits)
    print(
        json.dumps(found.to_dict(), indent=1)
        if as_json
        else "\n".join(map(printable, str(found).splitlines()))
    )
    if plot:
        found.plot(plot)


def _sparsity(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--sparsities: expected fractions such as 0.5,0.9, found {text!r}") from None


def _sizes(text: str, count: int, expected: str) -> tuple[int, ...]:
    sizes = text.strip().lower().split("x")
    if len(sizes) != count or not all(size.isdecimal() and int(size) for size in sizes):
        raise ValueError(f"{expected}, found {text!r}")
    return tuple(map(int, sizes))


def _layer(target: str, dtype: str | None, device: str | None) -> tuple[Any, Any]:
    shape = _sizes(target, 3, "expected ROWSxINxOUT, such as 512x768x3072, or module:function")
    import torch

    from sparta_tune.backends import open_device
    from sparta_tune.jobs.sweep import random_layer

    try:
        open_device(device or "cpu")
        return random_layer(shape, getattr(torch, dtype or "float32"), device or "cpu")
    except (RuntimeError, TypeError) as error:  # no such device, or too large for memory
        raise ValueError(f"cannot make a {target} layer on {device or 'cpu'}: {error!s:.300}") from None


def _text_model(name: str, text: Path | None, dtype: str | None, device: str | None) -> "TextModel":
    from sparta_tune.jobs.results import one_line
    from sparta_tune.jobs.text_models import TextModel, read_text

    words = read_text(text)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return TextModel(name, words, dtype or "auto", device or "cpu")
    except Exception as error:  # transformers has many kinds
        raise ValueError(f"{name}: {one_line(error)}") from None


def _from_factory(name: str) -> tuple[Any, Any]:
    from sparta_tune.jobs.results import one_line
    from sparta_tune.jobs.spec import imported
    from sparta_tune.jobs.tasks import model_from

    try:
        with imported(name, Path()) as factory:
            return model_from(factory, "it")
    except (Exception, SystemExit) as error:  # a factory may raise anything
        raise ValueError(f"{name}: {one_line(error)}") from None


def _show(point: "Point") -> None:
    if sys.stderr.isatty():
        what = " ".join(filter(None, [point.pattern, point.precision]))
        print(f"{what} at {point.sparsity:.4g}: {point.speedup:.2f}x", file=sys.stderr)
