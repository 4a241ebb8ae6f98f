"""`sparta_tune.json`, which lists a saved folder's files and says how its model was tuned."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from sparta_tune.model.folders.recipe import Recipe
from sparta_tune.model.pretrained import origin

NAME, FORMAT = "sparta_tune.json", 1
SMOOTHING = "sparta_tune/smoothing.safetensors"
WEIGHTS = "model.safetensors"
"""Of a plain torch model."""
CACHE = "winners", "kernels"
"""The folder is a cache too, whose entries carry their own digests."""
TORCH, TRANSFORMERS, SENTENCE = "torch", "transformers", "sentence_transformers"


@dataclass(frozen=True)
class Tuned:
    """A module that `tune` was given."""

    name: str
    kind: str
    """The name of its class."""
    precisions: dict[str, str | None]
    recipe: Recipe


@dataclass(frozen=True)
class Manifest:
    release: str
    library: str
    """That which wrote the weights."""
    kind: str
    """The name of the model's class."""
    device: str
    options: dict[str, Any]
    """For the library's own loading."""
    tuned: list[Tuned]
    files: dict[str, str | None]
    """By their paths in the folder. Those that hold tensors have their SHA-256."""

    def write(self, folder: Path) -> None:
        """With the files that the folder has now."""
        paths = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        files = {
            path.as_posix(): _digest(folder / path) if path.suffix in (".safetensors", ".bin") else None
            for path in paths
            if path.parts[0] not in CACHE
        }
        (folder / NAME).write_text(
            json.dumps({"format": FORMAT, **asdict(replace(self, files=files))}) + "\n"
        )

    def require_whole(self, folder: Path) -> None:
        for name, digest in self.files.items():
            if not (folder / name).is_file():
                raise FileNotFoundError(
                    f"{folder} lacks {name}, which was saved there: copy or save it again"
                )
            if digest and _digest(folder / name) != digest:
                raise ValueError(
                    f"{folder / name} is not the file that was saved with these kernels: it is damaged, or "
                    "was written over. Copy or save the folder again"
                )

    def places_in(self, model: nn.Module) -> list[tuple[str, Tuned]]:
        """Each tuned module's name in `model`, with its calls as `model` makes them."""
        found, is_sentence = [], origin.is_sentence_model(type(model))
        for tuned in self.tuned:
            names = [name for name, module in model.named_modules() if type(module).__name__ == tuned.kind]
            if tuned.name not in names and len(names) != 1:
                raise ValueError(
                    f"the folder has the kernels of a {tuned.kind}, and a {type(model).__name__} holds none: "
                    f"open it as what it was saved from, a {self.kind}"
                )
            if is_sentence != (self.library == SENTENCE):
                tuned = replace(tuned, recipe=tuned.recipe.with_keyword("return_dict", is_sentence or None))
            found.append((tuned.name if tuned.name in names else names[0], tuned))
        return found


def read(folder: Path) -> Manifest | None:
    """None for a folder that `save` did not write."""
    if not (path := folder / NAME).is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if (found := fields.pop("format")) == FORMAT:
            tuned = [Tuned(**own | {"recipe": Recipe(**own["recipe"])}) for own in fields["tuned"]]
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in fields["files"]):
                raise ValueError("it names a file outside of the folder")
            return Manifest(**fields | {"tuned": tuned})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is damaged ({error!r:.100}): copy the folder again, or save a new one"
        ) from None
    raise ValueError(f"{path} is in format {found!r}, and this release reads {FORMAT}: upgrade sparta_tune")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
