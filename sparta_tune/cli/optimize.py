"""`optimize`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sparta_tune.cli import options
from sparta_tune.cli.options import complain, given, printable, require_plot


def optimize(
    model: Annotated[str, Argument(help="A Hugging Face text model's hub name or folder.")],
    text: Annotated[
        list[Path],
        Option(
            help="Texts like your real inputs: one on each line, or a CSV file with any labels. May repeat."
        ),
    ],
    out: Annotated[Path, Option(help="The folder to save the model in.")],
    keep: Annotated[
        float | None, Option(help="The least quality, over the dense model's. Default: 0.99.")
    ] = None,
    time_budget: Annotated[float | None, Option(help="Seconds for the search. Default: 900.")] = None,
    precision: Annotated[str | None, Option(help="The lowest: int8 (the default), bfloat16 or full.")] = None,
    columns: Annotated[
        str | None, Option(help="A CSV file's column of texts, or its two of pairs, such as query,passage.")
    ] = None,
    label: Annotated[
        str | None, Option(help="Its column of labels, or none. Default: one that is named label or score.")
    ] = None,
    skip_padding: Annotated[
        bool, Option("--skip-padding", help="Outputs at padded positions may be zero.")
    ] = False,
    device: Annotated[str | None, Option(help="cpu (the default), cuda or cuda:N.")] = None,
    threads: options.Threads = None,
    plot: Annotated[Path | None, Option(help="Draw the candidates in this .png, .svg or .pdf file.")] = None,
    cache_dir: options.CacheDir = None,
    as_json: options.Json = False,
) -> None:
    """Prune, distil, quantise and tune a dense model, and save the fastest that keeps its quality."""
    require_plot(plot)
    from sparta_tune.jobs.spec import OptimizeTask, make_job

    task = given(optimize=model, text=text, out=out, keep=keep, time_budget=time_budget, precision=precision)
    task |= given(label=label, skip_padding=skip_padding, device=device)
    task |= given(columns=columns and [name.strip() for name in columns.split(",")])
    job = make_job({"task": [task], **given(threads=threads, cache_dir=cache_dir)}, Path())
    from sparta_tune.jobs.optimizing import FORMAT, optimized
    from sparta_tune.jobs.threads import use_threads

    assert isinstance(job.task[0], OptimizeTask)
    try:
        with use_threads(job.threads):
            report = optimized(job.task[0], job.cache_dir, None)
    except KeyboardInterrupt:
        complain("interrupted; nothing was saved")
        raise typer.Exit(130) from None
    if as_json:
        print(json.dumps({"format": FORMAT, **report.to_dict()}, indent=1))
    else:
        print("\n".join(map(printable, f"{report.summary()}\n\nIt is saved in {out}.".splitlines())))
    if plot:
        report.plot(plot)
