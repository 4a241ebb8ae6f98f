"""`cache list`, `prune`, `export` and `import`."""

import json
import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import sparta_tune
from sparta_tune.cli import options
from sparta_tune.cli.options import complain, printable

app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="List, prune and ship the cache's winners."
)


@app.command("list")
def list_winners(cache_dir: options.CacheDir = None, as_json: options.Json = False) -> None:
    """Print each winner, with the id that `show` takes."""
    from sparta_tune.store import Cache, digest, hardware_of

    cache = Cache(cache_dir)
    winners = sorted(cache.winners(), key=lambda w: (w.key["op"], w.key["shape"], w.key["mask"], w.rows))
    if as_json:
        listed = [{"id": digest(winner.key), **asdict(winner)} for winner in winners]
        print(json.dumps({"format": 1, "folder": str(cache.folder), "winners": listed}, indent=1))
        return
    table = [["id", "op", "shape", "mask", "rows", "dtype", "kernel", "speed-up", "hardware"]]
    for winner in winners:
        key = winner.key
        problem = [
            key["op"],
            "x".join(map(str, key["shape"])),
            key["mask"][:8],
            str(winner.rows),
            key["dtype"],
        ]
        hardware = ", ".join(
            value if isinstance(value, str) else f"{value} {name}" for name, value in hardware_of(key).items()
        )
        speedup = f"{winner.dense_ms / winner.tuned_ms:.1f}x" if winner.tuned_ms else "-"
        table.append([digest(key)[:12], *problem, winner.family, speedup, hardware])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table if winners else []:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
    print(f"{len(winners)} winners in {cache.folder}")


@app.command()
def prune(
    older_than: Annotated[
        float | None, Option(metavar="DAYS", min=0, help="Also remove sound winners that are this old.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Remove every winner, kernel and log.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    cache_dir: options.CacheDir = None,
) -> None:
    """Remove damaged entries, unused kernels and old logs."""
    from sparta_tune.store import Cache
    from sparta_tune.store.prune import unneeded

    days = 0 if everything else math.inf if older_than is None else older_than
    doomed = list(unneeded(Cache(cache_dir), days))
    size = sum(path.stat().st_size for path, _ in doomed)
    for path, _ in [] if dry_run else doomed:
        path.unlink(missing_ok=True)
    kinds = ", ".join(f"{count} {reason}" for reason, count in Counter(why for _, why in doomed).items())
    print(f"{'would remove' if dry_run else 'removed'} {kinds or 'nothing'} ({size / 1e6:.1f} MB)")


@app.command()
def export(
    bundle: Annotated[Path, Argument(help="The file to write.")],
    job: Annotated[Path | None, Option(help="Only the winners that this job file asks for.")] = None,
    cache_dir: options.CacheDir = None,
    precision: Annotated[str | None, Option(help="With --job: what `run` was given.")] = None,
    max_error: Annotated[float | None, Option(help="With --job: what `run` was given.")] = None,
    fuse: Annotated[bool | None, Option(help="With --job: what `run` was given.")] = None,
    targets: options.Targets = None,
) -> None:
    """Write winners and their compiled kernels to one file. With --job, other targets are tuned first."""
    from sparta_tune.store import Cache
    from sparta_tune.store.bundle import export_bundle

    given = {"precision": precision, "max_error": max_error, "fuse": fuse}
    in_tasks = {key: value for key, value in given.items() if value is not None}
    if job is None and in_tasks:
        raise ValueError("--precision, --max-error and --fuse choose among a job's winners, and need --job")
    if job is None and targets:
        raise ValueError("--targets needs --job, since the cache holds no masks to tune for")
    if job is None:
        cache = Cache(cache_dir)
        winners = list(cache.winners())
    else:
        from sparta_tune.jobs.fusion import region_items
        from sparta_tune.jobs.results import Item
        from sparta_tune.jobs.spec import read_job
        from sparta_tune.jobs.tasks import items
        from sparta_tune.jobs.threads import use_threads
        from sparta_tune.model.fleet import Fleet, Need
        from sparta_tune.tuning import Settings, Tuner

        checked = read_job(job, in_tasks)
        cache = Cache(cache_dir or checked.cache_dir)
        fleet, needs = Fleet(targets, cache), {}
        asked = list(items(checked, job.parent))
        if all(isinstance(found, Item) or found.status != "failed" for found in asked):
            with use_threads(checked.threads), Tuner(cache, Settings()) as tuner:
                asked += region_items(checked, job.parent, tuner)
        for found in asked:
            if isinstance(found, Item):
                if not (own := cache.winners_of(found.problem)):
                    raise ValueError(
                        f"{cache.folder} has no winner for {found.name}: run {job} to its end first"
                    )
                if found.device.type == "cpu":
                    needs[found.problem] = Need(found.name, own[0])
            elif found.status == "failed":
                raise ValueError(f"{job}: {found.task}: {found.reason}")
        with use_threads(checked.threads):
            fleet.winners(needs)
        winners = [w for found in asked if isinstance(found, Item) for w in cache.winners_of(found.problem)]
    print(f"exported {export_bundle(cache, winners, bundle)} winners to {bundle}")


@app.command("import")
def import_winners(
    bundle: Annotated[
        Path, Argument(help="A file from `cache export`. It holds native code: trust it as a wheel.")
    ],
    cache_dir: options.CacheDir = None,
) -> None:
    """Check a bundle, and add its winners to the cache."""
    from sparta_tune.jobs.inspection import foreign
    from sparta_tune.store import Cache
    from sparta_tune.store.bundle import import_bundle

    cache = Cache(cache_dir)
    winners, release = import_bundle(cache, bundle)
    print(f"imported {len(winners)} winners into {cache.folder}")
    for verdict, count in foreign(winners).items():
        complain(f"{count} of them {verdict}")
    if release != sparta_tune.__version__:
        complain(f"the bundle is from release {release}: kernels that have changed since need a compiler")
