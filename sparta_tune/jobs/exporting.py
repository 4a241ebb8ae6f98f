"""`export` as a command: from a saved folder to a model and a sample."""

import contextlib
import importlib
import sys
from pathlib import Path
from typing import Any

import torch

from sparta_tune.backends import Unavailable
from sparta_tune.exporting import ExportReport, export
from sparta_tune.exporting.api import EXPORTED
from sparta_tune.jobs.examples import read_examples
from sparta_tune.jobs.results import one_line
from sparta_tune.jobs.spec import imported
from sparta_tune.jobs.tasks import model_from
from sparta_tune.jobs.text_models import read_text
from sparta_tune.model import from_pretrained, load
from sparta_tune.model.folders import manifest, staging
from sparta_tune.model.folders.manifest import Manifest
from sparta_tune.model.pretrained import origin

_TEXTS = 16


def exported(
    folder: Path,
    out: Path,
    text: Path | None,
    factory: str | None,
    targets: str | None,
    cache_dir: Path | None,
) -> ExportReport:
    """The folders are checked before any work."""
    if (saved := manifest.read(folder)) is None:
        raise ValueError(f"{folder} is not a folder of sparta_tune.save, or of `sparta-tune optimize`")
    if saved.library == manifest.TORCH and not factory:
        raise ValueError(f"{folder} holds a plain torch model: give --factory, which builds a {saved.kind}")
    if factory and text:
        raise ValueError("--text does not go with --factory, which gives the sample")
    staging.require_room(out, EXPORTED)
    texts = [one.texts for one in read_examples(text)[:_TEXTS]] if text else None
    try:
        with contextlib.redirect_stdout(sys.stderr):
            model, sample = _built(factory, folder) if factory else _opened(folder, saved, texts)
            return export(model, sample, out, targets=targets, cache_dir=cache_dir)
    except (Unavailable, ImportError, AttributeError) as error:
        raise ValueError(one_line(error)) from None


def _built(factory: str, folder: Path) -> tuple[Any, Any]:
    with imported(factory, Path()) as function:
        model, sample = model_from(function, factory)
    load(model, cache_dir=folder)
    return model, sample


def _opened(folder: Path, saved: Manifest, texts: list[tuple[str, ...]] | None) -> tuple[Any, Any]:
    """A model with no tokenizer gets the shapes that it was tuned on."""
    if saved.library not in (manifest.TRANSFORMERS, manifest.SENTENCE):
        raise ValueError(f"{folder} is from {saved.library!r}, which this release cannot open")
    model = from_pretrained(getattr(importlib.import_module(saved.library), saved.kind), folder)
    if not origin.tokenizer_of(model):
        if texts or not saved.tuned:
            raise ValueError(f"{folder} has no tokenizer: give --factory, which returns a sample")
        return model, saved.tuned[0].recipe.sample(torch.device("cpu"))
    lines = [(line.strip(),) for line in read_text(None).splitlines() if line.count(" ") > 4][:_TEXTS]
    if origin.is_from(manifest.SENTENCE, type(model), "CrossEncoder"):
        return model, [(own[0], own[-1]) for own in texts or lines]
    return model, [own[0] for own in texts or lines]
