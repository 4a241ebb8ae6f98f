"""Writing a folder whole or not at all."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from sparta_tune.model.folders import manifest


def require_room(folder: Path) -> set[str]:
    """The names in it that an earlier `save` wrote. It must be such a folder, an empty one, or a new one."""
    if not folder.exists():
        return set()
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and a model is saved as a folder")
    if earlier := manifest.read(folder):
        return {manifest.NAME, *manifest.CACHE, *(Path(name).parts[0] for name in earlier.files)}
    if found := sorted(path.name for path in folder.iterdir() if not path.name.startswith(".")):
        raise FileExistsError(
            f"{folder} holds {found[0]}, which sparta_tune did not save: name a new or an empty folder"
        )
    return set()


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, whose content then replaces what was saved in `folder`. Other files stay."""
    ours, is_new = require_room(folder), not folder.exists()
    # One that exists may be a mount point or the working directory, which cannot be renamed.
    scratch = (folder.parent if is_new else folder) / f".saving-{secrets.token_hex(4)}"
    (new := scratch / "new").mkdir(parents=True)
    try:
        yield new
        if is_new:
            new.rename(folder)
        else:
            _exchange(folder, new, scratch / "old", ours)
    finally:
        if not any((scratch / "old").glob("*")) or not any(new.glob("*")):  # or it holds the only copy
            shutil.rmtree(scratch, ignore_errors=True)


def _exchange(folder: Path, new: Path, old: Path, ours: set[str]) -> None:
    """The manifest goes first and the weights last, so a folder that a crash leaves halfway is refused."""
    names = {path.name for path in new.iterdir()}
    if foreign := sorted(name for name in names - ours if (folder / name).exists()):
        raise FileExistsError(f"{folder} holds {foreign[0]}, which sparta_tune did not save: move it away")
    old.mkdir()
    with contextlib.ExitStack() as undo:
        for name in sorted(names | ours, key=lambda name: (name != manifest.NAME, name.startswith("model"))):
            for source, target in ((folder, old), (new, folder)):
                if (source / name).exists():
                    (source / name).rename(target / name)
                    undo.callback((target / name).rename, source / name)
        undo.pop_all()
