"""`sweep`."""

import contextlib
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sparta_tune.cli import options
from sparta_tune.cli.options import printable

if TYPE_CHECKING:
    from sparta_tune.jobs.sweep import Point

_PLOTS = (".png", ".svg", ".pdf")
_DTYPES = ("float32", "float16", "bfloat16", "float64")


def sweep(
    target: Annotated[
        str,
        Argument(
            help="A linear layer as ROWSxINxOUT, such as 512x768x3072, or a module:function "
            "that returns a dense model and its sample inputs."
        ),
    ],
    sparsities: Annotated[str | None, Option(help="Default: 0.5,0.7,0.9,0.95.")] = None,
    blocks: Annotated[str | None, Option(help="Block shapes, as OUTxIN. Default: 1x1,4x1,16x16.")] = None,
    dtype: Annotated[str | None, Option(help="For a layer shape. Default: float32.")] = None,
    device: Annotated[
        str | None, Option(help="For a layer shape: cpu (the default), cuda or cuda:N.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw the results in this .png, .svg or .pdf file.")] = None,
    threads: Annotated[int | None, Option(min=1, max=1024, help="CPU threads. Default: torch's own.")] = None,
    time_budget: Annotated[float | None, Option(help="Seconds to tune each pattern for.")] = None,
    max_trials: options.MaxTrials = None,
    cache_dir: options.CacheDir = None,
    as_json: options.Json = False,
) -> None:
    """Measure how fast a layer or a model would be if it were pruned."""
    grid: dict[str, Any] = {}
    if sparsities is not None:
        grid["sparsities"] = [_sparsity(text) for text in sparsities.split(",")]
    if blocks is not None:
        grid["blocks"] = [
            _sizes(text, 2, "--blocks: expected shapes such as 4x1") for text in blocks.split(",")
        ]
    if plot and plot.suffix.lower() not in _PLOTS:
        raise ValueError(f"--plot: expected a name that ends in {', '.join(_PLOTS)}, found {str(plot)!r}")
    if plot and not plot.parent.is_dir():
        raise ValueError(f"--plot: there is no folder {str(plot.parent)!r}")
    if ":" in target and (dtype or device):
        raise ValueError("--dtype and --device are for a layer shape: a factory places its own model")
    model, inputs = _from_factory(target) if ":" in target else _layer(target, dtype, device)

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
    if dtype and dtype not in _DTYPES:
        raise ValueError(f"--dtype: expected one of {', '.join(_DTYPES)}, found {dtype!r}")
    if device and not re.fullmatch("cpu|cuda(:[0-9]{1,2})?", device):
        raise ValueError(f"--device: expected cpu, cuda or cuda:N, found {device!r}")
    import torch

    from sparta_tune.backends import open_device
    from sparta_tune.jobs.sweep import random_layer

    try:
        open_device(device or "cpu")
        return random_layer(shape, getattr(torch, dtype or "float32"), device or "cpu")
    except (RuntimeError, TypeError) as error:  # no such device, or too large for memory
        raise ValueError(f"cannot make a {target} layer on {device or 'cpu'}: {error!s:.300}") from None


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
        height, width = point.block
        print(f"{height}x{width} at {point.sparsity:.4g}: {point.speedup:.2f}x", file=sys.stderr)
