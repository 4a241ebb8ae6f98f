"""The progress bar of every long call."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


def progress_bar(shown: bool | None, auto_refresh: bool = True) -> "Progress":
    """With None, it shows on a terminal and in a notebook."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(file=None if "ipykernel" in sys.modules else sys.stderr)
    if shown is None:
        shown = console.is_terminal or console.is_jupyter
    text = TextColumn("{task.description}", markup=False)
    columns = text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, disable=not shown, auto_refresh=auto_refresh)
