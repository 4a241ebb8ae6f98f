"""Which files hold a checkpoint: in a folder, those that transformers' `from_pretrained` would read."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

_USUAL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In order of precedence. A variant's name, such as fp16, goes before the last suffix."""
_OTHERS = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model*.bin")
_SHARD = re.compile(r"-\d+-of-(\d+)$")


def checkpoint_files(path: Path) -> dict[Path, set[str]]:
    """The files that hold the tensors of a model's folder, of an index of shards, or of a single file.

    Each comes with the names of the tensors that an index says it has.
    """
    found = _in_folder(path) if path.is_dir() else [path]
    return {file: names for each in found for file, names in _shards(each).items()}


def _in_folder(folder: Path) -> list[Path]:
    if named := _field(folder / "config.json", "transformers_weights"):
        if not (folder / named).is_file():
            raise ValueError(f"{folder / 'config.json'} names the weights {named}, which are missing")
        return [folder / named]
    if found := _usual(folder):
        return [found]
    if base := _field(folder / "adapter_config.json", "base_model_name_or_path"):
        if Path(base).is_dir() and (found := _usual(Path(base))):
            return [found]
        raise ValueError(f"the folder {str(folder)!r} holds an adapter: give the folder of its base, {base}")
    if others := next(filter(None, (sorted(folder.glob(pattern)) for pattern in _OTHERS)), None):
        _require_every_shard(others)
        return others
    raise ValueError(f"the folder {str(folder)!r} holds no checkpoint: expected {' or '.join(_OTHERS)}")


def _require_every_shard(files: list[Path]) -> None:
    """With no index, as when saving was cut short, only their names tell how many there were."""
    sets = Counter(
        (file.stem[: found.start()], int(found[1])) for file in files if (found := _SHARD.search(file.stem))
    )
    for (stem, wanted), count in sets.items():
        if count < wanted:
            raise ValueError(
                f"the folder {str(files[0].parent)!r} holds {count} of the {wanted} shards of {stem}"
            )


def _usual(folder: Path) -> Path | None:
    if plain := next((folder / name for name in _USUAL if (folder / name).is_file()), None):
        return plain
    variants: dict[str, Path] = {}
    for name in _USUAL:
        stem, _, suffix = name.rpartition(".")
        for file in sorted(folder.glob(f"{stem}.*.{suffix}")):
            if file.is_file() and not _SHARD.search(file.stem):
                variants.setdefault(file.stem.removeprefix(stem), file)
    if len(variants) > 1:
        names = ", ".join(file.name for file in variants.values())
        raise ValueError(f"the folder {str(folder)!r} holds several variants: give one of {names}")
    return next(iter(variants.values()), None)


def _field(path: Path, name: str) -> str | None:
    """A text in a JSON file that need not exist. The weights can be read though it is damaged."""
    try:
        value: Any = json.loads(path.read_bytes()).get(name)
    except (OSError, ValueError, AttributeError):
        return None
    return value if isinstance(value, str) else None


def _shards(path: Path) -> dict[Path, set[str]]:
    if path.suffix.lower() != ".json":
        return {path: set()}
    shards: dict[Path, set[str]] = {}
    try:
        for name, file in json.loads(path.read_bytes())["weight_map"].items():
            shards.setdefault(path.parent / file, set()).add(name)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is not an index of shards: expected JSON with a weight_map") from None
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise ValueError(f"{path} names the shard {missing[0].name}, which is missing")
    return dict(sorted(shards.items()))
