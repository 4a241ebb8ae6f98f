"""Options that several commands share, and printing that keeps users' text inert."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

_PLOTS = (".png", ".svg", ".pdf")

CacheDir = Annotated[
    Path | None, Option(help="The cache. Default: $SPARTA_TUNE_CACHE, else the user's cache directory.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document, for scripts.")]
Threads = Annotated[int | None, Option(help="CPU threads, as the model will run with. Default: torch's own.")]
TimeBudget = Annotated[float | None, Option(help="Seconds for the whole job.")]
MaxTrials = Annotated[int | None, Option(help="Candidates to measure for each problem.")]
Algo = Annotated[str | None, Option(help="xgboost (the default), random or grid.")]
Precision = Annotated[
    str | None, Option(help="bfloat16 or int8: the lowest that layers may compute in, unpruned ones too.")
]
Fuse = Annotated[bool | None, Option(help="Also fuse each factory's model across its layers.")]
MaxError = Annotated[float | None, Option(help="The most for the error of each factory's model.")]
Force = Annotated[bool, Option("--force", help="Search even where the cache has a winner.")]
Logs = Annotated[Path | None, Option(help="The folder for trial logs. Default: ./tuning_logs.")]
Targets = Annotated[
    str | None,
    Option(
        help="Instruction sets to hold kernels for besides this machine's own, such as avx2,neon+dot, or '' "
        "for none. Default: AVX2."
    ),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Spread the job over the Dask cluster with this scheduler.")
]


def given(**values: Any) -> dict[str, Any]:
    """The options that were."""
    return {name: value for name, value in values.items() if value is not None and value is not False}


def require_plot(plot: Path | None) -> None:
    if plot and plot.suffix.lower() not in _PLOTS:
        raise ValueError(f"--plot: expected a name that ends in {', '.join(_PLOTS)}, found {str(plot)!r}")
    if plot and not plot.parent.is_dir():
        raise ValueError(f"--plot: there is no folder {str(plot.parent)!r}")


def printable(text: str) -> str:
    """A layer's or a file's name may hold line breaks and terminal escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def complain(text: str) -> None:
    print(f"sparta-tune: {printable(text)}", file=sys.stderr)
