"""`export`."""

import importlib.util
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

import sparta_tune
from sparta_tune.backends import open_device
from sparta_tune.exporting.interface import Interface
from sparta_tune.exporting.library import Library, render
from sparta_tune.exporting.report import ExportReport
from sparta_tune.model.fleet import Fleet, Targets
from sparta_tune.model.folders import staging
from sparta_tune.model.pretrained import origin
from sparta_tune.optimizing.subject import Subject
from sparta_tune.pruning.batches import evaluating
from sparta_tune.store import Cache

MANIFEST, FORMAT = "export.json", 1
_PACKAGES = "onnx", "onnx_ir", "onnxscript", "onnxruntime"


def export(
    model: Any,
    sample_inputs: Any,
    folder: str | os.PathLike[str],
    *,
    targets: Targets = None,
    tokenizer: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> ExportReport:
    """Write `model.onnx` in standard operators, and `tuned.onnx` with `kernels.so` for ONNX Runtime.

    Args:
        sample_inputs: As for `tune`, or texts for a model that has a tokenizer. What is no tensor is fixed.
        folder: A new one, an empty one or an earlier export's. After an error it is as it was.
        targets: The instruction sets to hold kernels for besides this machine's own: by default AVX2.
        tokenizer: By default the model's own, or the one under the name that it was loaded by.
        cache_dir: As for `tune`. Regions and targets that have no winner yet are tuned now.

    Both files are run in ONNX Runtime, and it is an error if either differs from the model.
    """
    subject, folder, cache = Subject(model), Path(folder).expanduser(), Cache(cache_dir)
    _require_exportable(subject.model)
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        raise ModuleNotFoundError(
            f'export needs {", ".join(missing)}: install the extra, as `pip install ".[onnx]"`'
        )
    from sparta_tune.exporting import writing

    library, fleet, here = Library(), Fleet(targets, cache, is_costly=True), open_device("cpu")
    if foreign := [target for target in fleet.targets if not here.runs(here.with_instructions(target))]:
        raise ValueError(
            f"export runs every kernel that it ships, and this machine cannot run {foreign[0]}: export on "
            "one that can, from a folder of `save`, or serve model.onnx there"
        )
    with staging.staged(folder, EXPORTED) as new, evaluating(subject.model):
        interface = Interface(subject, sample_inputs)
        written = writing.write(interface, library, fleet, cache, progress, new)
        has_tokenizer = _write_text_files(subject, tokenizer, new)
        shapes = [list(tensor.shape) for tensor in interface.resized(1, interface.size(1))]
        about = {"has_tokenizer": has_tokenizer, "shapes": shapes, **vars(written)}
        (new / "README.md").write_text(render("export_readme.md.j2", **about), "utf-8")
        sizes = {path.name: path.stat().st_size for path in sorted(new.iterdir())}
        record = {
            "format": FORMAT,
            "release": sparta_tune.__version__,
            "files": list(sizes),
            **vars(written),
        }
        (new / MANIFEST).write_text(json.dumps(record, indent=1) + "\n")
    return ExportReport(**vars(written), folder=folder, sizes=sizes)


def _require_exportable(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_cpu:
            raise ValueError(
                f"export is for the CPU, and {name} is on {tensor.device}: move the model, and tune it"
            )
        if (
            isinstance(tensor, nn.Parameter)
            and tensor.is_floating_point()
            and tensor.dtype is not torch.float32
        ):
            raise ValueError(
                f"export takes a model in float32, and {name} is {tensor.dtype}: call float() on it, and "
                "tune it with the precision that it may compute in"
            )


def _write_text_files(subject: Subject, tokenizer: Any, folder: Path) -> bool:
    """Says whether there is a tokenizer. A sentence model's pooling is in its graph."""
    model: Any = subject.model
    if origin.is_sentence_model(type(model)):
        model.save_pretrained(str(folder), create_model_card=False)
    elif transformer := origin.transformer_in(model):
        transformer.config.save_pretrained(folder)
        if modules := origin.sentence_modules_of(transformer):
            modules.save(folder)
    for path in list(folder.rglob("*.safetensors*")):
        path.unlink()
    for found in tokenizer, getattr(subject.given, "tokenizer", None), origin.tokenizer_of(subject.model):
        if found is not None and hasattr(found, "save_pretrained"):
            found.save_pretrained(folder)
            return True
    return False


def _exported(folder: Path) -> set[str]:
    try:
        record = json.loads((folder / MANIFEST).read_bytes())
        if record["format"] == FORMAT:
            return set(record["files"]) & {path.name for path in folder.iterdir()}
    except (ValueError, KeyError, TypeError):
        pass
    raise FileExistsError(f"{folder / MANIFEST} is damaged, or from a later release: name a new folder")


EXPORTED = staging.Kind("export", MANIFEST, _exported)
