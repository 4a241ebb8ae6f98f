"""`report`, `show` and `doctor`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sparta_tune.cli import options


def report(
    logs: Annotated[list[Path], Argument(help="Trial logs (.jsonl or .jsonl.gz), or folders of them.")],
    output: Annotated[Path, Option("--output", "-o", help="The page to write.")] = Path("report.html"),
) -> None:
    """Draw trial logs as one self-contained HTML page."""
    from sparta_tune.jobs.logged import read_logs
    from sparta_tune.jobs.report import render
    from sparta_tune.store.cache import write_atomically

    if ".jsonl" in output.suffixes:
        raise ValueError(f"--output: {output} is named like a log, and would replace one")
    searches, models = read_logs(logs)
    write_atomically(output, render(searches, models).encode(errors="backslashreplace"))
    print(f"wrote {len(searches)} searches to {output}")


def show(
    winner: Annotated[str, Argument(help="A winner's id from `cache list`, or the start of it.")],
    cache_dir: options.CacheDir = None,
) -> None:
    """Print a winner's CUDA source or scheduled TensorIR."""
    from sparta_tune.jobs.inspection import find_winner, source_of
    from sparta_tune.store import Cache

    print(source_of(find_winner(Cache(cache_dir), winner)).rstrip())


def doctor(cache_dir: options.CacheDir = None, as_json: options.Json = False) -> None:
    """Say which backends work here, and why the others do not."""
    from sparta_tune.backends import KINDS
    from sparta_tune.jobs.inspection import findings
    from sparta_tune.store import Cache

    found = {}
    for subject, works, detail in findings(Cache(cache_dir)):
        found[subject] = {"works": works, "detail": detail}
        if not as_json:
            print(f"{subject:<11}{'ok' if works else 'no':<4}{detail}", flush=True)
    if as_json:
        print(json.dumps({"format": 1, **found}, indent=1))
    raise typer.Exit(0 if any(found[kind]["works"] for kind in KINDS) else 1)
