"""The list of commands, and how an error ends one."""

import io
import sys
from typing import Annotated

import typer

import sparta_tune
from sparta_tune.cli import cache
from sparta_tune.cli.export import export
from sparta_tune.cli.inspection import doctor, report, show
from sparta_tune.cli.jobs import run, tune
from sparta_tune.cli.optimize import optimize
from sparta_tune.cli.options import complain
from sparta_tune.cli.sweep import sweep

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(optimize)
app.command()(export)
app.command()(tune)
app.command()(run)
app.command()(sweep)
app.command()(report)
app.command()(show)
app.command()(doctor)
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(sparta_tune.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the release.")
    ] = False,
) -> None:
    """Make a model fast: prune it, tune its kernels ahead of time, and ship them."""


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 where a task failed, or with 2 where the input was refused."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not end a job
    try:
        app(arguments, prog_name="sparta-tune")
    except (ValueError, OSError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        complain(named or " ".join(str(error).split()))
        raise SystemExit(2) from None
