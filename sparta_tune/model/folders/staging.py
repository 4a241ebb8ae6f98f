"""Writing a folder whole or not at all."""

import contextlib
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from sparta_tune.model.folders import manifest


class Kind(NamedTuple):
    """Of folder."""

    verb: str
    manifest: str
    names: Callable[[Path], set[str]]
    """Those that were written in a folder that has the manifest."""


def _saved(folder: Path) -> set[str]:
    earlier = manifest.read(folder)
    assert earlier
    return {*manifest.CACHE, *(Path(name).parts[0] for name in earlier.files)}


SAVED = Kind("save", manifest.NAME, _saved)


def require_room(folder: Path, kind: Kind = SAVED) -> set[str]:
    """The names in it that were written earlier. It must be of this kind, an empty one, or a new one."""
    if not folder.exists():
        return set()
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and a model is saved as a folder")
    if (folder / kind.manifest).is_file():
        return {kind.manifest, *kind.names(folder)}
    if found := sorted(path.name for path in folder.iterdir() if not path.name.startswith(".")):
        raise FileExistsError(
            f"{folder} holds {found[0]}, which sparta_tune did not {kind.verb}: name a new or an empty folder"
        )
    return set()


@contextlib.contextmanager
def staged(folder: Path, kind: Kind = SAVED) -> Iterator[Path]:
    """Gives an empty folder, whose content then replaces what was written in `folder`. Other files stay."""
    ours, is_new = require_room(folder, kind), not folder.exists()
    # One that exists may be a mount point or the working directory, which cannot be renamed.
    scratch = (folder.parent if is_new else folder) / f".saving-{secrets.token_hex(4)}"
    (new := scratch / "new").mkdir(parents=True)
    try:
        yield new
        if is_new:
            new.rename(folder)
        else:
            _exchange(folder, new, scratch / "old", ours, kind)
    finally:
        if not any((scratch / "old").glob("*")) or not any(new.glob("*")):  # or it holds the only copy
            shutil.rmtree(scratch, ignore_errors=True)


def _exchange(folder: Path, new: Path, old: Path, ours: set[str], kind: Kind) -> None:
    """The manifest goes first and the weights last, so a folder that a crash leaves halfway is refused."""
    names = {path.name for path in new.iterdir()}
    if foreign := sorted(name for name in names - ours if (folder / name).exists()):
        raise FileExistsError(
            f"{folder} holds {foreign[0]}, which sparta_tune did not {kind.verb}: move it away"
        )
    old.mkdir()
    with contextlib.ExitStack() as undo:
        for name in sorted(names | ours, key=lambda name: (name != kind.manifest, name.startswith("model"))):
            for source, target in ((folder, old), (new, folder)):
                if (source / name).exists():
                    (source / name).rename(target / name)
                    undo.callback((target / name).rename, source / name)
        undo.pop_all()
