"""`export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sparta_tune.cli import options
from sparta_tune.cli.options import complain, printable


def export(
    folder: Annotated[Path, Argument(help="One that `optimize` or sparta_tune.save wrote.")],
    out: Annotated[Path, Option(help="The folder to export to.")],
    text: Annotated[
        Path | None, Option(help="Texts to check the files on, as for `optimize`. Default: Python's help.")
    ] = None,
    factory: Annotated[
        str | None,
        Option(
            metavar="MODULE:FUNCTION",
            help="For a plain torch model: returns (model, sample_inputs). It gets the folder's weights.",
        ),
    ] = None,
    targets: options.Targets = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Write a saved model as ONNX, with its kernels as a library for ONNX Runtime."""
    from sparta_tune.jobs.exporting import exported

    try:
        report = exported(folder, out, text, factory, targets, cache_dir)
    except KeyboardInterrupt:
        complain("interrupted; nothing was written")
        raise typer.Exit(130) from None
    print("\n".join(map(printable, str(report).splitlines())))
